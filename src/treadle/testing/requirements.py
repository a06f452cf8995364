"""Which targets tests run on, and marks that skip a test whose needs this machine does not meet."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import pytest

from treadle.errors import Error
from treadle.runtime.device import GPUS, Device, device
from treadle.target import Target


def device_enabled(target: str | Target) -> bool:
    """Whether Treadle can build for this target, and run the result here."""
    try:
        kind = Target(target).kind.name
    except Error:
        return False
    return kind == "llvm" or (kind in GPUS and Device(kind).exist)


def enabled_targets() -> list[tuple[str, Device]]:
    """The usable targets of `TVM_TEST_TARGETS`, which `;` separates, each with its device."""
    named = os.environ.get("TVM_TEST_TARGETS") or "llvm"
    return [(name, device(name)) for name in named.split(";") if device_enabled(name)]


@dataclass(frozen=True)
class Requirement:
    """Decorates a test, called or not, so that it is skipped unless `is_met`."""

    what: str
    is_met: bool

    def marks(self, support_required: str = "") -> list[pytest.MarkDecorator]:
        return [pytest.mark.skipif(not self.is_met, reason=f"needs {self.what}")]

    def __call__(self, test: Any = None, *, support_required: str = "") -> Any:
        return self if test is None else self.marks()[0](test)


def requires(feature: str) -> Requirement:
    """The requirement that TVM calls `requires_<feature>`. Some are never met."""
    kinds = {"llvm": ["llvm"], "gpu": GPUS, **{kind: [kind] for kind in GPUS}}.get(feature, [])
    if feature == "multi_gpu":
        return Requirement("two GPUs", any(Device(kind, 1).exist for kind in GPUS))
    return Requirement(feature, any(map(device_enabled, kinds)))


def requires_package(*packages: str) -> Requirement:
    return Requirement(" and ".join(packages), all(map(find_spec, packages)))


def skip_if_32bit(reason: Any) -> Any:
    """A decorator, with a reason or bare."""
    requirement = Requirement("a 64-bit machine", sys.maxsize > 2**32)
    return requirement(reason) if callable(reason) else requirement


uses_gpu = slow = Requirement("nothing", True)


def parametrize_targets(*targets: Any) -> Any:
    """Run a test on these targets. Without any, it runs on the enabled ones, as it would anyway."""
    if len(targets) == 1 and callable(targets[0]):
        return targets[0]
    return pytest.mark.parametrize("target", targets) if targets else lambda test: test


def exclude_targets(*kinds: str) -> Callable[[Any], Any]:
    return pytest.mark.exclude_targets(*kinds)


def known_failing_targets(*kinds: str) -> Callable[[Any], Any]:
    return pytest.mark.known_failing_targets(*kinds)
