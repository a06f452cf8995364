"""From a function of `DTensor`s to a plain one on a worker's parts, which calls the collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import tir
from treadle.distributed.legalize import LegalizeRedistribute, even_axis
from treadle.distributed.local_view import LowerGlobalViewToLocalView
from treadle.distributed.placer import Placer, sharding_pass
from treadle.distributed.propagate import CACHE_FUNCTIONS
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.ir.traversal import walk
from treadle.relax import op
from treadle.relax.distributed import (
    DeviceMesh,
    DTensorStructInfo,
    is_spread,
    tensors_of,
    unspread,
    with_tensors,
)
from treadle.relax.expr import (
    Binding,
    Call,
    Constant,
    Expr,
    ExternFunc,
    Function,
    MatchCast,
    ShapeExpr,
    StringImm,
    Tuple,
    TupleGetItem,
    Var,
)
from treadle.relax.op import ccl
from treadle.relax.op import distributed as dist
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.relax.usage import bindings
from treadle.runtime.distributed import collectives
from treadle.runtime.distributed.partition import Partition, within
from treadle.runtime.tensor import Tensor
from treadle.te.topi import shapes

_PLAIN_CACHE_FUNCTIONS = {spread: plain for plain, spread in CACHE_FUNCTIONS.items()}


def LowerDistIR() -> Pass:
    """Give one function that every worker runs. The two passes before this one run first.

    It takes whole tensors, of which worker 0's are broadcast or scattered, and gives its own parts.
    """

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        lower = sharding_pass("LowerDistIR", _ForAnyWorker)
        for step in LowerGlobalViewToLocalView(), LegalizeRedistribute(), lower:
            mod = step.run(mod, ctx)
        return mod

    return ModulePass(run, PassInfo(0, "LowerDistIR"))


def sole_mesh(func: Function) -> DeviceMesh:
    infos = [var.struct_info for var in (*func.params, *(b.var for b in bindings(func)))]
    first, *others = {
        x.device_mesh: 0 for x in tensors_of(*infos) if isinstance(x, DTensorStructInfo)
    }
    if others:
        raise UnsupportedError(
            f"a function runs on one mesh, but this one has tensors on the devices "
            f"{first.device_ids} and {others[0].device_ids}"
        )
    return first


def partition_of(info: StructInfo, mesh: DeviceMesh) -> Partition:
    if not isinstance(info, DTensorStructInfo):
        return Partition(tuple(mesh.shape), (None,) * len(mesh.shape), (0,) * len(mesh.shape))
    blocks = (spec.blocks for spec in info.placement.dim_specs)
    return Partition(tuple(mesh.shape), tuple(info.placement.axes), tuple(blocks))


def _extents(info: StructInfo) -> Sequence[tir.PrimExpr]:
    whole = unspread(info)
    if not isinstance(whole, TensorStructInfo) or whole.extents is None:
        raise UnsupportedError(f"{info} cannot be split or moved: name its extents first")
    return whole.extents


def _is_split(info: StructInfo) -> bool:
    return isinstance(info, DTensorStructInfo) and bool(info.placement.blocks)


class Lowerer(Placer):
    """What is the same whether or not the rank is known."""

    mesh: DeviceMesh
    rank: int | tir.Var

    def communicate(self, name: str, args: Sequence[Expr], result: StructInfo) -> Expr:
        return op.call_pure_packed(name, *args, sinfo_args=result)

    def box(self, info: StructInfo) -> tuple[list[tir.PrimExpr], list[tir.PrimExpr]]:
        """Where this rank's part starts, and its extents."""
        whole = _extents(info)
        box = partition_of(info, self.mesh).box(self.rank, shapes.get_const_tuple(whole))
        starts, lengths = ([shapes.simplified(tir.index(x[n]), whole) for x in box] for n in (0, 1))
        split = info.placement.blocks if isinstance(info, DTensorStructInfo) else {}
        return starts, [lengths[n] if n in split else extent for n, extent in enumerate(whole)]

    def visit_struct_info(self, info: StructInfo) -> StructInfo:
        if is_spread(info):
            info = with_tensors(info, map(self._local, tensors_of(info)))
        return super().visit_struct_info(info)

    def _local(self, info: StructInfo) -> StructInfo:
        whole = unspread(info)
        if not _is_split(info):
            return whole
        assert isinstance(whole, TensorStructInfo)
        return TensorStructInfo(self.box(info)[1], whole.dtype, whole.vdevice)

    def visit_expr(self, expr: Expr) -> Expr:
        if not (isinstance(expr, Constant) and is_spread(info := expr.struct_info)):
            return super().visit_expr(expr)
        whole = Constant(expr.data, span=expr.span)
        if not _is_split(info):
            return whole
        if not isinstance(self.rank, int):
            return self.builder.emit(self.cut(whole, whole.struct_info, info))
        array = expr.data.array
        box = partition_of(info, self.mesh).box(self.rank, array.shape)
        part = np.array(array[within([(0, n) for n in array.shape], box)], order="C")
        return Constant(Tensor(part), span=expr.span)

    def cut(self, value: Expr, source: StructInfo, target: StructInfo) -> Expr:
        """The part of `value`, which is this rank's in `source`, that is its part in `target`."""
        if partition_of(source, self.mesh) == partition_of(target, self.mesh):
            return value
        (origin, _), (start, lengths) = self.box(source), self.box(target)
        begin = [shapes.simplified(a - b) for a, b in zip(start, origin, strict=True)]
        return dist.window(value, ShapeExpr(begin), ShapeExpr(lengths))

    def visit_binding(self, binding: Binding) -> None:
        call = binding.value
        if isinstance(call, TupleGetItem):
            whole = self.visit_expr(call.tuple_value)
            if isinstance(whole, Tuple) and type(field := whole.fields[call.index]) is Var:
                self.remap[binding.var] = field
                return
        is_call = isinstance(call, Call) and not isinstance(binding, MatchCast)
        if is_call and any(is_spread(x.struct_info) for x in (call, *getattr(call, "args", ()))):
            assert isinstance(call, Call)
            self.rebind(binding, self.local_call(call, list(map(self.visit_expr, call.args))))
        else:
            super().visit_binding(binding)

    def local_call(self, call: Call, args: list[Expr]) -> Expr:
        operator, made = operator_of(call), call.struct_info
        source, local = call.args[0].struct_info if args else made, self.visit_struct_info(made)
        match operator:
            case dist.Slice() | dist.ReplicaToShard() | dist.ToTensor():
                return self.cut(args[0], source, made)
            case dist.Redistribute():
                return self.exchange(collectives.REDISTRIBUTE, call, args[0])
            case dist.AllReduce():
                how = StringImm(operator.op_type), ShapeExpr(operator.mesh_axes)
                return self.exchange(collectives.REDUCE, call, args[0], *how)
            case dist.CallTIRLocalView():
                return Call(op.core.CallTIR.op, args, None, [local])
            case dist.CallLocalView():
                return operator.operator(*args)
            case Operator() if not call.sinfo_args:
                return self._operator(operator, call, args)
            case None if not isinstance(call.op, ExternFunc):
                raise UnsupportedError("a DTensor cannot pass between functions: inline the callee")
        callee, declared = call.op, list(map(self.visit_struct_info, call.sinfo_args))
        if isinstance(callee, ExternFunc) and callee.global_symbol in _PLAIN_CACHE_FUNCTIONS:
            callee = ExternFunc(_PLAIN_CACHE_FUNCTIONS[callee.global_symbol])
            args = [args[0], ShapeExpr(_extents(local))] if is_spread(made) else args
        return Call(callee, args, call.attrs, declared)

    def _operator(self, operator: Operator, call: Call, args: list[Expr]) -> Expr:
        """An operand named `shape` is that of the result."""
        if _is_split(call.struct_info):
            shape = ShapeExpr(self.box(call.struct_info)[1])
            if operator.is_view:
                return op.reshape(args[0], shape)
            names = [name for name, _, _ in operator.operands()]
            args = [shape if name == "shape" else x for name, x in zip(names, args, strict=False)]
        return Call(call.op, args, call.attrs)

    def exchange(self, name: str, call: Call, value: Expr, *details: Any) -> Expr:
        source, target = call.args[0].struct_info, call.struct_info
        sides = (StringImm(partition_of(info, self.mesh).text()) for info in (source, target))
        args = [value, ShapeExpr(_extents(target)), *sides, *details]
        return self.communicate(name, args, self.visit_struct_info(target))


class _ForAnyWorker(Lowerer):
    """A worker asks for its rank only if parts differ in shape, or if it cuts out its own."""

    _func: Function | None = None

    def visit_function(self, func: Function) -> Function:
        if self._func is not None:
            return super().visit_function(func)
        self._func, self.mesh, self.rank = func, sole_mesh(func), tir.SizeVar("rank", "int64")
        lowered = self._lowered(func, asks_rank=False)
        if any(node is self.rank for node in walk(lowered)):
            self.remap.clear()
            lowered = self._lowered(func, asks_rank=True)
        return lowered

    def _lowered(self, func: Function, asks_rank: bool) -> Function:
        builder = self.builder
        params = [Var(param.name_hint, unspread(param.struct_info)) for param in func.params]
        builder.begin_scope(params)
        builder.begin_block()
        if asks_rank:
            mesh = [ShapeExpr(self.mesh.shape)]
            asked = self.communicate(collectives.REQUIRE_WORKERS, mesh, ShapeStructInfo(ndim=1))
            builder.match_cast(builder.emit(asked), ShapeStructInfo([self.rank]))
        for old, new in zip(func.params, params, strict=True):
            infos = iter(tensors_of(old.struct_info))
            self.remap[old] = self.each_tensor(new, lambda x: self._received(x, next(infos)))  # noqa: B023
        prologue, body = builder.end_block(), self.visit_body(func.body)
        builder.end_scope()
        return self.rebuilt(func, params, builder.sequence([prologue, *body.blocks], body.body))

    def _received(self, whole: Expr, info: StructInfo) -> Expr:
        if isinstance(info, DTensorStructInfo) and (axis := even_axis(info)) is not None:
            return self.builder.emit(ccl.scatter_from_worker0(whole, self.mesh.shape[0], axis))
        copy = self.builder.emit(ccl.broadcast_from_worker0(whole))
        return (
            self.builder.emit(self.cut(copy, copy.struct_info, info)) if _is_split(info) else copy
        )
