"""Computes constants at compile time, by building and running the very kernels that define them."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backend import link
from treadle.codegen.background import Background
from treadle.ir.module import IRModule
from treadle.lowering.short_sums import UnrollShortSums
from treadle.runtime.tensor import Tensor
from treadle.target import Cpu, Target


def evaluate(mod: IRModule, names: Sequence[str]) -> list[Tensor]:
    """Run some functions on this machine, side by side, and give all their results in order.

    Each takes nothing and returns a tuple of tensors.
    """
    executable = link(mod, Cpu.of(Target("cpu")), scheduler=UnrollShortSums, lay_out=list)
    first, *others = map(executable.function, names)
    with Background(len(others)) as threads:
        running = [threads.submit(function, []) for function in others]
        results = [first([]), *(future.result() for future in running)]
    return [Tensor(array) for arrays in results for array in arrays]
