"""Operators that resample images."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from treadle import te, tir
from treadle.dtype import FLOAT32, FLOAT64
from treadle.errors import BadValueError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.integers import extents, integers
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.building.windows import by_rank
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.te.topi import image
from treadle.te.topi.shapes import Index, Shape, normalize_axes, size
from treadle.tir import IntImm, PrimExpr, math

_METHODS = {"nearest": "nearest_neighbor", "linear": "linear", "cubic": "cubic"}
_Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_SHORT_FRACTION = 256
"""An extent times a scale with at most this denominator is exact in float32."""


def _given(value: Value | None) -> Value | None:
    """Exporters write an empty tensor for an input that they omit."""
    return None if value is None or size(value.shape) == 0 else value


def _known_scales(b: Builder, scales: Value) -> list[float | None]:
    if scales.parts:
        return [scale for part in scales.parts for scale in _known_scales(b, part)]
    [count], array = fixed(scales.extents(1, "the scales"), "their number"), b.known(scales)
    return [None] * count if array is None else [float(scale) for scale in array]


def _scaled(b: Builder, old: Shape, scales: Value, known: Sequence[float | None]) -> Shape:
    """Each extent times its scale, in float32, rounded down."""
    if not all(scale is None or 0 < scale < np.inf for scale in known):
        raise BadValueError(f"the scales must be positive, not {known}")
    new: list[PrimExpr | None] = [None] * len(old)
    for axis, (extent, scale) in enumerate(zip(old, known, strict=True)):
        if scale is not None and isinstance(extent, IntImm):
            new[axis] = tir.index(int(np.float32(extent.value) * np.float32(scale)))
        elif scale is not None and (ratio := Fraction(scale)).denominator <= _SHORT_FRACTION:
            new[axis] = b.simplify(extent * ratio.numerator // ratio.denominator)
    if all(extent is not None for extent in new):
        return [extent for extent in new if extent is not None]

    def product(extent: PrimExpr, scale: PrimExpr) -> PrimExpr:
        is_valid = tir.op.all(scale > 0, math.isfinite(scale))
        return tir.Select(is_valid, extent.astype(FLOAT32) * scale, tir.const(-1, FLOAT32))

    computed = integers(b, b.map("scaled", product, Value.tracked(old), scales), "the sizes")
    for number in computed:
        b.require(number >= 0, "the scales must be positive")
    return [b.extent(n) if own is None else own for own, n in zip(new, computed, strict=True)]


def _keeping_aspect(b: Builder, old: Shape, wanted: Shape, policy: str) -> tuple[Shape, Value]:
    """The extents, and the one scale that all axes then have."""
    top, bottom = wanted[0], old[0]
    for new, extent in zip(wanted[1:], old[1:], strict=True):
        is_less = new * bottom < top * extent
        takes = is_less if policy == "not_larger" else tir.op.logical_not(is_less)
        top, bottom = (b.extent(b.choose(takes, *pair)) for pair in ((new, top), (extent, bottom)))
    bottom = tir.op.maximum(bottom, 1)
    shape = [b.extent((extent * top * 2 + bottom) // (bottom * 2)) for extent in old]
    terms = (b.cast(Value.tracked([term] * len(old)), FLOAT64) for term in (top, bottom))
    return shape, b.call(op.divide, *terms)


@converts("Resize", since=11)
def resize(
    b: Builder,
    data: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Value:
    named, scales, sizes = normalize_axes(axes, data.rank), _given(scales), _given(sizes)
    if not (target := scales or sizes) or (scales and sizes):
        raise BadValueError("give either `scales` or `sizes`")
    b.conform(target, [tir.index(len(named))])
    old = [data.shape[axis] for axis in named]
    known: Sequence[float | None] = [None] * len(named)
    if scales:
        new = _scaled(b, old, scales, known := _known_scales(b, scales))
    elif keep_aspect_ratio_policy == "stretch":
        new = extents(b, target, "the sizes")
    else:
        new, scales = _keeping_aspect(b, old, extents(b, target), keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    region = _given(roi) if crops else None
    is_exact = [
        not scales or (scale is not None and b.facts.equal(was * top, now * bottom))
        for scale, was, now in zip(known, old, new, strict=True)
        for top, bottom in [(scale or 1).as_integer_ratio()]
    ]
    moved = [n for n in range(len(old)) if not (is_exact[n] and b.facts.equal(old[n], new[n]))]
    moved = list(range(len(old))) if crops else moved
    modes = _METHODS[mode], coordinate_transformation_mode, nearest_mode
    options = *modes, cubic_coeff_a, bool(exclude_outside), extrapolation_value
    shape = [dict(zip(named, new, strict=True)).get(n, own) for n, own in enumerate(data.shape)]
    is_planar = data.rank == 4 and all(named[n] >= 2 for n in moved)
    if is_planar and all(is_exact) and not (crops or antialias):
        return b.call(op.image.resize2d, data, shape[2:], None, "NCHW", *options)

    def resize(
        x: te.Tensor, new: Shape, factors: te.Tensor | None, roi: te.Tensor | None
    ) -> te.Tensor:
        picked = None if factors is None else [factors(n) for n in moved]
        resampling = image.Resampling(*options, bool(antialias))
        return image.resize(x, new, [named[n] for n in moved], resampling, picked, roi)

    return b.kernel(resize, data, [new[n] for n in moved], scales, region)


@converts("Upsample", since=7)
@converts("Resize", since=10)
def upsample(
    b: Builder,
    data: Value,
    scales: Value | Sequence[float],
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
) -> Value:
    given = scales if isinstance(scales, Value) else Value.constant(np.array(scales, np.float32))
    return resize(
        b,
        data,
        scales=given,
        mode="nearest" if mode == "nearest" else "linear",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@converts("GridSample")
def grid_sample(
    b: Builder,
    data: Value,
    grid: Value,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    layout = by_rank(["NCW", "NCHW", "NCDHW"], data)
    method = f"bi{mode}" if mode in ("linear", "cubic") else mode
    return b.call(
        op.image.grid_sample, data, grid, method, layout, padding_mode, bool(align_corners)
    )


@converts("AffineGrid")
def affine_grid(b: Builder, theta: Value, size: Value, align_corners: int = 0) -> Value:
    shape = extents(b, size, "`size`")
    if len(shape) not in (4, 5):
        raise BadValueError(f"`size` must have 4 or 5 extents, not {len(shape)}")
    count = len(shape) - 2

    def affine_grid(matrices: te.Tensor, space: Shape) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            total = matrices(i[0], i[-1], count).astype(FLOAT64)
            for column, (at, extent) in enumerate(zip(i[-2:0:-1], space[::-1], strict=True)):
                if align_corners:
                    unit = (at * 2).astype(FLOAT64) / tir.op.maximum(extent - 1, 1)
                else:
                    unit = (at * 2 + 1).astype(FLOAT64) / extent
                total = total + matrices(i[0], i[-1], column) * (unit - 1)
            return total.astype(matrices.dtype)

        return te.tabulate([matrices.shape[0], *space, tir.index(count)], element, "grid")

    b.require_equal(shape[0], theta.extents(3, "`theta`")[0], "the batch in `size`")
    matrices = b.conform(theta, [theta.shape[0], tir.index(count), tir.index(count + 1)])
    return b.kernel(affine_grid, matrices, shape[2:])
