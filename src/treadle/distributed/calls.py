"""The calls that can run on parts of their tensors: those of pure operators, and of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.distributed.kernel_factors import KernelAnalysis
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.relax.distributed import tensors_of, unspread
from treadle.relax.expr import Call, Expr
from treadle.relax.op.core import CallTIR, CallTIRInplace, Declared
from treadle.relax.op.definition import operator_of
from treadle.relax.op.factors import Factor, operator_factors
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import TensorStructInfo
from treadle.te.topi.shapes import Shape


@dataclass(frozen=True)
class Divisible:
    factors: Sequence[Factor]
    kernel: KernelAnalysis | None = None
    extents: Sequence[Shape] = ()
    """Of a kernel's inputs and outputs."""


class Rules:
    """Gives the factors of the calls in one module, and reads each kernel once."""

    def __init__(self, mod: IRModule) -> None:
        self._mod = mod
        self._kernels: dict[tuple[str, int], KernelAnalysis] = {}

    def of(self, value: Expr) -> Divisible | None:
        """None for what is opaque to sharding, such as a branch or the call of a function."""
        operator = operator_of(value)
        if operator is None or not operator.is_pure or operator.takes_dtensors:
            return None
        assert isinstance(value, Call)
        if isinstance(operator, CallTIR) and not isinstance(operator, CallTIRInplace):
            return self._of_kernel(value)
        if isinstance(operator, Declared) or not hasattr(operator, "infer"):
            return None
        return Divisible(operator_factors(value, value.struct_info))

    def _of_kernel(self, call: Call) -> Divisible:
        callee, inputs = call.args[0], unspread(call.args[1].struct_info)
        infos = list(leaves(inputs, call.struct_info))
        extents = [
            x.extents for x in infos if isinstance(x, TensorStructInfo) and x.extents is not None
        ]
        name = callee.name_hint if isinstance(callee, GlobalVar) else ""
        if len(extents) < len(infos) or name not in self._mod:
            return Divisible([])
        if not isinstance(kernel := self._mod[name], tir.PrimFunc):
            return Divisible([])
        if (key := (name, len(tensors_of(inputs)))) not in self._kernels:
            self._kernels[key] = KernelAnalysis(kernel, key[1])
        return Divisible(self._kernels[key].factors(extents), self._kernels[key], extents)
