"""Operators that resample images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.dtype import VOID, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.containers import Array
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr, ShapeExpr
from treadle.relax.op.arrangement import Arrangement, Rearranged, by_layout
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.inference import extents, require_float, require_rank, tensor
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.te.topi.image.resizing import Resampling, resize, spatial_axes
from treadle.te.topi.image.sampling import GridSampling
from treadle.te.topi.layout import Layout
from treadle.te.topi.shapes import Shape

__all__ = ["grid_sample", "resize2d"]


@node("relax.image.resize2d")
class Resize2d(Operator):
    """Give an image the height and width `size`.

    `method` is "nearest_neighbor", "linear" or "cubic". The other options are those of ONNX's
    `Resize`. The rounding "round" takes a tie away from zero, except that with "asymmetric"
    coordinates and a whole scale it repeats each pixel.
    """

    roi: Sequence[float] | None = None
    layout: str = "NCHW"
    method: str = "linear"
    coordinate_transformation_mode: str = "half_pixel"
    rounding_method: str = "round"
    cubic_alpha: float = -0.75
    cubic_exclude: int = 0
    extrapolation_value: float = 0.0
    out_dtype: DataType = VOID

    fusion = OpPatternKind.INJECTIVE
    layout_attributes = ("layout",)
    precision = Precision.FOLLOW

    def _finish(self) -> None:
        self._set("roi", self.roi or Array([0.0] * 4))

    def _resampling(self) -> Resampling:
        modes = self.method, self.coordinate_transformation_mode, self.rounding_method
        cubic = self.cubic_alpha, bool(self.cubic_exclude)
        return Resampling(*modes, *cubic, self.extrapolation_value)

    def infer(self, data: TensorStructInfo, size: Expr) -> StructInfo:
        self._resampling()
        if len(self["roi"]) != 4:
            raise BadValueError(f"`roi` must have 4 values, not {self.roi}")
        if not isinstance(size.struct_info, ShapeStructInfo):
            raise BadTypeError(f"`size` must be a shape, but has {size.struct_info}")
        if size.struct_info.ndim != 2:
            raise BadValueError(f"`size` must have 2 extents, but has {size.struct_info}")
        rank, axes = len(Layout(self.layout, "NCHW").axes), spatial_axes(self.layout, 2)
        require_rank(data, rank, "data")
        dtype, shape = self.out_dtype or data.dtype, extents(data)
        if shape is None or not isinstance(size, ShapeExpr):
            return tensor(rank, dtype, data)
        new = dict(zip(axes, size.values, strict=True))
        return tensor([new.get(axis, n) for axis, n in enumerate(shape)], dtype, data)

    def lower(self, data: te.Tensor, size: Shape) -> te.Tensor:
        axes = spatial_axes(self.layout, 2)
        return resize(data, size, axes, self._resampling(), None, self.roi, self.out_dtype)

    def gradient(self, g: Term, y: Term, data: Term, size: Term) -> Partials:
        """Each axis is multiplied by a matrix, which is what resizing makes of the identity."""
        for n, axis in enumerate(spatial_axes(self.layout, 2)):
            old, new, roi = (
                data.shape[axis],
                g.shape[axis],
                [self["roi"][n], 0, self["roi"][n + 2], 1],
            )
            alone = self.replace(layout="NCHW", roi=roi, extrapolation_value=0.0, out_dtype=VOID)
            identity = call("eye", old, dtype=g.dtype).reshape([1, old, old, 1])
            matrix = call(alone, identity, ShapeExpr([new, 1])).reshape([old, new])
            g = g.swapped(axis).matmul(matrix.swapped()).swapped(axis)
        return g

    def rearranged(self, stored: Arrangement, *operands: Expr) -> Rearranged | None:
        return None if stored.blocks else by_layout(self, stored)


@node("relax.image.grid_sample")
class GridSample(Operator):
    """PyTorch's `grid_sample`: the grid is (batch, height, width, 2), and holds (x, y) in [-1, 1].

    `method` is "nearest", "bilinear" or "bicubic"; `padding_mode` is "zeros", "border" or
    "reflection". With a layout such as "NCDHW" it samples a volume.
    """

    method: str = "bilinear"
    layout: str = "NCHW"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def infer(self, data: TensorStructInfo, grid: TensorStructInfo) -> StructInfo:
        sampling = GridSampling(**dict(self.items()))
        require_float(grid, "grid")
        require_rank(data, len(sampling.axes.axes), "data")
        require_rank(grid, len(sampling.spatial) + 2, "grid")
        image, points = extents(data), extents(grid)
        if image is None or points is None:
            return tensor(len(sampling.axes.axes), data.dtype, data, grid)
        return tensor(sampling.shape(image, points)[0], data.dtype, data, grid)

    def lower(self, data: te.Tensor, grid: te.Tensor) -> te.Tensor:
        return GridSampling(**dict(self.items()))(data, grid)


_resize2d = define(Resize2d)
grid_sample = define(GridSample)


def resize2d(data: Expr, size: Any, *args: Any, **kwargs: Any) -> Call:
    """See `Resize2d`. One extent stands for both."""
    if not isinstance(size, Expr):
        given = list(size) if isinstance(size, Sequence) else [size]
        size = ShapeExpr(given * 2 if len(given) == 1 else given)
    return _resize2d(data, size, *args, **kwargs)
