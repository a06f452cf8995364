"""Makes each call act on one device's parts alone, and spells out the communication around it."""

from __future__ import annotations

import math

from treadle import tir
from treadle.distributed.calls import Divisible, Rules
from treadle.distributed.placer import Placer, sharding_pass
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.structural import StructuralKey
from treadle.ir.transform import Pass
from treadle.relax import op
from treadle.relax.distributed import DeviceMesh, is_spread, tensors_of
from treadle.relax.expr import Call, Expr, ShapeExpr, Var
from treadle.relax.op import distributed
from treadle.relax.op.definition import operator_of
from treadle.relax.op.factors import Factor
from treadle.relax.op.spreading import Placed, Plan, cheapest_plan, mesh_of, spread


def LowerGlobalViewToLocalView() -> Pass:
    """Shrink each kernel to a device's part. A split reduction is followed by an all-reduce."""
    return sharding_pass("LowerGlobalViewToLocalView", _Localizer)


class _Localizer(Placer):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self._rules = Rules(mod)
        self._kernels: dict[StructuralKey, GlobalVar] = {}

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not isinstance(value, Call):
            return value
        given, made = [arg.struct_info for arg in value.args], value.struct_info
        if not any(map(is_spread, [*given, made])) or not (divisible := self._rules.of(value)):
            return value
        mesh = mesh_of(*given, made)
        operands = [Placed.of(x, mesh) for x in tensors_of(*given)]
        results = [Placed.of(x, mesh) for x in tensors_of(made)]
        wished = [Placed(x.whole, None, x.actual) for x in results]
        plan = cheapest_plan(mesh, divisible.factors, operands, wished)
        placements = iter(plan.operands)
        call = value.replace(args=[self.fitted(arg, mesh, placements) for arg in value.args])
        local = self._reduced(self._local(call, divisible, mesh, plan, value), mesh, plan)
        declared = [x.actual for x in results if x.actual]
        if list(plan.results) == declared:
            return local
        return self.fitted(self.builder.emit(local), mesh, iter(declared))

    def _local(
        self, call: Call, divisible: Divisible, mesh: DeviceMesh, plan: Plan, original: Call
    ) -> Call:
        result, operator = spread(original.struct_info, mesh, plan.results), operator_of(call)
        assert operator is not None
        if not isinstance(operator, op.core.CallTIR):
            if not plan.reductions:
                return call
            return (
                distributed.CallLocalView(operator)
                .call(call.args, [result])
                .replace(span=call.span)
            )
        callee, inputs, *sizes = call.args
        if divisible.kernel and any(plan.factors):
            assert isinstance(callee, GlobalVar)
            parts = {f: _equal_parts(f, divisible, mesh, plan) for f in plan.factors if f}
            kernel, more = divisible.kernel.local_kernel(parts, divisible.extents)
            if (key := StructuralKey(kernel)) not in self._kernels:
                self._kernels[key] = self.builder.add_func(kernel, callee.name_hint)
            callee = self._kernels[key]
            if more:
                own = [n for shape in sizes for n in getattr(shape.struct_info, "values", ())]
                sizes = [ShapeExpr([*own, *more])]
        return distributed.call_tir_local_view(callee, inputs, result, *sizes).replace(
            span=call.span
        )

    def _reduced(self, call: Call, mesh: DeviceMesh, plan: Plan) -> Call:
        if not plan.reductions:
            return call
        [how], partial = set(plan.reductions.values()), self.builder.emit(call)
        if len(mesh.shape) == 1:
            return op.ccl.allreduce(partial, how, in_group=False)
        return distributed.all_reduce(partial, how, list(plan.reductions))


def _equal_parts(factor: Factor, divisible: Divisible, mesh: DeviceMesh, plan: Plan) -> int | None:
    """Into how many parts the factor falls, if the kernel's own extents show them to be equal."""
    assert divisible.kernel is not None
    parts = math.prod(
        n for n, other in zip(mesh.shape, plan.factors, strict=True) if other is factor
    )
    placements = [*plan.operands, *plan.results]
    for buffer, placement, axis in zip(
        divisible.kernel.buffers, placements, factor.axes, strict=True
    ):
        if axis is not None:
            extent = buffer.shape[axis]
            if placement.blocks[axis] or not isinstance(extent, tir.IntImm) or extent.value % parts:
                return None
    return parts
