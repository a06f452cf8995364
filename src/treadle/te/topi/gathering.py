"""Reads and writes at positions that come from data.

A negative position counts from the end, and one outside its axis is an error at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.dtype import INT64
from treadle.errors import BadTypeError, BadValueError
from treadle.te.operation import tabulate
from treadle.te.procedure import Procedure
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, running
from treadle.te.topi.options import require_option
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import ExprLike, PrimExpr, op
from treadle.tir.builtin import checked_index
from treadle.tir.ir_builder import BufferVar

_COMBINATIONS: dict[str, Callable[[PrimExpr, PrimExpr], PrimExpr]] = {
    "update": lambda old, new: new,
    "updates": lambda old, new: new,
    "add": op.add,
    "mul": op.multiply,
    "min": op.minimum,
    "max": op.maximum,
    "mean": op.add,
}


def require_reduction(reduction: str) -> None:
    require_option("reduction", reduction, _COMBINATIONS)


@dataclass(frozen=True)
class Selection:
    """Some elements of a tensor, arranged in a shape. A gather reads them, a scatter writes."""

    data: Tensor
    shape: Shape
    checks: Checks
    source: Callable[[Index], Index]

    def gathered(self, name: str) -> Tensor:
        return tabulate(self.shape, lambda i: self.data(*self.source(i)), name, self.checks)

    def scattered(
        self, update: Callable[[Index], PrimExpr], reduction: str, name: str, checks: Checks
    ) -> Tensor:
        """A copy of the tensor, with the updates applied in row-major order."""
        require_reduction(reduction)
        data, rounds = self.data, reduction in ("add", "mul", "mean")
        working = running(data.dtype) if rounds else data.dtype
        if rounds and (data.dtype.is_bool or (data.dtype.is_int and reduction == "mean")):
            working = INT64
        code = Procedure(name, self.checks + checks)
        result = code.output(data.shape, working)
        terms = code.output(data.shape, INT64) if reduction == "mean" else None
        outer, inner = data.shape[:-1], data.shape[-1:]
        with code.grid(outer, shapes.size(inner)) as row, code.grid(inner) as column:
            i = row + column
            result[i] = data(*i).astype(working)
            if terms is not None:
                terms[i] = shapes.ONE
        with code.grid(self.shape) as i:
            target = [code.let("target", position) for position in self.source(i)]
            result[target] = _COMBINATIONS[reduction](result[target], update(i).astype(working))
            if terms is not None:
                terms[target] = terms[target] + 1
        if terms is None:
            return converted(code.tensors()[0], data.dtype)
        total, count = code.tensors()
        return tabulate(
            data.shape, lambda i: op.div(total(*i), count(*i)).astype(data.dtype), "T_mean"
        )

    def store(
        self,
        code: Procedure,
        whole: BufferVar,
        place: Callable[[Index], Index],
        updates: Tensor,
        reduction: str,
    ) -> None:
        """Scatter with no copy, into a tensor whose elements have a `place` in `whole`.

        A first pass checks every index, so a bad one leaves `whole` as it was. It also widens the
        elements that are to be summed, in a buffer whose other elements are never touched.
        """
        code.require(self.checks + shapes.require_broadcast(updates.shape, self.shape))
        dtype = self.data.dtype
        is_widened = reduction in ("add", "mul") and dtype.is_float
        totals = code.allocate(running(dtype), self.data.shape or [1]) if is_widened else None
        last = code.cell("last", 0)

        def targets() -> Iterator[tuple[Index, Index]]:
            with code.grid(self.shape) as i:
                yield i, [code.let("target", position) for position in self.source(i)]

        for _, at in targets():
            if totals is None:
                last[0] = sum(at, shapes.ZERO)
            else:
                totals[at] = whole[place(at)].astype(running(dtype))
        for i, at in targets():
            new = updates(*shapes.broadcast_index(updates.shape, self.shape, i))
            into, at = (whole, place(at)) if totals is None else (totals, at)
            into[at] = _COMBINATIONS[reduction](into[at], new.astype(into[at].dtype))
        if totals is not None:
            for _, at in targets():
                whole[place(at)] = totals[at].astype(dtype)


def _position(given: PrimExpr, extent: PrimExpr) -> PrimExpr:
    if not given.dtype.is_int:
        raise BadTypeError(f"`indices` must hold integers, not {given.dtype}")
    return checked_index(given, extent, given.dtype.is_signed)


# One index for each element


def require_elements_within(data: Shape, indices: Shape, axis: int) -> Checks:
    if len(indices) != len(data):
        raise BadValueError(f"`indices` must have {len(data)} axes, not {len(indices)}")
    message = "off the axis, `indices` has an extent of %d, but `data` only of %d"
    pairs = shapes.without(list(zip(indices, data, strict=True)), [axis])
    return [check for a, b in pairs for check in shapes.require(a <= b, message, a, b)]


def elements(data: Tensor, indices: Tensor, axis: int) -> Selection:
    at = shapes.normalize_axis(axis, data.ndim)

    def source(i: Index) -> Index:
        return shapes.replaced(i, at, _position(indices(*i), data.shape[at]))

    checks = require_elements_within(data.shape, indices.shape, at)
    return Selection(data, indices.shape, checks, source)


def gather(data: Tensor, axis: int, indices: Tensor) -> Tensor:
    """NumPy's `take_along_axis`, with no broadcasting."""
    return elements(data, indices, axis).gathered("T_gather")


def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "update"
) -> Tensor:
    checks = shapes.require_shape(updates.shape, indices.shape, "updates")
    selection = elements(data, indices, axis)
    return selection.scattered(lambda i: updates(*i), reduction, "T_scatter_elements", checks)


# Tuples of coordinates, along one axis of a tensor


def tuple_length(indices: Shape, axis: int, rank: int, batch_dims: int) -> int:
    """How many coordinates each tuple has."""
    length = indices[shapes.normalize_axis(axis, len(indices))]
    if not 0 <= batch_dims < len(indices):
        raise BadValueError(f"`batch_dims` must lie in [0, {len(indices)}), but is {batch_dims}")
    if not isinstance(length, tir.IntImm) or length.value > rank - batch_dims:
        raise BadValueError(
            f"`indices` must hold a constant number of coordinates, at most {rank - batch_dims}, "
            f"not {shapes.shown(length)}"
        )
    return length.value


def selected_shape(
    data: Shape, indices: Shape, axis: int, batch_dims: int = 0
) -> tuple[list[PrimExpr], Checks]:
    length = tuple_length(indices, axis, len(data), batch_dims)
    outer = shapes.without(indices, [axis % len(indices)])
    checks = shapes.require_shape(outer[:batch_dims], data[:batch_dims], "indices")
    return [*outer, *data[batch_dims + length :]], checks


def slices(data: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Selection:
    length = tuple_length(indices.shape, axis, data.ndim, batch_dims)
    at, outer = axis % indices.ndim, indices.ndim - 1

    def source(i: Index) -> Index:
        given = (indices(*shapes.inserted(i[:outer], [at], [tir.index(n)])) for n in range(length))
        return [*i[:batch_dims], *map(_position, given, data.shape[batch_dims:]), *i[outer:]]

    return Selection(data, *selected_shape(data.shape, indices.shape, axis, batch_dims), source)


def gather_nd(
    a: Tensor, indices: Tensor, batch_dims: int = 0, *, coordinate_axis: int = 0
) -> Tensor:
    """The slices at tuples of coordinates. Relax's operator has those along the last axis."""
    return slices(a, indices, coordinate_axis, batch_dims).gathered("T_gather_nd")


def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, mode: str, *, coordinate_axis: int = 0
) -> Tensor:
    selection = slices(data, indices, coordinate_axis, 0)
    checks = shapes.require_shape(updates.shape, selection.shape, "updates")
    return selection.scattered(lambda i: updates(*i), mode, "T_scatter_nd", checks)


# One tensor of indices for each of the first axes, as in NumPy's `data[a, b]`


def require_index_count(count: int, rank: int) -> None:
    if not 0 < count <= rank:
        raise BadValueError(f"`indices` must hold from 1 to {rank} tensors, not {count}")


def indexed(data: Tensor, indices: Sequence[Tensor]) -> Selection:
    require_index_count(len(indices), data.ndim)
    outer, _ = shapes.broadcast_shape(*(x.shape for x in indices))
    checks = [check for x in indices for check in shapes.require_broadcast(x.shape, outer)]

    def source(i: Index) -> Index:
        given = (x(*shapes.broadcast_index(x.shape, outer, i[: len(outer)])) for x in indices)
        return [*map(_position, given, data.shape), *i[len(outer) :]]

    return Selection(data, [*outer, *data.shape[len(indices) :]], checks, source)


def index_tensor(data: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return indexed(data, indices).gathered("T_index_tensor")


adv_index = index_tensor


def index_put(
    data: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    selection = indexed(data, indices)

    def update(i: Index) -> PrimExpr:
        return values(*shapes.broadcast_index(values.shape, selection.shape, i))

    checks = shapes.require_broadcast(values.shape, selection.shape)
    return selection.scattered(update, "add" if accumulate else "update", "T_index_put", checks)


def reverse_sequence(
    a: Tensor, seq_lengths: Tensor, seq_axis: int = 1, batch_axis: int = 0
) -> Tensor:
    """Reverse so many leading elements of each sequence in a batch."""
    along, batch = shapes.normalize_axes([seq_axis, batch_axis], a.ndim)

    def element(i: Index) -> PrimExpr:
        length = checked_index(seq_lengths(i[batch]), a.shape[along] + 1, wrap=False)
        position = tir.Select(i[along] < length, length - 1 - i[along], i[along].astype(INT64))
        return a(*shapes.replaced(i, along, position))

    checks = shapes.require_shape(seq_lengths.shape, [a.shape[batch]], "seq_lengths")
    return tabulate(a.shape, element, "T_reverse_sequence", checks)


def one_hot(
    indices: Tensor, on_value: ExprLike, off_value: ExprLike, depth: int, axis: int, dtype: str
) -> Tensor:
    """An index outside `[0, depth)` gives a row of `off_value`."""
    at = shapes.normalize_axis(axis, indices.ndim + 1)
    on, off = (tir.convert(value).astype(dtype) for value in (on_value, off_value))

    def element(i: Index) -> PrimExpr:
        return tir.Select(indices(*shapes.without(i, [at])).astype(INT64) == i[at], on, off)

    return tabulate(
        shapes.inserted(indices.shape, [at], shapes.wide([depth])), element, "T_one_hot"
    )
