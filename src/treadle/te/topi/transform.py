"""Rearrangements of a tensor's elements that do not depend on data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat

from treadle import tir
from treadle.errors import BadValueError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.shapes import ONE, ZERO, Axes, Checks, Index, Shape
from treadle.tir import ExprLike, PrimExpr, op


def completed_shape(old: Shape, new: Shape) -> list[PrimExpr]:
    """The target of a reshape, with the extent that is given as -1 worked out."""
    open_axes = [axis for axis, extent in enumerate(new) if shapes.is_constant(extent, -1)]
    if not open_axes:
        return list(new)
    others = shapes.without(new, open_axes)
    if len(open_axes) > 1 or any(shapes.is_constant(extent, 0) for extent in others):
        raise BadValueError(f"the extent that -1 stands for in {shapes.shown(new)} is ambiguous")
    # Common factors cancel first, so that a size of 0 at run time divides nothing.
    facts = shapes.facts_of([*old, *others])
    total, divisor = facts.poly(shapes.size(old)), facts.poly(1)
    for factor in map(facts.poly, others):
        quotient, remainder = facts.divide(total, factor)
        total, divisor = (quotient, divisor) if remainder == 0 else (total, divisor * factor)
    return shapes.replaced(new, open_axes[0], facts.expr(facts.divide(total, divisor)[0]))


def require_same_size(old: Shape, new: Shape) -> Checks:
    if any(isinstance(extent, tir.IntImm) and extent.value < 0 for extent in new):
        raise BadValueError(f"the shape {shapes.shown(new)} has a negative extent")
    what = "the numbers of elements before and after a reshape"
    return shapes.require_equal(shapes.size(old), shapes.size(new), what)


def reshape(a: Tensor, newshape: Sequence[ExprLike]) -> Tensor:
    shape = completed_shape(a.shape, shapes.wide(newshape))

    def element(i: Index) -> PrimExpr:
        if any(shapes.is_constant(extent, 0) for extent in a.shape):
            return tir.const(0, a.dtype)
        facts = shapes.facts_of([*shape, *a.shape], i)
        rest = facts.poly(0)
        for position, extent in zip(i, shape, strict=True):
            rest = rest * facts.poly(extent) + facts.poly(position)
        source = []
        for extent in reversed(a.shape[1:]):
            rest, within = facts.divide(rest, facts.poly(extent))
            source.append(within)
        return a(*map(facts.expr, [rest, *reversed(source)][: a.ndim]))

    return tabulate(shape, element, "T_reshape", require_same_size(a.shape, shape))


def along(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and the position of an axis; for None, the flattened tensor and its one axis."""
    if axis is None:
        return a if a.ndim == 1 else reshape(a, [shapes.size(a.shape)]), 0
    return a, shapes.normalize_axis(axis, a.ndim)


def expand_dims(a: Tensor, axis: int | Sequence[int], num_newaxis: int = 1) -> Tensor:
    """Add `num_newaxis` axes at `axis`; or one at each of several positions in the result."""
    if isinstance(axis, Sequence):
        axes = shapes.normalize_axes(axis, a.ndim + len(axis))
    else:
        first = shapes.normalize_axis(axis, a.ndim + 1)
        axes = list(range(first, first + num_newaxis))
    shape = shapes.inserted(a.shape, axes, repeat(ONE))
    return tabulate(shape, lambda i: a(*shapes.without(i, axes)), "T_expand_dims")


def squeezed_axes(shape: Shape, axis: Axes) -> list[int]:
    """The axes that go. A symbolic one goes if it is named, and one that cannot be 1 stays."""
    return [
        position
        for position in shapes.normalize_axes(axis, len(shape))
        if shapes.is_constant(shape[position], 1)
        or (axis is not None and not isinstance(shape[position], tir.IntImm))
    ]


def squeeze(a: Tensor, axis: Axes = None) -> Tensor:
    axes = squeezed_axes(a.shape, axis)
    checks = shapes.require_shape([a.shape[n] for n in axes], [ONE] * len(axes), "squeeze")
    shape = shapes.without(a.shape, axes)
    return tabulate(
        shape, lambda i: a(*shapes.inserted(i, axes, repeat(ZERO))), "T_squeeze", checks
    )


def permutation(axes: Sequence[int] | None, rank: int) -> list[int]:
    if axes is not None and len(axes) != rank:
        raise BadValueError(f"{axes} is not an order for the axes of a tensor of rank {rank}")
    return list(reversed(range(rank))) if axes is None else shapes.normalize_axes(axes, rank)


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = permutation(axes, a.ndim)
    shape = [a.shape[axis] for axis in order]
    return tabulate(shape, lambda i: a(*shapes.inserted([], order, i)), "T_transpose")


def relayout(a: Tensor, index_map: tir.IndexMap, pad_value: float = 0) -> Tensor:
    """Move each element to where a one-to-one map sends its index. The gaps hold `pad_value`."""
    shape = index_map.map_shape(a.shape)
    if any(shapes.is_constant(extent, 0) for extent in a.shape):
        return tabulate(shape, lambda _: tir.const(pad_value, a.dtype), "T_relayout")
    inverse, is_gap = index_map.non_surjective_inverse(a.shape)

    def element(i: Index) -> PrimExpr:
        at = {v: n.astype(v.dtype) for v, n in zip(inverse.initial_indices, i, strict=True)}
        gap, *source = (tir.substitute(x, at) for x in (is_gap, *inverse.final_indices))
        return op.if_then_else(gap, tir.const(pad_value, a.dtype), a(*source))

    return tabulate(shape, element, "T_relayout")


def broadcast_to(data: Tensor, shape: Sequence[ExprLike]) -> Tensor:
    target = shapes.wide(shape)
    checks = shapes.require_broadcast(data.shape, target)

    def element(i: Index) -> PrimExpr:
        return data(*shapes.broadcast_index(data.shape, target, i))

    return tabulate(target, element, "T_broadcast_to", checks)


def flip(a: Tensor, axis: int = 0) -> Tensor:
    at = shapes.normalize_axis(axis, a.ndim)
    last = a.shape[at] - 1
    return tabulate(a.shape, lambda i: a(*shapes.replaced(i, at, last - i[at])), "T_flip")


def joined_shape(parts: Sequence[Shape], axis: int) -> tuple[list[PrimExpr], Checks]:
    """The shape of a concatenation."""
    first, checks = parts[0], []
    for position, part in enumerate(parts):
        expected = shapes.replaced(first, axis, *part[axis : axis + 1])
        checks += shapes.require_shape(part, expected, f"tensors[{position}]")
    total = functools.reduce(op.add, [part[axis] for part in parts])
    return shapes.replaced(first, axis, shapes.simplified(total)), checks


def concatenate(a_tuple: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not a_tuple:
        raise BadValueError("there must be at least one tensor to concatenate")
    at = shapes.normalize_axis(axis, a_tuple[0].ndim)
    shape, checks = joined_shape([part.shape for part in a_tuple], at)
    parts = [part for part in a_tuple if not shapes.is_constant(part.shape[at], 0)] or a_tuple
    starts = accumulate((part.shape[at] for part in parts), initial=tir.const(0, shape[at].dtype))

    def element(i: Index) -> PrimExpr:
        pairs = zip(parts, starts, strict=False)
        return choose(i[at], [(n, x(*shapes.replaced(i, at, i[at] - n))) for x, n in pairs])

    return tabulate(shape, element, "T_concat", checks)


def choose(position: PrimExpr, options: Sequence[tuple[ExprLike, PrimExpr]]) -> PrimExpr:
    """The value of the last option that starts at or before `position`, by bisection."""
    if len(options) == 1:
        return options[0][1]
    half = len(options) // 2
    below, above = choose(position, options[:half]), choose(position, options[half:])
    return op.if_then_else(position < options[half][0], below, above)


def sections(extent: PrimExpr, cuts: int | Sequence[int]) -> list[tuple[PrimExpr, PrimExpr]]:
    """The start and the length of each piece of an axis. Of equal pieces, the last may be short."""
    facts = shapes.facts_of([extent])
    if isinstance(cuts, Sequence):
        points = shapes.wide(max(int(cut), 0) for cut in cuts)
    elif cuts > 0:
        points = [op.ceildiv(extent, cuts) * n for n in range(1, cuts)]
    else:
        raise BadValueError(f"an axis splits into at least one section, not {cuts}")
    edges = [ZERO, *(facts.simplify(op.minimum(point, extent)) for point in points), extent]
    return [(start, facts.simplify(op.maximum(end - start, 0))) for start, end in pairwise(edges)]


def split(ary: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    at = shapes.normalize_axis(axis, ary.ndim)

    def piece(start: PrimExpr, length: PrimExpr) -> Tensor:
        shape = shapes.replaced(ary.shape, at, length)
        return tabulate(shape, lambda i: ary(*shapes.replaced(i, at, i[at] + start)), "T_split")

    return [piece(*section) for section in sections(ary.shape[at], indices_or_sections)]
