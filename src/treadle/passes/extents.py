"""Spells out the extents of an operator's operands, which its kernel needs by name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import tir
from treadle.dtype import INT64
from treadle.passes.kernel_calls import has_extents
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import Call, Expr, ShapeExpr, Tuple, TupleGetItem, Var
from treadle.relax.struct_info import (
    UNKNOWN_NDIM,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)


def spelled_out(arg: Expr) -> Expr:
    """`arg` with the fields of a tuple, and the extents of a shape, in place of a variable."""
    info = arg.struct_info
    if isinstance(arg, Tuple):
        return arg.map_children(spelled_out)
    if isinstance(info, TupleStructInfo):
        return Tuple([spelled_out(TupleGetItem(arg, i)) for i in range(len(info.fields))])
    if isinstance(arg, Var) and isinstance(info, ShapeStructInfo) and info.values is not None:
        return ShapeExpr(info.values)
    return arg


class ExtentNamer:
    """Casts operands of known rank to new sizes. A variable keeps its sizes through its scope."""

    def __init__(self, builder: BlockBuilder) -> None:
        self._builder = builder
        self._known: dict[Expr, StructInfo] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self._known)
        yield
        self._known = outer

    def named(self, call: Call) -> Call:
        """The call, with whatever can be named of its operands."""
        if has_extents(call.struct_info, *(arg.struct_info for arg in call.args)):
            return call
        args = [self._cast(spelled_out(arg)) for arg in call.args]
        renewed = self._builder.normalize(call.rebuilt(call.op, args, call.span))
        assert isinstance(renewed, Call)
        return renewed

    def _cast(self, arg: Expr) -> Expr:
        if isinstance(arg, Tuple):
            return arg.map_children(self._cast)
        info = self._known.get(arg) or self._with_sizes(arg.struct_info)
        if info is None:
            return arg
        self._known[arg] = info
        return spelled_out(self._builder.match_cast(arg, info))

    def _with_sizes(self, info: StructInfo) -> StructInfo | None:
        if isinstance(info, PrimStructInfo) and info.value is None and info.dtype is INT64:
            return PrimStructInfo(value=tir.Var(self._builder.get_unique_name("value"), INT64))
        if not isinstance(info, TensorStructInfo | ShapeStructInfo):
            return None
        if has_extents(info) or info.ndim == UNKNOWN_NDIM:
            return None
        sizes = [
            tir.SizeVar(self._builder.get_unique_name("size"), INT64) for _ in range(info.ndim)
        ]
        if isinstance(info, ShapeStructInfo):
            return ShapeStructInfo(sizes)
        return TensorStructInfo(sizes, info.dtype, info.vdevice)
