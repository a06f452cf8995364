"""Enlarging an image, and trading its channels for pixels."""

from __future__ import annotations

from treadle import tir
from treadle.errors import BadValueError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.image.interpolation import real
from treadle.te.topi.image.resizing import resize2d, spatial_axes
from treadle.te.topi.layout import Layout
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr


def scaled(extent: PrimExpr, scale: float) -> PrimExpr:
    """An extent times a scale, rounded down."""
    if scale % 1 == 0:
        return extent * int(scale)
    return (real(extent) * real(scale)).astype(extent.dtype)


def upsampling(
    data: Tensor,
    scale_h: float,
    scale_w: float,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Tensor:
    """`method` is "nearest_neighbor", "bilinear" or "bicubic"."""
    Layout(layout, "NCHW").require_rank(data.ndim, "data")
    height, width = (data.shape[axis] for axis in spatial_axes(layout, 2))
    size = scaled(height, scale_h), scaled(width, scale_w)
    mode = "align_corners" if align_corners else "asymmetric"
    return resize2d(data, None, size, layout, method.removeprefix("bi"), mode)


def shuffled_shape(shape: Shape, factor: int) -> tuple[list[PrimExpr], Checks]:
    if len(shape) < 3:
        raise BadValueError(f"`data` must have at least 3 axes, not {len(shape)}")
    if factor < 1:
        raise BadValueError(f"`upscale_factor` must be positive, not {factor}")
    *batch, channels, height, width = shape
    message = f"%d channels do not divide into squares of {factor} by {factor}"
    checks = shapes.require(channels % factor**2 == 0, message, channels)
    image = channels // factor**2, height * factor, width * factor
    return [*batch, *map(shapes.simplified, image)], checks


def pixel_shuffle(data: Tensor, upscale_factor: int, name: str = "PixelShuffle") -> Tensor:
    """Spread each run of `upscale_factor` squared channels over a square of pixels."""
    shape, checks = shuffled_shape(data.shape, upscale_factor)
    side = tir.index(upscale_factor, shape[-1].dtype)

    def element(i: Index) -> PrimExpr:
        *batch, channel, y, x = i
        return data(*batch, (channel * side + y % side) * side + x % side, y // side, x // side)

    return tabulate(shape, element, name, checks)
