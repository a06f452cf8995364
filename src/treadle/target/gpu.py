"""The GPU that a target names, in the terms that schedules and code generation need."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from treadle.errors import BadValueError
from treadle.runtime.device import GPUS
from treadle.target.target import Target

WARP = 32
"""The threads that execute one instruction together, and one matrix product on tensor cores."""

_LIMITS = "max_num_threads", "max_threads_per_block", "max_shared_memory_per_block"
_SWITCHES = "tensor-cores", "graphs"
_IGNORED = """device image_base_address_alignment l2_cache_size_bytes libs max_function_args mcpu
    model registers_per_block target_device_type texture_spatial_limit thread_warp_size"""
_OPTIONS = frozenset(["arch", *_LIMITS, *_SWITCHES, *_IGNORED.split()])
_MAX_INPUTS = {"cuda": 256, "opencl": 32}
"""They fill half of the bytes that every device grants a kernel's arguments. Sizes get the rest."""
TURING, AMPERE = 75, 80
"""The first architectures whose `mma` multiplies float16, and bfloat16."""


@dataclass(frozen=True)
class Gpu:
    kind: str
    max_threads: int
    shared_bytes: int
    arch: str = ""
    """CUDA's, such as "sm_90". If none is named, that of the device at hand."""
    uses_tensor_cores: bool = False
    """OpenCL has none, and runs the same tiles with plain arithmetic."""
    replays_graphs: bool = False

    def __post_init__(self) -> None:
        if self.arch and self.uses_tensor_cores and capability(self.arch) < TURING:
            raise BadValueError(
                f"-tensor-cores needs sm_{TURING} or later, and this GPU is an {self.arch}: "
                "leave the option out"
            )

    @property
    def max_inputs(self) -> int:
        """How many tensors the default pipeline gives one kernel."""
        return _MAX_INPUTS[self.kind]

    @classmethod
    def of(cls, target: Target) -> Gpu | None:
        """None for a target that is neither CUDA nor OpenCL."""
        kind, options = target.kind.name, target.attrs
        if kind not in GPUS:
            return None
        for option in sorted(options.keys() - _OPTIONS):
            raise BadValueError(
                f"a GPU has no option {option!r}; it has {', '.join(sorted(_OPTIONS))}"
            )
        threads, block, _ = (_limit(name, options.get(name)) for name in _LIMITS)
        tensor_cores, graphs = (_switch(name, options.get(name, False)) for name in _SWITCHES)
        arch = str(options.get("arch", "")) if kind == "cuda" else ""
        if arch and not re.fullmatch(r"sm_[0-9]{2,3}[af]?", arch):
            raise BadValueError(f"an architecture is named as in sm_90, not {arch!r}")
        most_threads = min(filter(None, [threads, block]), default=target.max_num_threads)
        shared = target.max_shared_memory_per_block
        return cls(kind, most_threads, shared, arch, tensor_cores, graphs)

    @classmethod
    def of_kernel(cls, attrs: Any, default: Gpu | None) -> Gpu | None:
        """Where a kernel with these attributes runs, in a build for `default`."""
        if attrs.get("tir.is_host_func"):
            return None
        return cls.of(Target(attrs["target"])) if "target" in attrs else default


def capability(arch: str) -> int:
    """The number in an architecture's name: 90 for sm_90a."""
    return int(arch.removeprefix("sm_").rstrip("af"))


def _limit(name: str, value: Any) -> int | None:
    if value is not None and not (type(value) is int and value > 0):
        raise BadValueError(f"a GPU's {name} is a positive integer, not {value!r}")
    return value


def _switch(name: str, value: Any) -> bool:
    if value not in (0, 1):
        raise BadValueError(f"a GPU's {name} is 0 or 1, not {value!r}")
    return bool(value)
