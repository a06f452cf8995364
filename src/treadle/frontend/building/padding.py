"""Padding and cropping, by widths that may be symbolic."""

from __future__ import annotations

from treadle import te, tir
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value, static
from treadle.relax import op
from treadle.te.topi.shapes import Index, Shape, equal, is_constant
from treadle.tir import PrimExpr, Select
from treadle.tir.op import maximum, minimum


def padded(
    b: Builder, data: Value, before: Shape, after: Shape, fill: Value, mode: str = "constant"
) -> Value:
    widths = static([width for pair in zip(before, after, strict=True) for width in pair])
    if widths is not None and not any(widths):
        return data
    if mode == "constant" and widths and min(widths) >= 0 and fill.array is not None:
        return b.call(op.nn.pad, data, widths, pad_value=fill.array.item())
    shape, shifts, lows, highs = [], [], [], []
    for extent, front, back in zip(data.shape, map(b.signed, before), after, strict=True):
        shape.append(b.extent(extent + front + back, "the padded extent"))
        shifts.append(front)
        lows.append(b.extent(maximum(-front, 0)))
        highs.append(b.signed(extent + minimum(back, 0)))
        if mode != "constant":
            is_fed = tir.op.any(lows[-1] < highs[-1], shape[-1] == 0)
            b.require(is_fed, f"the mode {mode!r} cannot pad an axis that has no elements")
    return b.kernel(_padding, data, fill, shape, shifts, lows, highs, mode)


def _padding(
    data: te.Tensor,
    fill: te.Tensor,
    shape: Shape,
    shifts: Shape,
    lows: Shape,
    highs: Shape,
    mode: str,
) -> te.Tensor:
    """`lows` and `highs` bound what is kept of each axis."""
    moved = [
        axis
        for axis, (old, new) in enumerate(zip(data.shape, shape, strict=True))
        if not (is_constant(shifts[axis], 0) and equal(old, new))
    ]

    def element(i: Index) -> PrimExpr:
        at, inside = list(i), []
        for axis in moved:
            at[axis] = i[axis] - shifts[axis]
            inside += [at[axis] >= 0, at[axis] < data.shape[axis]]
            if mode != "constant":
                kept = highs[axis] - lows[axis]
                at[axis] = lows[axis] + _folded(at[axis] - lows[axis], kept, mode)
        if mode == "constant" and inside:
            return tir.op.if_then_else(tir.op.all(*inside), data(*at), fill())
        return data(*at)

    return te.tabulate(shape, element, "padded")


def _folded(position: PrimExpr, extent: PrimExpr, mode: str) -> PrimExpr:
    """The element of an axis that stands at a position outside it."""
    if mode == "edge":
        return minimum(maximum(position, 0), extent - 1)
    if mode == "wrap":
        return position % maximum(extent, 1)
    phase = position % maximum(2 * extent - 2, 1)
    return Select(phase < extent, phase, 2 * extent - 2 - phase)
