"""Patterns over expressions. Each yields every way in which it matches, so a caller can backtrack.

A pattern that occurs twice must match the same expression both times.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Self

from treadle import tir
from treadle.errors import BadIndexError, BadTypeError
from treadle.ir.expr import BaseFunc, GlobalVar, Op
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.relax import expr as ex
from treadle.relax.conversion import to_struct_info
from treadle.relax.dpl.graph import Linkable, PatternContext
from treadle.relax.dpl.match import Match
from treadle.relax.expr import Expr, Var
from treadle.relax.normalizer import COMPOUND
from treadle.relax.op.definition import operator_of
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.relax.subtyping import FAIL_L2, base_check, is_base_of

Matches = Iterator[Match]


class DFPattern(Linkable):
    def _fits(self, value: Expr) -> bool:
        """The test of a pattern without parts."""
        raise NotImplementedError

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if self._fits(match.resolve(expr)):
            yield match

    def matches(self, expr: Expr, match: Match) -> Matches:
        """Each way to extend `match` so that this pattern stands for `expr`."""
        value = match.resolve(expr)
        if (earlier := match.exprs.get(self)) is None:
            yield from (found.bound(self, value) for found in self._matches(expr, match))
        elif earlier is value or (type(value) not in COMPOUND and structural_equal(earlier, value)):
            yield match

    def find(self, expr: Expr, values: Mapping[Var, Expr]) -> Matches:
        """Each complete match of `expr`, looking through the variables in `values`."""
        return filter(Match.is_consistent, self.matches(expr, Match(values)))

    def extract_matched_expr(
        self, expr: Expr, var2val: Mapping[Var, Expr] | None = None
    ) -> dict[DFPattern, Expr] | None:
        """What each part of the pattern stands for in the first match, if there is one."""
        return next((dict(found.exprs) for found in self.find(expr, var2val or {})), None)

    def match(self, expr: Expr, var2val: Mapping[Var, Expr] | None = None) -> bool:
        return self.extract_matched_expr(expr, var2val) is not None

    def __call__(
        self, *args: DFPattern, varg_default_wildcard: bool = False, add_constraint: bool = True
    ) -> CallPattern:
        """A call. Inside a `PatternContext`, each argument is also linked to it."""
        call = CallPattern(self, args, varg_default_wildcard)
        if add_constraint and PatternContext.is_open():
            for index, arg in enumerate(args):
                arg.used_by(call, index)
        return call

    def __add__(self, other: DFPattern) -> CallPattern:
        return ExprPattern(Op.get("relax.add"))(self, other)

    def __sub__(self, other: DFPattern) -> CallPattern:
        return ExprPattern(Op.get("relax.subtract"))(self, other)

    def __mul__(self, other: DFPattern) -> CallPattern:
        return ExprPattern(Op.get("relax.multiply"))(self, other)

    def __truediv__(self, other: DFPattern) -> CallPattern:
        return ExprPattern(Op.get("relax.divide"))(self, other)

    def __or__(self, other: DFPattern) -> OrPattern:
        return OrPattern(self, other)

    def __and__(self, other: DFPattern) -> AndPattern:
        return AndPattern(self, other)

    def __invert__(self) -> NotPattern:
        return NotPattern(self)

    def has_attr(self, attrs: Mapping[str, Any]) -> AttrPattern:
        return AttrPattern(self, attrs)

    def has_struct_info(self, struct_info: StructInfo) -> StructInfoPattern:
        return StructInfoPattern(self, to_struct_info(struct_info))

    def has_dtype(self, dtype: str) -> DataTypePattern:
        return DataTypePattern(self, dtype)

    def has_shape(self, shape: Sequence[tir.ExprLike]) -> ShapePattern:
        return ShapePattern(self, shape)

    def optional(self, option_constructor: Any) -> OrPattern:
        """This pattern, with or without `option_constructor` around it."""
        return OrPattern(self, option_constructor(self))

    def same_shape_as(self, *others: DFPattern) -> None:
        """In the current `PatternContext`, require tensors of one shape."""
        PatternContext.current().same_shapes.append((self, *others))

    def dup(self) -> Self:
        """An equal pattern that may stand for another variable."""
        return copy(self)


def _each(patterns: Sequence[DFPattern], exprs: Sequence[Expr], match: Match) -> Matches:
    if len(patterns) != len(exprs):
        return
    if not patterns:
        yield match
        return
    for found in patterns[0].matches(exprs[0], match):
        yield from _each(patterns[1:], exprs[1:], found)


def _require_patterns(parts: Sequence[Any]) -> None:
    for part in parts:
        if not isinstance(part, DFPattern):
            raise BadTypeError(f"expected a pattern, not {type(part).__name__}")


@dataclass(eq=False)
class WildcardPattern(DFPattern):
    def _fits(self, value: Expr) -> bool:
        return True


@dataclass(eq=False)
class ExprPattern(DFPattern):
    expr: Expr

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if self.expr is expr or structural_equal(self.expr, match.resolve(expr)):
            yield match


@dataclass(eq=False)
class ConstantPattern(DFPattern):
    def _fits(self, value: Expr) -> bool:
        return isinstance(value, ex.Constant)


@dataclass(eq=False)
class VarPattern(DFPattern):
    """A variable, of this name unless that is empty. It is not looked through."""

    name: str = ""
    _kind = Var

    def matches(self, expr: Expr, match: Match) -> Matches:
        is_named = isinstance(expr, self._kind) and self.name in ("", expr.name_hint)
        if is_named and match.exprs.get(self, expr) is expr:
            yield match.bound(self, expr)


class DataflowVarPattern(VarPattern):
    _kind = ex.DataflowVar


@dataclass(eq=False)
class GlobalVarPattern(DFPattern):
    name: str = ""

    def _fits(self, value: Expr) -> bool:
        return isinstance(value, GlobalVar) and self.name in ("", value.name_hint)


@dataclass(eq=False)
class ExternFuncPattern(DFPattern):
    global_symbol: str = ""

    def _fits(self, value: Expr) -> bool:
        return isinstance(value, ex.ExternFunc) and self.global_symbol in ("", value.global_symbol)


@dataclass(eq=False)
class PrimArrPattern(DFPattern):
    """A shape expression with these extents."""

    fields: Sequence[tir.ExprLike]

    def __getitem__(self, index: int) -> tir.ExprLike:
        return self.fields[index]

    def _fits(self, value: Expr) -> bool:
        wanted = ShapeStructInfo(self.fields)
        return isinstance(value, ex.ShapeExpr) and is_base_of(wanted, value.struct_info)


@dataclass(eq=False)
class CallPattern(DFPattern):
    """With `varg_default_wildcard`, the call may have further arguments."""

    op: DFPattern
    args: Sequence[DFPattern]
    varg_default_wildcard: bool = False

    def __post_init__(self) -> None:
        _require_patterns([self.op, *self.args])

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if not isinstance(call := match.resolve(expr), ex.Call):
            return
        args = call.args[: len(self.args)] if self.varg_default_wildcard else call.args
        for found in self.op.matches(call.op, match):
            yield from _each(self.args, args, found)
            if (operator := operator_of(call)) is not None and operator.is_commutative:
                yield from _each(self.args, args[::-1], found)


@dataclass(eq=False)
class FunctionPattern(DFPattern):
    params: Sequence[DFPattern]
    body: DFPattern

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if isinstance(func := match.resolve(expr), ex.Function):
            own = {b.var: b.value for b in func.body.bindings if isinstance(b, ex.VarBinding)}
            inside = replace(match, values={**match.values, **own})
            yield from _each([*self.params, self.body], [*func.params, func.body.body], inside)


@dataclass(eq=False)
class TuplePattern(DFPattern):
    fields: Sequence[DFPattern]

    def __post_init__(self) -> None:
        _require_patterns(self.fields)

    def __getitem__(self, index: int | None) -> TupleGetItemPattern:
        if index is not None and index >= len(self.fields):
            raise BadIndexError(f"the pattern has {len(self.fields)} fields, and no field {index}")
        return TupleGetItemPattern(self, index)

    def __len__(self) -> int:
        return len(self.fields)

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if isinstance(value := match.resolve(expr), ex.Tuple):
            yield from _each(self.fields, value.fields, match)


@dataclass(eq=False)
class UnorderedTuplePattern(DFPattern):
    fields: Sequence[DFPattern]

    def _matches(self, expr: Expr, match: Match) -> Matches:
        value = match.resolve(expr)
        if isinstance(value, ex.Tuple) and len(value.fields) == len(self.fields):
            for order in permutations(value.fields):
                yield from _each(self.fields, order, match)


@dataclass(eq=False)
class TupleGetItemPattern(DFPattern):
    """An `index` of None or -1 stands for any."""

    tuple: DFPattern
    index: int | None = None

    def _matches(self, expr: Expr, match: Match) -> Matches:
        item = match.resolve(expr)
        if isinstance(item, ex.TupleGetItem) and self.index in (None, -1, item.index):
            yield from self.tuple.matches(item.tuple_value, match)


@dataclass(eq=False)
class OrPattern(DFPattern):
    left: DFPattern
    right: DFPattern

    def _matches(self, expr: Expr, match: Match) -> Matches:
        yield from self.left.matches(expr, match)
        yield from self.right.matches(expr, match)


@dataclass(eq=False)
class AndPattern(DFPattern):
    left: DFPattern
    right: DFPattern

    def _matches(self, expr: Expr, match: Match) -> Matches:
        return _each([self.left, self.right], [expr, expr], match)


@dataclass(eq=False)
class NotPattern(DFPattern):
    reject: DFPattern

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if not any(map(Match.is_consistent, self.reject.matches(expr, match))):
            yield match


@dataclass(eq=False)
class StructInfoPattern(DFPattern):
    """Its symbolic sizes stand for any extents, but each for one throughout a match."""

    pattern: DFPattern
    struct_info: StructInfo

    def _matches(self, expr: Expr, match: Match) -> Matches:
        found = expr.struct_info_
        if found is not None and base_check(self.struct_info, found) >= FAIL_L2:
            yield from self.pattern.matches(expr, match.demanding(self.struct_info, found))


@dataclass(eq=False)
class DataTypePattern(DFPattern):
    pattern: DFPattern
    dtype: str

    def _matches(self, expr: Expr, match: Match) -> Matches:
        if isinstance(info := expr.struct_info_, TensorStructInfo) and info.dtype == self.dtype:
            yield from self.pattern.matches(expr, match)


@dataclass(eq=False)
class ShapePattern(DFPattern):
    """A tensor with just these extents. A symbolic size stands only for itself."""

    pattern: DFPattern
    shape: Sequence[tir.ExprLike]

    def _matches(self, expr: Expr, match: Match) -> Matches:
        info = expr.struct_info_
        if info is not None and is_base_of(TensorStructInfo(self.shape, None), info):
            yield from self.pattern.matches(expr, match)


@dataclass(eq=False)
class AttrPattern(DFPattern):
    """A call, a function or an operator that has at least these attributes."""

    pattern: DFPattern
    attrs: Mapping[str, Any]

    def _matches(self, expr: Expr, match: Match) -> Matches:
        value = match.resolve(expr)
        found: Any = value.properties if isinstance(value, Op) else None
        if isinstance(value, ex.Call | BaseFunc):
            found = value.attrs
        if all(found and key in found and _equal(x, found[key]) for key, x in self.attrs.items()):
            yield from self.pattern.matches(expr, match)


def _equal(wanted: Any, found: Any) -> bool:
    """Structural equality, but an integer is itself however it is held."""
    if isinstance(wanted, list | tuple) and isinstance(found, list | tuple):
        return len(wanted) == len(found) and all(map(_equal, wanted, found))
    a, b = (x.value if isinstance(x, tir.IntImm | tir.FloatImm) else x for x in (wanted, found))
    return structural_equal(a, b) if isinstance(a, Node) or isinstance(b, Node) else bool(a == b)
