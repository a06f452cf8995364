"""A model that is compiled only as far as its kernels, for them to be timed, tuned or shown."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from treadle.driver.build import optimised
from treadle.driver.pipeline import finalize_passes, legalize_passes
from treadle.driver.sources import import_source
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.runtime.progress import report
from treadle.target import Cpu, Target
from treadle.target.gpu import Gpu
from treadle.tir import PrimFunc
from treadle.tuning.probes import Probed


class Kernels:
    def __init__(
        self,
        source: Any,
        target: Any = "cpu",
        dims: Mapping[str, int] | None = None,
        quantize: str | None = None,
        watch: Callable[[IRModule], None] = lambda mod: None,
    ) -> None:
        """`watch` sees the module as imported, and after each graph pass."""
        self.target = Target(target)
        if (gpu := Gpu.of(self.target)) is not None:
            raise UnsupportedError(
                f"a model is profiled and tuned on the CPU only, not on {gpu.kind}: time the "
                "whole model with `treadle bench`, or read a stage with `treadle show --stage`"
            )
        self.cpu = Cpu.of(self.target)
        report("Importing", 0, 1)
        imported = import_source(source, dims or {}, quantize)
        watch(imported)
        self.mod = optimised(imported, self.target, legalize_passes(self.target), watch)
        """Calls of fused kernels, which no rule has scheduled yet."""

    @cached_property
    def scheduled(self) -> IRModule:
        """As `compile` would schedule them."""
        return optimised(self.mod, self.target, finalize_passes(self.target))

    @cached_property
    def probed(self) -> Probed:
        return self.probed_with({})

    def probed_with(self, rivals: Mapping[str, PrimFunc]) -> Probed:
        return Probed(self.scheduled, self.cpu, rivals, partial(report, "Generating code"))
