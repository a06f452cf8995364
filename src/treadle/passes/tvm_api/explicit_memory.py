"""The passes that spell out allocation and release, as TVM's virtual machine wants them.

A build needs none of them, since the back end places tensors itself, but it takes what they give.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from treadle import tir
from treadle.errors import BadTypeError
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.dataflow import without_dataflow
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.effects import inplace_indices
from treadle.relax.expr import (
    Binding,
    Call,
    Expr,
    ExprWithOp,
    ExternFunc,
    Function,
    SeqExpr,
    Tuple,
    Var,
)
from treadle.relax.functor import Mutator, rewrite_bindings
from treadle.relax.op import builtin, memory, vm
from treadle.relax.op.core import CallDPSPacked, CallTIR
from treadle.relax.op.definition import operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.relax.usage import bindings, uses
from treadle.relax.well_formed import FORCE_PURE


def _with_effects(old: Function, new: Function) -> Function:
    """A function that has gained effects on its own tensors is as pure as it was."""
    return new.with_attr(FORCE_PURE, True) if new is not old and new.is_pure else new


def CallTIRRewrite() -> Pass:
    """Allocate the outputs of each `call_tir` and `call_dps_packed`, then call the callee."""

    def rewrite(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        return _Allocator().visit_function(func)

    return FunctionPass(Function, rewrite, PassInfo(0, "CallTIRRewrite"))


class _Allocator(Mutator):
    def visit_function(self, func: Function) -> Function:
        calls = (operator_of(binding.value) for binding in bindings(func))
        if not any(isinstance(operator, CallTIR | CallDPSPacked) for operator in calls):
            return func
        return _with_effects(func, super().visit_function(without_dataflow(func)))

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if not (
            isinstance(value, Call) and isinstance(operator_of(value), CallTIR | CallDPSPacked)
        ):
            return value
        callee, packed, *sizes = value.args
        assert isinstance(packed, ExprWithOp)
        inputs = list(packed)
        infos = list(leaves(value.struct_info))
        overwritten = inplace_indices(value) or [-1] * len(infos)
        outputs = [
            inputs[index] if index >= 0 else self._allocated(info)
            for index, info in zip(overwritten, infos, strict=True)
        ]
        args = inputs + [x for x, index in zip(outputs, overwritten, strict=True) if index < 0]
        if sizes:
            self.builder.emit(vm.call_tir_dyn(callee, Tuple([*args, *sizes])), "_")
        else:
            returns = [TupleStructInfo([])] if isinstance(callee, ExternFunc) else []
            self.builder.emit(Call(callee, args, None, returns, value.span), "_")
        return Tuple(outputs) if isinstance(value.struct_info, TupleStructInfo) else outputs[0]

    def _allocated(self, info: StructInfo) -> Expr:
        if not isinstance(info, TensorStructInfo) or info.shape is None:
            raise BadTypeError(f"only a tensor of known shape can be allocated, not {info}")
        scope = "global" if info.vdevice is None else info.vdevice.memory_scope
        allocation = builtin.alloc_tensor(info.shape, info.dtype, 0, scope)
        return self.builder.emit(allocation.replace(sinfo_args=[info]), "alloc")


def byte_size(allocation: Call) -> tir.PrimExpr | None:
    """The size of the tensor that a call allocates, if its extents are known."""
    info = allocation.struct_info
    if not isinstance(info, TensorStructInfo) or info.extents is None:
        return None
    return math.prod(info.extents, start=tir.index(info.dtype.itemsize))


def LowerAllocTensor() -> Pass:
    """Give each `R.builtin.alloc_tensor` of known extents a storage of its own."""

    def lower(value: Expr, mutator: Mutator) -> Expr:
        if not (isinstance(value, Call) and isinstance(operator_of(value), builtin.AllocTensor)):
            return value
        if (size := byte_size(value)) is None:
            return value
        shape, dtype, device, scope = value.args
        storage = mutator.builder.emit(
            memory.alloc_storage([size], device, scope, "uint8"), "storage"
        )
        return memory.alloc_tensor(storage, 0, shape, dtype, device)

    info = PassInfo(0, "LowerAllocTensor")
    return FunctionPass(Function, lambda func, mod, ctx: rewrite_bindings(func, lower), info)


def KillAfterLastUse() -> Pass:
    """Release each tensor and storage after the last binding, in its own scope, that uses it."""

    def kill(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        return _Killer().visit_function(canonicalize_bindings(without_dataflow(func)))

    return FunctionPass(Function, kill, PassInfo(0, "KillAfterLastUse"))


class _Killer(Mutator):
    def __init__(self) -> None:
        super().__init__()
        self.after: defaultdict[Binding, list[Call]] = defaultdict(list)

    def visit_function(self, func: Function) -> Function:
        return _with_effects(func, super().visit_function(func))

    def visit_body(self, body: SeqExpr, params: Sequence[Var] = ()) -> SeqExpr:
        last = {var: binding for binding in body.bindings for var in uses(binding)}
        for var in uses(body.body):
            last.pop(var, None)
        for binding in (binding for binding in body.bindings if binding.var in last):
            user = last[binding.var]
            if isinstance(operator_of(user.value), memory.Release) or isinstance(
                user.value, Function
            ):
                continue
            if isinstance(operator_of(binding.value), memory.AllocStorage):
                self.after[user].append(memory.kill_storage(binding.var))
            elif isinstance(binding.var.struct_info, TensorStructInfo):
                self.after[user].append(memory.kill_tensor(binding.var))
        return super().visit_body(body, params)

    def visit_binding(self, binding: Binding) -> None:
        super().visit_binding(binding)
        for release in self.after.pop(binding, ()):
            self.builder.emit(self.visit_expr(release), "_")


def LowerRuntimeBuiltin() -> Pass:
    """Spell each `R.memory.view` as a call of the runtime. The back end takes the rest as it is."""

    def lower(value: Expr, mutator: Mutator) -> Expr:
        if isinstance(value, Call) and isinstance(operator_of(value), memory.View):
            return memory.as_runtime_call(value)
        return value

    info = PassInfo(0, "LowerRuntimeBuiltin")
    return FunctionPass(Function, lambda func, mod, ctx: rewrite_bindings(func, lower), info)
