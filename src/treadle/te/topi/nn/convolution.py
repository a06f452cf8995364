"""Convolution in one to three dimensions, in any layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from treadle import tir
from treadle.dtype import DataType
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.layout import Layout
from treadle.te.topi.nn.window import SPATIAL, Sizes, Window, padded, per_side, windows
from treadle.te.topi.options import require_option
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.te.topi.transform import reshape
from treadle.tir import PrimExpr

Padding: TypeAlias = Sizes | str
"""Widths, "VALID" or "SAME"."""


@dataclass(frozen=True)
class Convolution:
    rank: int
    strides: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    data_layout: str
    kernel_layout: str
    out_layout: str

    def __post_init__(self) -> None:
        if self.groups < 1:
            raise BadValueError(f"`groups` must be positive, not {self.groups}")

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        """Those of the data, the weight and the result."""
        spatial = SPATIAL[self.rank]
        return (
            Layout(self.data_layout, f"NC{spatial}"),
            Layout(self.kernel_layout, f"OI{spatial}"),
            Layout(self.out_layout, f"NC{spatial}"),
        )

    def windows(self, weight: Shape) -> dict[str, Window]:
        kernel = self.layouts[1].extents(weight)
        sizes = [kernel[name] for name in SPATIAL[self.rank]]
        return windows(sizes, self.strides, self.dilation, self.padding, ceil_mode=False)

    def shape(self, data: Shape, weight: Shape) -> tuple[list[PrimExpr], Checks]:
        source, taps, target = self.layouts
        given, kernel = source.extents(data), taps.extents(weight)
        result = {name: w.count(given[name]) for name, w in self.windows(weight).items()}
        result |= {"N": given["N"], "C": kernel["O"]}
        shape = target.shape(result)
        what = "the channels of `data`, and those of `weight` in all its groups,"
        message = f"%d output channels do not divide into {self.groups} groups"
        return shape, [
            *shapes.require_equal(given["C"], kernel["I"] * self.groups, what),
            *shapes.require(kernel["O"] % self.groups == 0, message, kernel["O"]),
            *source.require_blocks(data, given),
            *taps.require_blocks(weight, kernel),
            *target.require_blocks(shape, result),
        ]

    def __call__(self, data: Tensor, weight: Tensor, out_dtype: str | None = None) -> Tensor:
        shape, checks = self.shape(data.shape, weight.shape)
        source, taps, target = self.layouts
        kernel, along = taps.extents(weight.shape), self.windows(weight.shape)
        image, dtype = padded(data, source, along, 0), out_dtype or data.dtype
        # The sum runs through the data in the order of its layout.
        summed = [name.replace("C", "I") for name in source.axes if name in ("C", *along)]
        over = {n: reduction.reduce_axis((0, kernel[n]), f"r{n.lower()}") for n in summed}
        tap: dict[str, PrimExpr] = {name: axis.var for name, axis in over.items()}

        def element(i: Index) -> PrimExpr:
            at = target.coordinates(i)
            per_group = tir.op.maximum(kernel["O"] // self.groups, 1)
            first = 0 if self.groups == 1 else at["C"] // per_group * kernel["I"]
            read = {name: window.source(at[name], tap[name]) for name, window in along.items()}
            value = image(*source.index(read | {"N": at["N"], "C": first + tap["I"]}))
            factor = weight(*taps.index(tap | {"O": at["C"]}))
            term = precise(value.astype(dtype)) * precise(factor.astype(dtype))
            return reduction.sum(term, list(over.values()))  # type: ignore[no-any-return]

        name = f"{'group_' * (self.groups > 1)}conv{self.rank}d_{self.data_layout.lower()}"
        total = tabulate(shape, element, name, checks)
        return converted(total, DataType(dtype))


def _convolve(
    rank: int,
    operands: tuple[Tensor, Tensor],
    window: tuple[Sizes, Padding, Sizes],
    groups: int,
    data_layout: str,
    kernel_layout: str,
    out_dtype: str | None,
) -> Tensor:
    """Where its layout is not given, a weight has its channels at the end that the data has."""
    spatial = SPATIAL[rank]
    taps = kernel_layout or (f"OI{spatial}" if data_layout.startswith("NC") else f"{spatial}IO")
    strides, padding, dilation = window
    unpadded = Convolution(rank, strides, 0, dilation, groups, data_layout, taps, data_layout)
    if isinstance(padding, str):
        padding = _named_padding(padding, unpadded.windows(operands[1].shape).values())
    return replace(unpadded, padding=padding)(*operands, out_dtype)


def _named_padding(name: str, along: Iterable[Window]) -> Sizes:
    """With "SAME", a stride of 1 keeps the extents. An odd width has its larger half first."""
    require_option("padding", name, ["VALID", "SAME"])
    if name == "VALID":
        return 0
    if (spans := shapes.constants([window.span for window in along])) is None:
        raise BadValueError("the padding 'SAME' needs a window of constant size")
    return [span // 2 for span in spans] + [(span - 1) // 2 for span in spans]


def get_pad_tuple(padding: Padding, kernel: Sequence[int]) -> tuple[int, ...]:
    """The widths before each axis of a window, and then those after each."""
    if isinstance(padding, str):
        padding = _named_padding(padding, windows(kernel, 1, 1, 0, ceil_mode=False).values())
    return tuple(per_side(padding, len(kernel)))


def conv1d(
    data: Tensor,
    kernel: Tensor,
    strides: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_layout: str = "NCW",
    kernel_layout: str = "",
    out_dtype: str | None = None,
) -> Tensor:
    window = strides, padding, dilation
    return _convolve(1, (data, kernel), window, groups, data_layout, kernel_layout, out_dtype)


def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Sizes,
    padding: Padding,
    dilation: Sizes,
    data_layout: str = "NCHW",
    kernel_layout: str = "",
    out_dtype: str | None = None,
) -> Tensor:
    window = strides, padding, dilation
    return _convolve(2, (input, filter), window, 1, data_layout, kernel_layout, out_dtype)


def _grouped(name: str, layout: str) -> Callable[..., Tensor]:
    def convolve(
        Input: Tensor,
        Filter: Tensor,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        groups: int,
        out_dtype: str | None = None,
    ) -> Tensor:
        window = stride, padding, dilation
        return _convolve(len(layout) - 2, (Input, Filter), window, groups, layout, "", out_dtype)

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


def _ungrouped(name: str, layout: str) -> Callable[..., Tensor]:
    def convolve(
        Input: Tensor,
        Filter: Tensor,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        out_dtype: str | None = None,
    ) -> Tensor:
        window = stride, padding, dilation
        return _convolve(len(layout) - 2, (Input, Filter), window, 1, layout, "", out_dtype)

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


def depthwise_conv2d_nchw(
    Input: Tensor,
    Filter: Tensor,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    out_dtype: str | None = None,
) -> Tensor:
    """The filter is (channel, multiplier, height, width)."""
    groups, multiplier, height, width = _depthwise_shape(Filter)
    weight = reshape(Filter, [groups * multiplier, 1, height, width])
    return group_conv2d_nchw(Input, weight, stride, padding, dilation, groups, out_dtype)


def depthwise_conv2d_nhwc(
    Input: Tensor,
    Filter: Tensor,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    kernel_layout: str = "HWOI",
    out_dtype: str | None = None,
) -> Tensor:
    """The filter is (height, width, channel, multiplier)."""
    require_option("kernel_layout", kernel_layout, ["HWOI"])
    height, width, groups, multiplier = _depthwise_shape(Filter)
    weight = reshape(Filter, [height, width, 1, groups * multiplier])
    return group_conv2d_nhwc(Input, weight, stride, padding, dilation, groups, out_dtype)


def _depthwise_shape(weight: Tensor) -> list[int]:
    if weight.ndim != 4 or (shape := shapes.constants(weight.shape)) is None:
        raise BadValueError(
            f"`Filter` must have 4 constant extents, not {shapes.shown(weight.shape)}"
        )
    return shape


conv2d_nchw = _ungrouped("conv2d_nchw", "NCHW")
conv2d_nhwc = _ungrouped("conv2d_nhwc", "NHWC")
group_conv2d_nchw = _grouped("group_conv2d_nchw", "NCHW")
group_conv2d_nhwc = _grouped("group_conv2d_nhwc", "NHWC")
conv3d_ncdhw = _grouped("conv3d_ncdhw", "NCDHW")
conv3d_ndhwc = _grouped("conv3d_ndhwc", "NDHWC")
