"""The geometry of a window that slides over the spatial dimensions of a tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from treadle import tir
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.traversal import find
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.layout import Layout
from treadle.te.topi.nn.padding import pad
from treadle.tir import ExprLike, IntImm, PrimExpr, op

Sizes: TypeAlias = int | Sequence[int]
SPATIAL = {1: "W", 2: "HW", 3: "DHW"}
"""The names of the spatial dimensions, by their number."""


def per_axis(sizes: Sizes, count: int, name: str, least: int = 1) -> list[int]:
    """A size for each of `count` axes, from one for all or one for each."""
    given = list(map(int, sizes if isinstance(sizes, Sequence) else [sizes]))
    if len(given) not in (1, count) or min(given) < least:
        raise BadValueError(f"`{name}` takes one size or {count}, none below {least}, not {sizes}")
    return given * (count // len(given))


def per_side(padding: Sizes, count: int) -> list[int]:
    """The padding before each of `count` axes, then after each."""
    given = list(map(int, padding if isinstance(padding, Sequence) else [padding]))
    if len(given) not in (1, count, 2 * count) or min(given) < 0:
        raise BadValueError(
            f"`padding` takes 1, {count} or {2 * count} widths, none negative, not {padding}"
        )
    return given * (2 * count // len(given))


@dataclass(frozen=True)
class Window:
    """Along one dimension. In ceil mode, the last window may hang over the padding's end."""

    size: PrimExpr
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool

    @property
    def span(self) -> PrimExpr:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: PrimExpr) -> PrimExpr:
        """How many windows there are."""
        room = extent + (self.before + self.after) - self.span
        if isinstance(room, IntImm) and room.value < 0 and not self.ceil_mode:
            raise BadValueError(
                f"a window of {shapes.shown(self.span)} does not fit an axis of "
                f"{shapes.shown(extent)} with padding {self.before} and {self.after}"
            )
        if self.ceil_mode:  # but no window starts after the data's end
            room = op.minimum(room + (self.stride - 1), extent + (self.before - 1))
        elif not isinstance(self.size, IntImm) and self.dilation % self.stride == 0:
            reach = extent + (self.before + self.after + self.dilation - 1)
            return self._starts(reach, extent) - self.size * (self.dilation // self.stride)
        count = self._starts(room, extent)
        return extent if shapes.equal(count, extent) else count

    def _starts(self, room: PrimExpr, extent: PrimExpr) -> PrimExpr:
        """`room // stride + 1`. It keeps that familiar form unless it has a plainly simpler one."""
        count = shapes.simplified(room // self.stride + 1, [extent])
        if any(isinstance(part.a, tir.Add | tir.Sub) for part in find(tir.FloorDiv, count)):
            return shapes.simplified(room, [extent]) // self.stride + 1
        return count

    def overhang(self, extent: PrimExpr) -> ExprLike:
        """How far windows reach beyond the data's end."""
        if not self.ceil_mode:
            return self.after
        needed = (self.count(extent) - 1) * self.stride + self.span - self.before - extent
        return op.maximum(needed, 0) if isinstance(needed, IntImm) else self.after + self.stride - 1

    def source(self, position: PrimExpr, tap: PrimExpr) -> PrimExpr:
        """Where an element of a window lies in the padded data."""
        return position * self.stride + tap * self.dilation


def windows(
    sizes: Sequence[ExprLike], strides: Sizes, dilation: Sizes, padding: Sizes, ceil_mode: bool
) -> dict[str, Window]:
    count = len(sizes)
    steps, gaps = per_axis(strides, count, "strides"), per_axis(dilation, count, "dilation")
    widths = per_side(padding, count)
    return {
        name: Window(
            tir.index(sizes[n]), steps[n], gaps[n], widths[n], widths[count + n], ceil_mode
        )
        for n, name in enumerate(SPATIAL[count])
    }


def padded(data: Tensor, layout: Layout, along: Mapping[str, Window], value: ExprLike) -> Tensor:
    """The data with the padding that the windows read; itself, if they read none."""
    before: list[ExprLike] = [0] * data.ndim
    after = list(before)
    for name, window in along.items():
        if name in layout.blocks:
            raise UnsupportedError(
                f"a window cannot slide along {name} in the layout {layout.text}"
            )
        axis = layout.axes.index(name)
        before[axis], after[axis] = window.before, window.overhang(data.shape[axis])
    if all(width == 0 for width in before + after):
        return data
    return pad(data, before, after, value, "pad_temp")
