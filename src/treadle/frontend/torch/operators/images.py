"""Operators that resample images."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from treadle import te, tir
from treadle.dtype import FLOAT32, INT64
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import gather
from treadle.frontend.building.values import Value
from treadle.frontend.building.windows import by_rank
from treadle.frontend.torch.numbers import computed, plain
from treadle.frontend.torch.operators.shapes import extents
from treadle.frontend.torch.registry import Floats, Size, converts
from treadle.relax import op
from treadle.te.topi import image
from treadle.te.topi.shapes import Index, Shape
from treadle.tir import PrimExpr

_Scales = Sequence[float | None]
_SHORT_FRACTION = 2**16
"""An extent times a scale with at most this denominator is exact in float64."""


def _scaled(b: Builder, extent: PrimExpr, scale: float) -> PrimExpr:
    if (ratio := Fraction(scale)).denominator <= _SHORT_FRACTION:
        return b.simplify(extent * ratio.numerator // ratio.denominator)
    return b.extent(tir.index(computed(b, "int", [computed(b, "mul", [plain(extent), scale])])))


def _is_exact(b: Builder, old: PrimExpr, new: PrimExpr, scale: float | None) -> bool:
    """Whether a scale is just the ratio of the extents."""
    top, bottom = (scale or 1).as_integer_ratio()
    return scale is None or (bottom <= _SHORT_FRACTION and b.facts.equal(old * top, new * bottom))


def _nearest(b: Builder, x: Value, new: Shape, scales: _Scales, offset: float) -> Value:
    """`offset` is where in a new pixel the old one is looked up."""
    axes = list(zip(range(2, x.rank), x.shape[2:], new, scales, strict=True))
    if x.rank == 4 and all(
        _is_exact(b, old, n, scale) and any(b.facts.equal(old * k, n) for k in (1, 2, 4, 8))
        for _, old, n, scale in axes
    ):
        modes = "nearest_neighbor", "asymmetric", "floor"
        return b.call(op.image.resize2d, x, new, None, "NCHW", *modes)
    for axis, old, n, scale in axes:
        x = gather(b, x, b.kernel(_nearest_pixels, old, n, scale, offset), axis)
    return x


def _nearest_pixels(old: PrimExpr, new: PrimExpr, scale: float | None, offset: float) -> te.Tensor:
    """In float32, as in PyTorch, since the rounding decides between two pixels."""

    def element(i: Index) -> PrimExpr:
        step = tir.const(1 / scale, FLOAT32) if scale else old.astype(FLOAT32) / new.astype(FLOAT32)
        return tir.op.minimum(((i[0].astype(FLOAT32) + offset) * step).astype(INT64), old - 1)

    return te.tabulate([new], element, "nearest")


def _interpolated(
    b: Builder, x: Value, new: Shape, scales: _Scales, method: str, aligns: bool, smooths: bool
) -> Value:
    mode = "align_corners" if aligns else "half_pixel"
    is_exact = aligns or all(map(_is_exact, [b] * len(new), x.shape[2:], new, scales))
    if x.rank == 4 and is_exact and not smooths:
        return b.call(op.image.resize2d, x, new, None, "NCHW", method, mode)
    alpha = -0.5 if smooths else -0.75
    resampling = image.Resampling(method, mode, "", alpha, smooths, 0.0, smooths)

    def resize(data: te.Tensor, new: Shape) -> te.Tensor:
        pairs = zip(scales, data.shape[2:], new, strict=True)
        factors = None if is_exact else [s or n.astype("float64") / old for s, old, n in pairs]
        return image.resize(data, new, range(2, data.ndim), resampling, factors)

    return b.kernel(resize, x, new)


def _target(
    b: Builder, x: Value, sizes: Sequence[Size] | None, factors: Sequence[float] | None
) -> tuple[Shape, _Scales]:
    if sizes is not None:
        return extents(b, sizes), [None] * len(sizes)
    assert factors is not None
    return [_scaled(b, *pair) for pair in zip(x.shape[2:], factors, strict=True)], factors


def _nearest_family(name: str, offset: float) -> None:
    converts(name)(lambda b, x, sizes, *scales: _nearest(b, x, extents(b, sizes), scales, offset))

    @converts(f"{name}.vec")
    def convert(b: Builder, x: Value, sizes: Sequence[Size] | None, scales: Floats) -> Value:
        return _nearest(b, x, *_target(b, x, sizes, scales), offset)


def _interpolating_family(name: str, method: str, smooths: bool = False) -> None:
    @converts(name)
    def by_size(b: Builder, x: Value, sizes: Sequence[Size], aligns: bool, *scales: float) -> Value:
        return _interpolated(b, x, extents(b, sizes), scales, method, aligns, smooths)

    @converts(f"{name}.vec")
    def convert(
        b: Builder, x: Value, sizes: Sequence[Size] | None, aligns: bool, scales: Floats
    ) -> Value:
        return _interpolated(b, x, *_target(b, x, sizes, scales), method, aligns, smooths)


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _nearest_family(f"upsample_nearest{_rank}d", 0.0)
    _nearest_family(f"_upsample_nearest_exact{_rank}d", 0.5)
    _interpolating_family(f"upsample_{_name}{_rank}d", "linear")
_interpolating_family("upsample_bicubic2d", "cubic")
_interpolating_family("_upsample_bilinear2d_aa", "linear", smooths=True)
_interpolating_family("_upsample_bicubic2d_aa", "cubic", smooths=True)


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(b: Builder, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    method, layout = ["bilinear", "nearest", "bicubic"][mode], by_rank(["NCW", "NCHW", "NCDHW"], x)
    outside = ["zeros", "border", "reflection"][padding]
    return b.call(op.image.grid_sample, x, grid, method, layout, outside, aligns)
