"""Results whose length depends on the data. One function counts, and another then fills them."""

from __future__ import annotations

from treadle import te, tir
from treadle.dtype import INT64
from treadle.te.operation import tabulate
from treadle.te.procedure import Procedure
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import truth
from treadle.te.topi.shapes import ONE, ZERO, Index
from treadle.te.topi.sorting import emit_sort, sort_key
from treadle.te.topi.transform import along
from treadle.tir import PrimExpr, op
from treadle.tir.builtin import checked_index


def count_nonzero(data: Tensor) -> Tensor:
    """The number of elements that are not zero, as a vector of one."""
    x = data if data.ndim else along(data, None)[0]
    over = [te.reduce_axis((0, extent), "k") for extent in x.shape]
    total = te.sum(truth(x(*over)).astype(INT64), over)
    return tabulate([ONE], lambda _: total, "T_count_nonzero")


def nonzero(data: Tensor, count: PrimExpr) -> Tensor:
    """The coordinates of the elements that `count_nonzero` counted, with a row for each axis."""
    x = data if data.ndim else along(data, None)[0]
    code = Procedure("T_nonzero")
    coordinates = code.output(shapes.wide([x.ndim, count]), INT64)
    found = code.cell("found", 0)
    with code.grid(x.shape) as i, code.if_scope(truth(x(*i))):
        column = code.let("column", checked_index(found[0], count))
        for axis, position in enumerate(i):
            coordinates[axis, column] = position
        found[0] = column + 1
    return code.tensors()[0]


def groups(data: Tensor, axis: int | None = None, is_sorted: bool = True) -> list[Tensor]:
    """How many distinct slices an axis has, as a vector of one, and the group of each slice.

    Groups are numbered in lexicographic order, or else in order of first appearance.
    """
    x, at = along(data, axis)
    [length], across = shapes.wide([x.shape[at]]), shapes.without(x.shape, [at])
    code = Procedure("T_groups")
    count, group = code.output([ONE], INT64), code.output([length], INT64)
    order, moved = (code.allocate(INT64, [length], name) for name in ("order", "moved"))

    def key(position: PrimExpr, column: Index) -> PrimExpr:
        return sort_key(x(*shapes.inserted(column, [at], [position])))

    # Stable sorts by each column, from the last, leave the slices in lexicographic order.
    with code.grid([length]) as [rank]:
        order[rank] = rank
    with code.grid(across) as steps, code.new_scope():
        column = [extent - 1 - step for extent, step in zip(across, steps, strict=True)]
        place = emit_sort(code, length, lambda rank: key(order[rank], column), length)
        with code.grid([length]) as [rank]:
            moved[rank] = order[place(rank)]
        with code.grid([length]) as [rank]:
            order[rank] = moved[rank]

    count[0] = ZERO
    with code.grid([length]) as [rank]:
        is_new = code.cell("is_new", op.equal(rank, 0))
        with code.if_scope(rank > 0), code.grid(across) as column:
            differs = key(order[rank], column) != key(order[rank - 1], column)
            is_new[0] = is_new[0] | differs.astype(INT64)
        count[0] = count[0] + is_new[0]
        group[order[rank]] = count[0] - 1

    if not is_sorted:
        number, seen = moved, code.cell("seen", 0)
        with code.grid([length]) as [rank]:
            number[rank] = tir.index(-1)
        with code.grid([length]) as [position]:
            with code.if_scope(number[group[position]] < 0):
                number[group[position]] = seen[0]
                seen[0] = seen[0] + 1
            group[position] = number[group[position]]
    return code.tensors()


def unique(data: Tensor, group: Tensor, count: PrimExpr, axis: int | None = None) -> list[Tensor]:
    """For what `groups` found: a slice from each, where that first occurs, and how often."""
    x, at = along(data, axis)
    [length] = shapes.wide(group.shape)
    code = Procedure("T_tally")
    first, tally = code.output([count], INT64), code.output([count], INT64)
    with code.grid([count]) as [number]:
        first[number] = tally[number] = ZERO
    with code.grid([length]) as [step]:
        member = code.let("member", checked_index(group(length - 1 - step), count))
        first[member], tally[member] = length - 1 - step, tally[member] + 1
    index, counts = code.tensors()

    def element(i: Index) -> PrimExpr:
        return x(*shapes.replaced(i, at, checked_index(index(i[at]), x.shape[at])))

    return [tabulate(shapes.replaced(x.shape, at, count), element, "T_unique"), index, counts]
