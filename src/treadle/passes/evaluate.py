"""Computes constants at compile time, by building and running the very kernels that define them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from treadle.backend import link
from treadle.ir.module import IRModule
from treadle.runtime.tensor import Tensor
from treadle.target import Cpu, Target


def evaluate(mod: IRModule, names: Sequence[str]) -> list[Tensor]:
    """Run some functions on this machine, side by side, and give all their results in order.

    Each takes nothing and returns a tuple of tensors.
    """
    executable = link(mod, Cpu.of(Target("cpu")))
    first, *others = map(executable.function, names)
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(function, []) for function in others]
        results = [first([]), *(future.result() for future in running)]
    return [Tensor(array) for arrays in results for array in arrays]
