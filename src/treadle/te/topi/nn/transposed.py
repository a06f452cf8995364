"""Transposed convolution in one to three dimensions, in any layout.

It is one matrix product, which gives what each input position contributes through each tap, and a
sum of the contributions that land on each output position. Convolving an image dilated with zeros
would waste most of its products, and make NaN of an infinite weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.dtype import DataType
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.nn.convolution import Convolution
from treadle.te.topi.nn.window import SPATIAL, Sizes, per_axis
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr, op


@dataclass(frozen=True)
class TransposedConvolution(Convolution):
    output_padding: Sizes

    def shape(self, data: Shape, weight: Shape) -> tuple[list[PrimExpr], Checks]:
        source, taps, target = self.layouts
        given, kernel = source.extents(data), taps.extents(weight)
        what = "the channels of `data`, and the input channels of `weight`,"
        message = f"%d input channels do not divide into {self.groups} groups"
        checks = shapes.require_equal(given["C"], kernel["I"], what)
        checks += shapes.require(kernel["I"] % self.groups == 0, message, kernel["I"])
        result = {"N": given["N"], "C": kernel["O"] * self.groups}
        extras = per_axis(self.output_padding, self.rank, "output_padding", least=0)
        for (name, w), extra in zip(self.windows(weight).items(), extras, strict=True):
            if extra >= max(w.stride, w.dilation):
                raise BadValueError(
                    f"`output_padding` must be less than the stride {w.stride} or the dilation "
                    f"{w.dilation}, not {extra}"
                )
            n = (given[name] - 1) * w.stride + w.span + (extra - w.before - w.after)
            result[name] = n = shapes.simplified(n)
            checks += shapes.require(n >= 0, "`padding` leaves an extent of %d", n, given=data)
        shape = target.shape(result)
        return shape, [
            *checks,
            *source.require_blocks(data, given),
            *taps.require_blocks(weight, kernel),
            *target.require_blocks(shape, result),
        ]

    def __call__(self, data: Tensor, weight: Tensor, out_dtype: str | None = None) -> Tensor:
        shape, checks = self.shape(data.shape, weight.shape)
        source, _, target = self.layouts
        given, along = source.extents(data.shape), self.windows(weight.shape)
        dtype, order = out_dtype or data.dtype, [name for name in target.axes if name.isupper()]
        parts = self._contributions(data, weight, order, dtype, checks)

        def element(i: Index) -> PrimExpr:
            at, over, taps, lands = target.coordinates(i), [], [], []
            for name, w in along.items():
                position = at[name] + w.before
                if w.dilation == 1:  # one tap in each stride can land here
                    axis = reduction.reduce_axis((0, op.ceildiv(w.size, w.stride)), name.lower())
                    tap = position % w.stride + axis.var * w.stride
                    at[name] = position // w.stride - axis.var
                    lands.append(tap < w.size)
                else:
                    axis = reduction.reduce_axis((0, w.size), name.lower())
                    tap, start = axis.var, position - axis.var * w.dilation
                    at[name] = start // w.stride
                    lands.append(start % w.stride == 0)
                lands += [at[name] >= 0, at[name] < given[name]]
                over.append(axis)
                taps.append(tap)
            part = parts(*taps, *(at[name] for name in order))
            term = op.if_then_else(op.all(*lands), part, tir.const(0, parts.dtype))
            return reduction.sum(term, over)  # type: ignore[no-any-return]

        total = tabulate(shape, element, f"conv{self.rank}d_transpose")
        return converted(total, DataType(dtype))

    def _contributions(
        self, data: Tensor, weight: Tensor, order: Sequence[str], dtype: str, checks: Checks
    ) -> Tensor:
        """Its axes are the taps, then the batch, output channel and input position in `order`."""
        source, taps, _ = self.layouts
        kernel, spatial = taps.extents(weight.shape), SPATIAL[self.rank]
        extents = source.extents(data.shape) | {"C": kernel["O"] * self.groups}
        inputs, outputs = shapes.simplified(kernel["I"] // self.groups), op.maximum(kernel["O"], 1)
        k = reduction.reduce_axis((0, inputs), "ri")

        def element(i: Index) -> PrimExpr:
            tap = dict(zip(spatial, i[: self.rank], strict=True))
            at = dict(zip(order, i[self.rank :], strict=True))
            tap |= {"I": k.var, "O": at["C"]}
            if self.groups > 1:
                tap |= {"I": at["C"] // outputs * inputs + k.var, "O": at["C"] % outputs}
            value, factor = data(*source.index(at | {"C": tap["I"]})), weight(*taps.index(tap))
            term = precise(value.astype(dtype)) * precise(factor.astype(dtype))
            return reduction.sum(term, k)  # type: ignore[no-any-return]

        shape = [*(kernel[name] for name in spatial), *(extents[name] for name in order)]
        return tabulate(shape, element, "contributions", checks)


def _channels_first(rank: int, name: str) -> Callable[..., Tensor]:
    layouts = [channels + SPATIAL[rank] for channels in ("NC", "IO", "NC")]

    def convolve(
        data: Tensor,
        kernel: Tensor,
        stride: Sizes,
        padding: Sizes,
        out_dtype: str | None,
        output_padding: Sizes,
        groups: int = 1,
    ) -> Tensor:
        source, taps, target = layouts
        geometry = TransposedConvolution(
            rank, stride, padding, 1, groups, source, taps, target, output_padding
        )
        return geometry(data, kernel, out_dtype)

    convolve.__name__ = convolve.__qualname__ = name
    return convolve


conv1d_transpose_ncw = group_conv1d_transpose_ncw = _channels_first(1, "conv1d_transpose_ncw")
conv2d_transpose_nchw = group_conv2d_transpose_nchw = _channels_first(2, "conv2d_transpose_nchw")
conv3d_transpose_ncdhw = _channels_first(3, "conv3d_transpose_ncdhw")
