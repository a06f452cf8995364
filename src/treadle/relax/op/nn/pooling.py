"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from treadle import te
from treadle.ir.node import node
from treadle.relax.op.arrangement import by_layout
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import Labels
from treadle.relax.op.inference import extents, require_rank, tensor
from treadle.relax.op.nn.sizes import sizes
from treadle.relax.op.term import Partials, Term
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.topi.layout import Layout
from treadle.te.topi.nn.pooling import AdaptivePooling, Pooling, SlidingPooling
from treadle.te.topi.nn.window import SPATIAL, per_axis, per_side, windows
from treadle.te.topi.shapes import Shape


@node()
class Pool(Operator):
    """A subclass ends its attributes with the two layouts. Once built, all are complete."""

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.FOLLOW
    layout_attributes = ("layout", "out_layout")
    rearranged = by_layout
    rank: ClassVar[int]
    pool_type: ClassVar[str]

    def _finish(self) -> None:
        self._set("layout", self["layout"] or f"NC{SPATIAL[self.rank]}")
        self._set("out_layout", self["out_layout"] or self["layout"])

    def layouts(self) -> tuple[Layout, Layout]:
        dimensions = f"NC{SPATIAL[self.rank]}"
        return Layout(self["layout"], dimensions), Layout(self["out_layout"], dimensions)

    def pooling(self) -> Pooling:
        raise NotImplementedError

    def infer(self, data: TensorStructInfo) -> StructInfo:
        pooling, shape = self.pooling(), extents(data)
        require_rank(data, len(pooling.source.axes), "data")
        result = len(pooling.target.axes) if shape is None else pooling.shape(shape)
        return tensor(result, data.dtype, data)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return self.pooling()(data, self.pool_type)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return g.pool_backward(data, self)

    def factors(self, result: Shape, data: Shape) -> Labels:
        source, target = self.layouts()
        return [[target.axes.index(name) if name in "NC" else None for name in source.axes]]


@node()
class SlidingPool(Pool):
    """`padding` is as for a convolution. With `ceil_mode`, a last, partial window counts too."""

    pool_size: Sequence[int] = (1,)
    strides: Sequence[int] = (1,)
    padding: Sequence[int] = (0,)
    dilation: Sequence[int] = (1,)
    ceil_mode: bool = False
    count_include_pad: bool = False
    layout: str = ""
    out_layout: str | None = None

    def _finish(self) -> None:
        super()._finish()
        for name in ("pool_size", "strides", "dilation"):
            self._set(name, sizes(per_axis(self[name], self.rank, name)))
        self._set("padding", sizes(per_side(self.padding, self.rank)))

    def pooling(self) -> Pooling:
        along = windows(self.pool_size, self.strides, self.dilation, self.padding, self.ceil_mode)
        return SlidingPooling(*self.layouts(), along, self.count_include_pad)


@node()
class AdaptivePool(Pool):
    """Averages over windows that are chosen to give `output_size`."""

    output_size: Sequence[int] | None = None
    layout: str = ""
    out_layout: str | None = None

    pool_type = "avg"

    def _finish(self) -> None:
        super()._finish()
        if self.output_size is not None:
            self._set("output_size", sizes(per_axis(self.output_size, self.rank, "output_size")))

    def infer(self, data: TensorStructInfo) -> StructInfo:
        result = super().infer(data)
        keeps_shape = self.output_size is None and self.layout == self.out_layout
        return data if keeps_shape and data.shape is not None else result

    def pooling(self) -> Pooling:
        counts = zip(SPATIAL[self.rank], self.output_size or (), strict=False)
        return AdaptivePooling(*self.layouts(), dict(counts))


@node("relax.nn.max_pool1d")
class MaxPool1d(SlidingPool):
    rank, pool_type = 1, "max"


@node("relax.nn.max_pool2d")
class MaxPool2d(SlidingPool):
    rank, pool_type = 2, "max"


@node("relax.nn.max_pool3d")
class MaxPool3d(SlidingPool):
    rank, pool_type = 3, "max"


@node("relax.nn.avg_pool1d")
class AvgPool1d(SlidingPool):
    rank, pool_type = 1, "avg"


@node("relax.nn.avg_pool2d")
class AvgPool2d(SlidingPool):
    rank, pool_type = 2, "avg"


@node("relax.nn.avg_pool3d")
class AvgPool3d(SlidingPool):
    rank, pool_type = 3, "avg"


@node("relax.nn.adaptive_avg_pool1d")
class AdaptiveAvgPool1d(AdaptivePool):
    rank = 1


@node("relax.nn.adaptive_avg_pool2d")
class AdaptiveAvgPool2d(AdaptivePool):
    rank = 2


@node("relax.nn.adaptive_avg_pool3d")
class AdaptiveAvgPool3d(AdaptivePool):
    rank = 3


max_pool1d = define(MaxPool1d)
max_pool2d = define(MaxPool2d)
max_pool3d = define(MaxPool3d)
avg_pool1d = define(AvgPool1d)
avg_pool2d = define(AvgPool2d)
avg_pool3d = define(AvgPool3d)
adaptive_avg_pool1d = define(AdaptiveAvgPool1d)
adaptive_avg_pool2d = define(AdaptiveAvgPool2d)
adaptive_avg_pool3d = define(AdaptiveAvgPool3d)
