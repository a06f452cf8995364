"""What a user may pass to `torch.compile` for this back end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch._inductor import list_mode_options

from treadle.errors import BadKeyError, BadValueError
from treadle.ir.transform import Pass
from treadle.passes.quantize_weights import require_format
from treadle.target import Cpu, Gpu, Target

_NAMES = ["freeze", "quantize", "target", "cache"]


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    quantize: str | None = None
    target: Target | None = None
    """With none, a part runs where its tensors are."""
    cache: bool = True
    pipeline: Pass | None = None
    """From TVM's API. It is applied to each part before its build."""

    @classmethod
    def read(cls, given: Mapping[str, Any], mode: str) -> Options:
        """A mode only tunes PyTorch's own compiler, so each means the same here."""
        if mode not in (modes := list(list_mode_options())):
            raise BadValueError(f"there is no mode {mode!r}; there are {modes}")
        if unknown := given.keys() - _NAMES:
            raise BadKeyError(f"there is no option {min(unknown)!r}; there are {_NAMES}")
        require_format(given.get("quantize"))
        if target := Target(given["target"]) if given.get("target") else None:
            Cpu.of(target), Gpu.of(target)  # a wrong one must not pass for a part's refusal
        return cls(**{**given, "target": target})
