"""Computes only that part of a tensor which is used, such as a classifier's first token.

Where every use of a value cuts out the same few positions of an axis, the cut moves to the
operands, and so on upward for as long as each operator treats those positions independently.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from operator import is_

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.ir.module import IRModule
from treadle.ir.transform import FunctionPass, Pass, PassContext, PassInfo
from treadle.passes.aliases import mutable_values
from treadle.passes.peephole import (
    dtype_of,
    extents,
    is_open_to_rules,
    name_of,
    sole_number,
)
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import (
    Binding,
    Call,
    Constant,
    DataflowVar,
    Expr,
    Function,
    ShapeExpr,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import operator_of
from treadle.relax.op.factors import operator_factors
from treadle.relax.struct_info import ShapeStructInfo, TensorStructInfo
from treadle.relax.usage import bindings, uses
from treadle.te.topi import shapes

_END, _LONG = 2**63 - 1, 128


def NarrowToUses() -> Pass:
    def narrow(func: Function, mod: IRModule, ctx: PassContext) -> Function:
        cuts = _cuts(func)
        return _Narrower(cuts).visit_function(func) if cuts and not mutable_values(func) else func

    return FunctionPass(Function, narrow, PassInfo(1, "NarrowToUses"))


@dataclass(frozen=True)
class _Cut:
    """Python's `[begin:end]` on an axis. An empty axis stays empty, as any error should."""

    axis: int
    begin: int
    end: int

    @classmethod
    def made_by(cls, call: Call) -> _Cut | None:
        """The cut that a call makes in its first operand, if that leaves half of it at most."""
        operator, cut = operator_of(call), None
        assert operator is not None
        match name_of(call), call.args:
            case "take", [_, Constant() as index] if not index.data.shape:
                begin = int(index.data.array)
                if operator["mode"] == "fast":
                    cut = cls(operator["axis"] or 0, begin, begin + 1 or _END)
            case "strided_slice", [_, *bounds] if not operator["assume_inbound"]:
                axes, begin_at, end_at, *steps = map(sole_number, bounds)
                if not (axes is None or begin_at is None or end_at is None) and set(steps) <= {1}:
                    cut = cls(axes, begin_at, end_at)
        if cut is None:
            return None
        whole = extents(call.args[0])
        cut = replace(cut, axis=shapes.normalize_axis(cut.axis, len(whole)))
        return cut if cut._is_small(whole[cut.axis]) else None

    def _is_small(self, extent: tir.PrimExpr) -> bool:
        """An unknown extent is taken to be long."""
        length = extent.value if isinstance(extent, tir.IntImm) else _LONG
        return 0 < len(range(length)[self.begin : self.end]) <= length // 2

    def of(self, tensor: Expr) -> Call:
        return op.strided_slice(tensor, [self.axis], [self.begin], [self.end])


def _operand_cuts(call: Call, cut: _Cut) -> Sequence[_Cut | None] | None:
    """How to cut the tensors that a call takes, which come first, so that it gives this cut."""
    operator = operator_of(call)
    tensors = [x for x in call.args if isinstance(x.struct_info, TensorStructInfo)]
    if operator is None or (operator.is_view and dtype_of(call) != dtype_of(tensors[0])):
        return None
    if not all(map(is_, tensors, call.args)) or name_of(call) in ("take", "strided_slice"):
        return None
    if not operator.is_view and any(isinstance(x.struct_info, ShapeStructInfo) for x in call.args):
        return None
    axes = operand_axes(call, cut.axis)
    return [None if n is None else replace(cut, axis=n) for n in axes] if axes else None


def operand_axes(call: Call, axis: int) -> list[int | None] | None:
    """The axis of each tensor among the operands, if any, that this axis of the result follows."""
    tensors = [x for x in call.args if isinstance(x.struct_info, TensorStructInfo)]
    factors = operator_factors(call, call.struct_info)
    axes = next((list(x.operands) for x in factors if list(x.results) == [axis]), [])
    if not axes or len(axes) != len(tensors):
        return None
    followed = [extents(x)[own] for x, own in zip(tensors, axes, strict=True) if own is not None]
    is_even = same_extents(followed, [extents(call)[axis]] * len(followed))
    return axes if is_even else None  # else a position of one is several of the other


def _cuts(func: Function) -> dict[Var, _Cut]:
    """The values of which only a cut needs computing."""
    cuts: dict[Var, _Cut] = {}
    wanted: dict[Expr, set[_Cut | None]] = {}
    for binding in reversed(list(bindings(func))):
        var, call = binding.var, binding.value
        parts: Sequence[Binding | Expr] = [binding]
        own: Sequence[_Cut | None] = ()
        is_operator = isinstance(binding, VarBinding) and operator_of(call) is not None
        if is_operator and isinstance(call, Call) and is_open_to_rules(call):
            parts, own = call.args, [_Cut.made_by(call)]
            cut, *others = wanted.get(var, [None])
            is_cut = cut and not others and isinstance(var, DataflowVar)
            if cut and is_cut and (of_operands := _operand_cuts(call, cut)):
                cuts[var], own = cut, of_operands
        for part, cut in zip_longest(parts, own):
            for used in uses(part) if part is not None else ():
                wanted.setdefault(used, set()).add(cut if used is part else None)
    return cuts


class _Narrower(Mutator):
    def __init__(self, cuts: dict[Var, _Cut]) -> None:
        super().__init__()
        self._cuts = cuts

    def visit_binding(self, binding: Binding) -> None:
        call = binding.value
        if binding.var in self._cuts:
            assert isinstance(call, Call)
            narrowed = self._narrowed(call, self._cuts[binding.var])
            self.remap[binding.var] = self.builder.emit(narrowed)
        elif isinstance(call, Call) and call.args and call.args[0] in self._cuts:
            # The cut is made. A `take` still drops the axis, and still refuses an empty one.
            value = self.visit_expr(call.args[0])
            if name_of(call) == "take":
                value = call.replace(args=[value, const(0, "int64")])
            self.rebind(binding, self.builder.normalize(value))
        else:
            super().visit_binding(binding)

    def _narrowed(self, call: Call, cut: _Cut) -> Call:
        operator, args = operator_of(call), list(map(self.visit_expr, call.args))
        assert operator is not None
        for position, own in enumerate(_operand_cuts(call, cut) or ()):
            if own is not None:
                if call.args[position] not in self._cuts:
                    args[position] = self.builder.emit(own.of(args[position]))
                length = extents(args[position])[own.axis]
        if not operator.is_view:
            return call.replace(args=args)
        shape = ShapeExpr(shapes.replaced(extents(call), cut.axis, length))
        return op.reshape(args[0], shape).replace(span=call.span)
