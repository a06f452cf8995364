"""Convolution, its transpose, and padding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from treadle import te, tir
from treadle.dtype import VOID, DataType
from treadle.errors import BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged, by_layout
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.factors import Label, Labels
from treadle.relax.op.inference import common_dtype, extents, require_rank, tensor
from treadle.relax.op.nn.correlation import cropped, exchanged, weight_gradient
from treadle.relax.op.nn.sizes import sizes
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.nn.convolution import Convolution
from treadle.te.topi.nn.padding import EDGE_MODES, edge_pad, padded_shape
from treadle.te.topi.nn.transposed import TransposedConvolution
from treadle.te.topi.nn.window import SPATIAL, per_axis, per_side
from treadle.te.topi.options import require_option


@node()
class Convolving(Operator):
    """What a convolution shares with its transpose. Once built, the attributes are complete.

    `strides` and `dilation` have an entry for each spatial axis; `padding` has the width before
    each, then the width after each. The result takes the layout of the data by default.
    """

    fusion = OpPatternKind.OUT_ELEMWISE_FUSABLE
    precision = Precision.HALF
    layout_attributes = ("data_layout", "kernel_layout", "out_layout")
    rearranged = by_layout
    rank: ClassVar[int]
    geometry: ClassVar[type[Convolution]]
    channels: ClassVar[str]
    """The first two dimensions of a weight, by default."""

    def _finish(self) -> None:
        if self["groups"] < 1:
            raise BadValueError(f"`groups` must be positive, not {self['groups']}")
        for name in ("strides", "dilation"):
            self._set(name, sizes(per_axis(self[name], self.rank, name)))
        self._set("padding", sizes(per_side(self["padding"], self.rank)))
        self._set("data_layout", self["data_layout"] or f"NC{SPATIAL[self.rank]}")
        self._set("kernel_layout", self["kernel_layout"] or self.channels + SPATIAL[self.rank])
        self._set("out_layout", self["out_layout"] or self["data_layout"])

    def convolution(self) -> Convolution:
        return self.geometry(self.rank, **{k: v for k, v in self.items() if k != "out_dtype"})

    def infer(self, data: TensorStructInfo, weight: TensorStructInfo) -> StructInfo:
        convolution, image, kernel = self.convolution(), extents(data), extents(weight)
        source, taps, target = convolution.layouts
        require_rank(data, len(source.axes), "data")
        require_rank(weight, len(taps.axes), "weight")
        dtype = self["out_dtype"] or common_dtype(data=data, weight=weight)
        if image is None or kernel is None:
            return tensor(len(target.axes), dtype, data, weight)
        return tensor(convolution.shape(image, kernel)[0], dtype, data, weight)

    def lower(self, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        return self.convolution()(data, weight, self["out_dtype"])

    def reversed_attributes(self) -> dict[str, Any]:
        """Those of the transpose of a convolution, or the reverse, with the same weight."""
        shared = {name: self[name] for name in ("strides", "padding", "dilation", "groups")}
        layouts = self["out_layout"], exchanged(self["kernel_layout"]), self["data_layout"]
        return shared | dict(zip(self.layout_attributes, layouts, strict=True))

    def factors(self, result: shapes.Shape, data: shapes.Shape, weight: shapes.Shape) -> Labels:
        """The batch, and the channels unless they come in groups."""
        source, taps, target = layouts = self.convolution().layouts
        of_data: dict[str, Label] = {"N": target.axes.index("N")}
        of_weight: dict[str, Label] = {}
        if self["groups"] == 1 and not any(layout.blocks for layout in layouts):
            of_data["C"], of_weight = "k", {"I": "k", "O": target.axes.index("C")}
        return [list(map(of_data.get, source.axes)), list(map(of_weight.get, taps.axes))]


@node()
class Conv(Convolving):
    """A weight has all the output channels, and the input channels of one group."""

    strides: Sequence[int] = (1,)
    padding: Sequence[int] = (0,)
    dilation: Sequence[int] = (1,)
    groups: int = 1
    data_layout: str = ""
    kernel_layout: str = ""
    out_layout: str | None = None
    out_dtype: DataType = VOID

    geometry, channels = Convolution, "OI"

    def gradient(self, g: Term, y: Term, data: Term, weight: Term) -> Partials:
        data, weight = data.astype(g.dtype), weight.astype(g.dtype)
        transpose = partial(
            call, f"conv{self.rank}d_transpose", g, weight, **self.reversed_attributes()
        )
        # The last elements, on which no window starts, come back as output padding.
        source, _, target = self.convolution().layouts
        whole, counts = source.extents(data.shape), target.extents(g.shape)
        extra = []
        for name, w in self.convolution().windows(weight.shape).items():
            reached = (counts[name] - 1) * w.stride + w.span - w.before - w.after
            missing = shapes.simplified(whole[name] - reached)
            extra.append(missing.value if isinstance(missing, tir.IntImm) else w.stride - 1)
        for_data = cropped(transpose(output_padding=extra), data.shape)
        return [for_data, weight_gradient(self.convolution(), g, data, weight)]


@node()
class ConvTranspose(Convolving):
    """A weight has all the input channels, and the output channels of one group.

    `padding` is cut from the result, and `output_padding` is added at the end of each axis.
    """

    strides: Sequence[int] = (1,)
    padding: Sequence[int] = (0,)
    output_padding: Sequence[int] = (0,)
    dilation: Sequence[int] = (1,)
    groups: int = 1
    data_layout: str = ""
    kernel_layout: str = ""
    out_layout: str | None = None
    out_dtype: DataType = VOID

    geometry, channels = TransposedConvolution, "IO"

    def _finish(self) -> None:
        super()._finish()
        extra = per_axis(self.output_padding, self.rank, "output_padding", least=0)
        self._set("output_padding", sizes(extra))

    def gradient(self, g: Term, y: Term, data: Term, weight: Term) -> Partials:
        data, weight = data.astype(g.dtype), weight.astype(g.dtype)
        attributes = self.reversed_attributes()
        for_data = cropped(call(f"conv{self.rank}d", g, weight, **attributes), data.shape)
        return [for_data, weight_gradient(Convolution(self.rank, **attributes), data, g, weight)]


@node("relax.nn.conv1d")
class Conv1d(Conv):
    rank = 1


@node("relax.nn.conv2d")
class Conv2d(Conv):
    rank = 2


@node("relax.nn.conv3d")
class Conv3d(Conv):
    rank = 3


@node("relax.nn.conv1d_transpose")
class Conv1dTranspose(ConvTranspose):
    rank = 1


@node("relax.nn.conv2d_transpose")
class Conv2dTranspose(ConvTranspose):
    rank = 2


@node("relax.nn.conv3d_transpose")
class Conv3dTranspose(ConvTranspose):
    rank = 3


@node("relax.nn.pad")
class Pad(Operator):
    """`pad_width` has the widths before and after the first axis, then the second, and so on."""

    pad_width: Sequence[int]
    pad_mode: str = "constant"
    pad_value: float = 0.0

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_option("pad_mode", self.pad_mode, ["constant", *EDGE_MODES])
        if (shape := extents(data)) is None:
            return tensor(data.ndim, data.dtype, data)
        return tensor(
            padded_shape(shape, self.pad_width[::2], self.pad_width[1::2]), data.dtype, data
        )

    def lower(self, data: te.Tensor) -> te.Tensor:
        before, after = self.pad_width[::2], self.pad_width[1::2]
        if self.pad_mode == "constant":
            return topi.nn.pad(data, before, after, self.pad_value)
        return edge_pad(data, before, after, self.pad_mode)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        if self.pad_mode == "constant":
            return g.pad([-width for width in self.pad_width])
        return g.routed_back(data, partial(call, self))

    def rearranged(self, stored: Arrangement, data: Expr) -> Rearranged | None:
        widths = [self.pad_width[2 * axis + side] for axis in stored.order for side in (0, 1)]
        return (
            None if stored.blocks else Rearranged(self.replace(pad_width=widths), [stored], stored)
        )


conv1d = define(Conv1d)
conv2d = define(Conv2d)
conv3d = define(Conv3d)
conv1d_transpose = define(Conv1dTranspose)
conv2d_transpose = define(Conv2dTranspose)
conv3d_transpose = define(Conv3dTranspose)
pad = define(Pad)
