"""How a window slides over an image, as convolutions and pools describe it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from treadle import tir
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.padding import padded
from treadle.frontend.building.values import Value, static
from treadle.te.topi.shapes import ZERO, Shape, shown
from treadle.tir import PrimExpr

Ints = Sequence[int] | None
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def per_axis(values: Ints, name: str, least: int, count: int) -> list[int]:
    """An attribute that has `count` values, none below `least`, which is also their default."""
    if values is not None and (len(values) != count or min(values, default=least) < least):
        raise BadValueError(f"`{name}` must be {count} integers of {least} or more, not {values}")
    return [least] * count if values is None else list(values)


def by_rank(operators: Sequence[Any], data: Value) -> Any:
    """Of Relax's operators for one, two and three spatial axes, that for this image."""
    if not 3 <= data.rank <= 5:
        raise UnsupportedError(f"an image has 1 to 3 spatial axes, unlike {shown(data.shape)}")
    return operators[data.rank - 3]


@dataclass(frozen=True)
class Window:
    """Each field has a value for each spatial axis."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    counts: Shape
    """How many places the window takes."""

    @classmethod
    def over(
        cls,
        b: Builder,
        data: Value,
        kernel_shape: Sequence[int],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: AutoPad = "NOTSET",
        ceil_mode: int = 0,
    ) -> Window:
        axes = len(data.shape[data.axis(2) :])
        sizes = per_axis(kernel_shape, "kernel_shape", 1, axes)
        steps, gaps = (
            per_axis(strides, "strides", 1, axes),
            per_axis(dilations, "dilations", 1, axes),
        )
        widths: list[PrimExpr] = [tir.index(n) for n in per_axis(pads, "pads", 0, 2 * axes)]
        if auto_pad != "NOTSET" and any(pads or ()):
            raise BadValueError("give either `pads` or `auto_pad`, not both")
        counts = []
        for axis, (extent, size, step) in enumerate(zip(data.shape[2:], sizes, steps, strict=True)):
            reach = (size - 1) * gaps[axis] + 1
            if auto_pad.startswith("SAME"):
                total = b.simplify(tir.op.maximum(reach - 1 - (extent - 1) % step, 0))
                halves = [b.simplify(total // 2), b.simplify(total - total // 2)]
                widths[axis::axes] = halves if auto_pad == "SAME_UPPER" else halves[::-1]
            room = extent + widths[axis] + widths[axes + axis] - reach
            if ceil_mode:  # but no window starts after the data's end
                room = tir.op.minimum(room + (step - 1), extent + widths[axis] - 1)
            b.require(room >= 0, f"a window of {reach} does not fit an extent of %d", extent)
            counts.append(b.simplify(room // step + 1))
        return cls(sizes, steps, gaps, widths[:axes], widths[axes:], counts)

    @property
    def is_fixed(self) -> bool:
        """Whether the padding is constant, as Relax's operators need it to be."""
        return static([*self.before, *self.after]) is not None

    def padded(self, b: Builder, data: Value, fill: float) -> tuple[Window, Value]:
        """The data with its padding, and the same window with none."""
        before, after = ([ZERO, ZERO, *side] for side in (self.before, self.after))
        none = [ZERO] * len(self.sizes)
        filled = padded(b, data, before, after, b.scalar(fill, data.dtype))
        return replace(self, before=none, after=none), filled

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of a Relax operator."""
        padding = static([*self.before, *self.after])
        return {"strides": self.strides, "padding": padding, "dilation": self.dilations}

    def source(self, place: Shape, taps: Shape, before: Shape) -> list[PrimExpr]:
        """Where an element of a window lies in the data. `before` is in the kernel's own sizes."""
        columns = zip(place, taps, self.strides, self.dilations, before, strict=True)
        return [at * step + tap * gap - front for at, tap, step, gap, front in columns]


def within(position: Shape, extents: Shape) -> PrimExpr:
    pairs = zip(position, extents, strict=True)
    return tir.op.all(*(test for at, extent in pairs for test in (at >= 0, at < extent)))


def flat_position(position: Shape, extents: Shape) -> PrimExpr:
    flat: PrimExpr = ZERO
    for at, extent in zip(position, extents, strict=True):
        flat = flat * extent + at
    return flat
