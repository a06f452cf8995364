"""One kernel for all the calls of an operator that differ only in their extents.

Such a kernel is a little slower than each call's own. Where each runs once, as when a model's
weights are packed, that costs far less than compiling them all.
"""

from __future__ import annotations

from treadle import tir
from treadle.ir.expr import GlobalVar
from treadle.ir.structural import StructuralKey
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import Call, Expr, Var
from treadle.relax.op.core import call_tir
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import TensorStructInfo
from treadle.relax.te_call import TeCall


class SharedKernels:
    def __init__(self, builder: BlockBuilder) -> None:
        self._builder = builder
        self._kernels: dict[StructuralKey, GlobalVar] = {}

    def lowered(self, value: Expr) -> Expr:
        """A call of the shared kernel, if the operator allows one; or else `value` itself."""
        operator = operator_of(value)
        if not (isinstance(value, Call) and operator is not None and operator.ignores_extents):
            return value
        [info] = (operand.struct_info for operand in value.args)
        assert isinstance(info, TensorStructInfo)
        key = StructuralKey([operator, info.ndim, info.dtype])
        if key not in self._kernels:
            extents = [tir.SizeVar(f"n{axis}", "int64") for axis in range(info.ndim)]
            traced = TeCall(operator.lower, [Var("x", TensorStructInfo(extents, info.dtype))], {})
            name = operator.op.name.rpartition(".")[2]
            self._kernels[key] = self._builder.add_func(traced.kernel, name)
        result = self._builder.normalize(value).struct_info
        return call_tir(self._kernels[key], value.args, result).replace(span=value.span)
