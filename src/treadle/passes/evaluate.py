"""Computes constants at compile time, by building and running the very kernels that define them."""

from __future__ import annotations

from treadle.backend import link
from treadle.ir.module import IRModule
from treadle.runtime.tensor import Tensor
from treadle.target import Cpu, Target


def evaluate(mod: IRModule) -> list[Tensor]:
    """Run `main`, which takes nothing and returns a tuple of tensors, on this machine."""
    executable = link(mod, Cpu.of(Target("cpu")))
    return [Tensor(array) for array in executable.function("main")([])]
