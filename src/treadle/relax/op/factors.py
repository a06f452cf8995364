"""The independent factors of an operator's work, by which it can be sharded or narrowed.

An operator's `factors(result, *operands)` takes the extents of a tensor, a list for a tuple and the
value of a primitive. It labels each axis of each tensor among the operands, as an einsum would:

    2            position `i` of this axis alone makes position `i` of the result's axis 2
    Leading(2)   so too for equal blocks of the two axes, whose extents may differ
    "k"          the axes with this name are combined away, by the operator's `combiner`
    None         the whole axis is needed

So a product of matrices is `[[0, "k"], ["k", 1]]`. With no rule, all of every operand is needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from treadle import tir
from treadle.relax.expr import Call
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import (
    PrimStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.te.topi import shapes
from treadle.te.topi.shapes import Shape


@dataclass(frozen=True)
class Leading:
    axis: int


Label: TypeAlias = int | Leading | str | None
Labels: TypeAlias = Sequence[Sequence[Label]]


@dataclass(frozen=True, eq=False)
class Factor:
    """Work that falls into `size` pieces, each on an equal block of one axis of some tensors."""

    size: tir.PrimExpr
    operands: Sequence[int | None]
    """The axis of each tensor among the operands, or None if every piece needs all of it."""
    results: Sequence[int | None]
    reduction: str | None = None
    """How the pieces' results combine, if each is as large as the whole."""

    @property
    def axes(self) -> list[int | None]:
        return [*self.operands, *self.results]


def operator_factors(call: Call, result: StructInfo) -> list[Factor]:
    """The factors of a call, if the extents that its rule relates are proved to fit."""
    operator, infos = operator_of(call), [arg.struct_info for arg in call.args]
    if operator is None or type(operator).factors is Operator.factors:
        return []
    given = [x for x in leaves(*infos) if isinstance(x, TensorStructInfo)]
    made = [x for x in leaves(result) if isinstance(x, TensorStructInfo)]
    known = [x.extents for x in (*given, *made) if x.extents is not None]
    if not made or len(known) < len(given) + len(made):
        return []
    operands, results = known[: len(given)], known[len(given) :]
    labels = operator.factors(results[0], *map(_described, infos))
    factors = _labelled(labels, operands, results, operator.combiner) if labels else ()
    return [factor for factor in factors if not (factor.reduction and made[0].dtype.is_bool)]


def _described(info: StructInfo) -> Any:
    if isinstance(info, TupleStructInfo):
        return list(map(_described, info.fields))
    if isinstance(info, PrimStructInfo):
        return info.value
    return next((x.extents for x in leaves(info) if isinstance(x, TensorStructInfo)), None)


def _labelled(
    labels: Labels, operands: Sequence[Shape], results: Sequence[Shape], reduction: str | None
) -> Iterator[Factor]:
    leading = {x.axis for row in labels for x in row if isinstance(x, Leading)}
    rows = [[x.axis if isinstance(x, Leading) else x for x in row] for row in labels]
    for label in dict.fromkeys(x for row in rows for x in row if x is not None):
        kept = label if isinstance(label, int) else None
        if any(row.count(label) > 1 for row in rows) or (kept is None and reduction is None):
            continue
        axes = [row.index(label) if label in row else None for row in rows]
        pairs = zip([*operands, *results], [*axes, *[kept] * len(results)], strict=True)
        extents = [shape[axis] for shape, axis in pairs if axis is not None]
        if label in leading:
            size = reduce(common_divisor, extents)
        elif not all(shapes.equal(size := extents[0], extent) for extent in extents):
            continue
        if not (isinstance(size, tir.IntImm) and size.value < 2):
            yield Factor(size, axes, [kept] * len(results), reduction if kept is None else None)


def common_divisor(a: tir.PrimExpr, b: tir.PrimExpr) -> tir.PrimExpr:
    """The most equal blocks that both of two extents are sure to fall into."""
    if isinstance(a, tir.IntImm) and isinstance(b, tir.IntImm):
        return tir.index(math.gcd(a.value, b.value))
    if shapes.equal(a, b):
        return a
    for part, whole in (a, b), (b, a):
        if isinstance(part, tir.IntImm) and part.value and shapes.equal(whole % part, shapes.ZERO):
            return part
    return shapes.ONE


def aligned(shape: Shape, labels: Sequence[Label]) -> list[Label]:
    """The last of the labels, for a tensor that broadcasts."""
    pairs = zip(shape, labels[len(labels) - len(shape) :], strict=True)
    return [None if shapes.is_constant(extent, 1) else label for extent, label in pairs]


def all_but(rank: int, axes: shapes.Axes) -> list[Label]:
    """The labels of a tensor whose other axes are the result's."""
    mixed = shapes.normalize_axes(axes, rank)
    return [None if axis in mixed else axis for axis in range(rank)]


def reducing(rank: int, axes: shapes.Axes, keepdims: bool) -> Labels:
    """The rule for an operand whose `axes` are combined away."""
    reduced = shapes.normalize_axes(axes, rank)
    kept = range(rank) if keepdims else shapes.without(range(rank), reduced)
    labels: list[Label] = [str(n) if n in reduced else kept.index(n) for n in range(rank)]
    return [labels]


def broadcasting(operator: Operator, result: Shape, *operands: Any) -> Labels:
    """The rule for operands whose last axes line up with the result's."""
    return [aligned(x, range(len(result))) for x in operands if isinstance(x, Sequence)]


def outside_axes(operator: Operator, result: Shape, first: Shape, *others: Shape) -> Labels:
    """The rule for an operator that mixes its first operand along its `axes`, or its `axis`."""
    attributes = dict(operator.items())
    mixed = attributes["axes"] if "axes" in attributes else attributes["axis"]
    return [all_but(len(first), mixed), *([None] * len(shape) for shape in others)]


def in_view(operator: Operator, result: Shape, source: Shape, *_: Any) -> Labels:
    """A view pairs two axes that have as many elements before them."""

    def starts(shape: Shape) -> list[tuple[int, tir.PrimExpr]]:
        axes = [axis for axis, extent in enumerate(shape) if not shapes.is_constant(extent, 1)]
        return [(axis, math.prod(shape[:axis], start=shapes.ONE)) for axis in axes]

    labels: list[Label] = [None] * len(source)
    if shapes.equal(shapes.size(source), shapes.size(result)):
        theirs = starts(result)
        for axis, start in starts(source):
            labels[axis] = next((Leading(at) for at, n in theirs if shapes.equal(n, start)), None)
    return [labels]
