"""The pytest plugin: it fills in `target`, `dev` and joint parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pytest

from treadle.ir.attrs import Attrs
from treadle.ir.node import node
from treadle.runtime.device import Device, device
from treadle.testing.fixtures import JOINT_PARAMETERS
from treadle.testing.requirements import device_enabled, enabled_targets


@node("attrs.TestAttrs")
class _TestAttrs(Attrs):
    """A class of attributes that exists for tests of `make_node`."""

    axis: int = 10
    name: str = ""
    padding: Sequence[int] = (0, 0)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "exclude_targets(*kinds): do not run on these targets")
    config.addinivalue_line("markers", "known_failing_targets(*kinds): fails on these targets")


@pytest.fixture
def dev(target: Any) -> Device:
    """The device on which `target` runs."""
    return device(target)


def _names(given: str | Iterable[str]) -> list[str]:
    return given.replace(",", " ").split() if isinstance(given, str) else list(given)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name in metafunc.fixturenames:
        if name in JOINT_PARAMETERS:
            rows, ids = JOINT_PARAMETERS[name]
            metafunc.parametrize(name, rows, ids=ids)
    explicit = any(
        "target" in _names(mark.args[0] if mark.args else mark.kwargs["argnames"])
        for mark in metafunc.definition.iter_markers("parametrize")
    )
    is_fixture = metafunc._arg2fixturedefs.get("target")  # pytest has no public way to ask
    if "target" in metafunc.fixturenames and not (explicit or is_fixture):
        metafunc.parametrize("target", [target for target, _ in enabled_targets()])


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        target = getattr(getattr(item, "callspec", None), "params", {}).get("target")
        if target is None:
            continue
        kind = str(target).partition(" ")[0]
        if any(kind in mark.args for mark in item.iter_markers("exclude_targets")):
            item.add_marker(pytest.mark.skip(reason=f"{kind} is excluded"))
        elif not device_enabled(target):
            item.add_marker(pytest.mark.skip(reason=f"the target {target} is not available"))
        elif any(kind in mark.args for mark in item.iter_markers("known_failing_targets")):
            item.add_marker(pytest.mark.xfail(reason=f"known to fail on {kind}"))
