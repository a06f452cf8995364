"""Tensors made of copies of others, and the sum that undoes a broadcast."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.options import require_option
from treadle.te.topi.shapes import ONE, ZERO, Checks, Index, Shape
from treadle.te.topi.transform import along, choose
from treadle.tir import ExprLike, PrimExpr


def require_counts(counts: Sequence[int]) -> None:
    if any(not 0 <= count < 2**31 for count in counts):
        raise BadValueError(f"`repeats` must lie in [0, 2**31), but is {list(counts)}")


def repeat(a: Tensor, repeats: int, axis: int | None) -> Tensor:
    """Each element so many times over. Without an axis, the tensor is flattened."""
    require_counts([repeats])
    x, at = along(a, axis)
    shape = shapes.replaced(x.shape, at, shapes.simplified(x.shape[at] * repeats))
    return tabulate(
        shape, lambda i: x(*shapes.replaced(i, at, i[at] // max(repeats, 1))), "T_repeat"
    )


def tiled_shape(shape: Shape, reps: Sequence[int]) -> list[PrimExpr]:
    require_counts(reps)
    extents = [ONE] * (len(reps) - len(shape)) + list(shape)
    counts = [1] * (len(shape) - len(reps)) + list(reps)
    return [shapes.simplified(n * count) for n, count in zip(extents, counts, strict=True)]


def tile(a: Tensor, reps: Sequence[int]) -> Tensor:
    """The whole tensor so many times along each of the last axes."""
    shape = tiled_shape(a.shape, reps)
    added = len(shape) - a.ndim

    def within(position: PrimExpr, old: PrimExpr, new: PrimExpr) -> PrimExpr:
        return position if shapes.equal(old, new) else position % old

    return tabulate(shape, lambda i: a(*map(within, i[added:], a.shape, shape[added:])), "T_tile")


def stacked_shape(parts: Sequence[Shape], axis: int) -> tuple[list[PrimExpr], Checks]:
    if not parts:
        raise BadValueError("there must be at least one tensor to stack")
    checks = [
        check
        for position, part in enumerate(parts)
        for check in shapes.require_shape(part, parts[0], f"tensors[{position}]")
    ]
    at = shapes.normalize_axis(axis, len(parts[0]) + 1)
    return shapes.inserted(parts[0], [at], shapes.wide([len(parts)])), checks


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape, checks = stacked_shape([x.shape for x in tensors], axis)
    at = axis % len(shape)

    def element(i: Index) -> PrimExpr:
        return choose(i[at], [(n, x(*shapes.without(i, [at]))) for n, x in enumerate(tensors)])

    return tabulate(shape, element, "T_stack", checks)


def grid_axes(count: int, indexing: str) -> list[int]:
    """Which axis of a grid each vector runs along; equally, which vector gives each axis."""
    require_option("indexing", indexing, ["ij", "xy"])
    return [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else list(range(count))


def meshgrid(a_tuple: Sequence[Tensor], indexing: str) -> list[Tensor]:
    """Each vector, repeated along the axes of the others. A scalar is a vector of one."""
    axes = grid_axes(len(a_tuple), indexing)
    shape = [shapes.size(a_tuple[axis].shape) for axis in axes]

    def spread(x: Tensor, axis: int) -> Tensor:
        return tabulate(shape, lambda i: x(i[axis]) if x.ndim else x(), "T_meshgrid")

    return list(map(spread, a_tuple, axes))


def collapse_sum(data: Tensor, target_shape: Sequence[ExprLike]) -> Tensor:
    """Sum over the axes along which a tensor of that shape would be broadcast to `data`."""
    target = shapes.wide(target_shape)
    checks = shapes.require_broadcast(target, data.shape)
    added = data.ndim - len(target)
    over = {
        axis: reduction.reduce_axis((0, shapes.simplified(tir.Select(new == 1, old, ONE))), "k")
        for axis, (old, new) in enumerate(
            zip(shapes.wide(data.shape), [ONE] * added + target, strict=True)
        )
        if not shapes.equal(old, new)
    }

    def element(i: Index) -> PrimExpr:
        source = [ZERO] * added + [
            ZERO if shapes.is_constant(extent, 1) else position
            for position, extent in zip(i, target, strict=True)
        ]
        term = data(*(at + over[n].var if n in over else at for n, at in enumerate(source)))
        return reduction.sum(precise(term), list(over.values())) if over else term

    return converted(tabulate(target, element, "T_collapse_sum", checks), data.dtype)
