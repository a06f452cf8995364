"""Reasoning about axes and symbolic extents, for lowerings and struct-info rules alike.

What a lowering assumes of sizes is proved, or refuted with an error, or else checked at run time.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

from treadle import tir
from treadle.arith import Facts
from treadle.dtype import INT64
from treadle.errors import BadValueError
from treadle.tir import ExprLike, IntImm, PrimExpr
from treadle.tir.stmt import no_op

T = TypeVar("T")
Shape: TypeAlias = Sequence[PrimExpr]
Index: TypeAlias = Sequence[PrimExpr]
Check: TypeAlias = tir.AssertStmt
Checks: TypeAlias = list[Check]
Axes: TypeAlias = int | Sequence[int] | None

ZERO, ONE = IntImm(INT64, 0), IntImm(INT64, 1)


def normalize_axis(axis: int, rank: int) -> int:
    """The position of an axis that may count from the end."""
    if not -rank <= axis < rank:
        raise BadValueError(f"a tensor of rank {rank} has no axis {axis}")
    return operator.index(axis) % rank


def normalize_axes(axes: Axes, rank: int) -> list[int]:
    """The positions of distinct axes, in the order given. None stands for all."""
    if axes is None:
        return list(range(rank))
    found = [normalize_axis(a, rank) for a in (axes if isinstance(axes, Sequence) else [axes])]
    if len(set(found)) != len(found):
        raise BadValueError(f"the axes {axes} of a tensor of rank {rank} are not distinct")
    return found


def without(items: Sequence[T], axes: Sequence[int]) -> list[T]:
    return [item for axis, item in enumerate(items) if axis not in axes]


def replaced(items: Sequence[T], axis: int, *new: T) -> list[T]:
    return [*items[:axis], *new, *items[axis + 1 :]]


def inserted(items: Sequence[T], axes: Iterable[int], new: Iterable[T]) -> list[T]:
    """The inverse of `without`: `new` goes where `axes` say, counted in the result."""
    merged = list(items)
    for axis, item in sorted(zip(axes, new, strict=False), key=operator.itemgetter(0)):
        merged.insert(axis, item)
    return merged


def wide(values: Iterable[ExprLike]) -> list[PrimExpr]:
    return [tir.index(value).astype(INT64) for value in values]


def get_const_tuple(in_tuple: Iterable[ExprLike]) -> tuple[int | PrimExpr, ...]:
    """A shape with Python's integers for the extents that are constant."""
    return tuple(n.value if isinstance(n, IntImm) else n for n in map(simplified, wide(in_tuple)))


def is_constant(extent: PrimExpr, value: int) -> bool:
    return isinstance(extent, IntImm) and extent.value == value


def constants(extents: Sequence[PrimExpr]) -> list[int] | None:
    """The values, if all are known."""
    known = [extent.value for extent in extents if isinstance(extent, IntImm)]
    return known if len(known) == len(extents) else None


def facts_of(shape: Iterable[PrimExpr], index: Index = ()) -> Facts:
    """What a shape's existence implies, and that `index` lies in its first axes."""
    facts, extents = Facts(), list(shape)
    for extent in extents:
        if not isinstance(extent, IntImm | tir.SizeVar):
            facts.assume(extent >= 0)
    for position, extent in zip(index, extents, strict=False):
        assert isinstance(position, tir.Var)
        facts.bind(position, tir.Range(extent))
    return facts


def simplified(extent: PrimExpr, *shapes: Shape) -> PrimExpr:
    """An extent in canonical form, given that tensors of these shapes exist."""
    if extent.is_atom:
        return extent
    return facts_of(n for shape in shapes for n in shape).simplify(extent)  # type: ignore[no-any-return]


def size(shape: Iterable[PrimExpr]) -> PrimExpr:
    """The number of elements."""
    return simplified(functools.reduce(tir.op.multiply, shape, tir.index(1)))


def require(condition: PrimExpr, message: str, *values: PrimExpr, given: Shape = ()) -> Checks:
    """The check that a condition needs at run time, if any. `message` has a `%d` for each value."""
    verdict = simplified(condition, given)
    if not isinstance(verdict, IntImm):
        return [tir.AssertStmt(verdict, tir.builtin.formatted(message, *wide(values)), no_op())]
    if not verdict:
        raise BadValueError(message.replace("%d", "%s") % tuple(map(shown, values)))
    return []


def require_equal(a: PrimExpr, b: PrimExpr, what: str) -> Checks:
    if a is b:
        return []
    return require(a == b, f"{what} must be equal, but are %d and %d", a, b)


def require_shape(actual: Shape, expected: Shape, name: str) -> Checks:
    if len(actual) != len(expected):
        raise BadValueError(f"`{name}` must have the shape {shown(expected)}, not {shown(actual)}")
    message = f"an axis of `{name}` must have the extent %d, not %d"
    pairs = zip(expected, actual, strict=True)
    return [check for a, b in pairs if a is not b for check in require(a == b, message, a, b)]


def shown(value: PrimExpr | Shape) -> str:
    """An extent or a shape, for a message."""
    if isinstance(value, Sequence):
        return f"({', '.join(map(shown, value))})"
    if isinstance(value, IntImm):
        return str(value.value)
    return value.name if isinstance(value, tir.Var) else str(value)


def equal(a: PrimExpr, b: PrimExpr) -> bool:
    """Whether two extents are sure to be equal."""
    if a is b or (isinstance(a, IntImm) and isinstance(b, IntImm)):
        return bool(a == b)
    return Facts().equal(a, b)


def broadcast_shape(*shapes: Shape) -> tuple[list[PrimExpr], bool]:
    """The shape of NumPy's broadcast, and whether it is known which operand gives each extent."""
    result: list[PrimExpr] = [ONE] * max(map(len, shapes))
    settled = True
    for shape in shapes:
        for axis, new in enumerate(shape, len(result) - len(shape)):
            old = result[axis]
            if is_constant(old, 1):
                result[axis] = new
            elif is_constant(new, 1) or equal(old, new):
                continue
            elif isinstance(old, IntImm) and isinstance(new, IntImm):
                raise BadValueError(
                    f"the shapes {' and '.join(map(shown, shapes))} do not broadcast: "
                    f"{old.value} and {new.value} differ, and neither is 1"
                )
            elif isinstance(new, IntImm):
                result[axis] = new
            elif not isinstance(old, IntImm):
                result[axis], settled = tir.Select(old == 1, *tir.op.promoted(new, old)), False
    return result, settled


def require_broadcast(shape: Shape, target: Shape) -> Checks:
    if len(shape) > len(target):
        raise BadValueError(f"the shape {shown(shape)} does not broadcast to {shown(target)}")
    message = "an extent of %d does not broadcast to %d"
    return [
        check
        for old, new in zip(reversed(shape), reversed(target), strict=False)
        if old is not new and not is_constant(old, 1)
        for check in require(tir.op.any(old == new, old == 1), message, old, new)
    ]


def broadcast_index(shape: Shape, target: Shape, index: Index) -> list[PrimExpr]:
    """Where a tensor of `shape` is read, for element `index` of its broadcast to `target`."""
    skipped = len(target) - len(shape)
    read = []
    for old, new, position in zip(shape, target[skipped:], index[skipped:], strict=True):
        if equal(old, new):
            read.append(position)
        elif is_constant(old, 1):
            read.append(tir.const(0, position.dtype))
        else:  # only at run time is it known whether this axis repeats
            read.append(tir.op.minimum(position, old - 1))
    return read
