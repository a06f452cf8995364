"""The gradient for a convolution's weight, as a convolution that sums over the batch."""

from __future__ import annotations

from treadle.errors import UnsupportedError
from treadle.relax.op.term import Term, call
from treadle.te.topi import shapes
from treadle.te.topi.nn.convolution import Convolution
from treadle.te.topi.nn.window import SPATIAL


def exchanged(kernel_layout: str) -> str:
    """With the input channels in the place of the output channels."""
    return kernel_layout.translate(str.maketrans("IOio", "OIoi"))


def cropped(x: Term, shape: shapes.Shape) -> Term:
    axes = [axis for axis, extent in enumerate(shape) if not shapes.equal(x.shape[axis], extent)]
    ends = [shape[axis] for axis in axes]
    return x.strided_slice(axes, [0] * len(axes), ends, assume_inbound=True) if axes else x


def _in_layout(x: Term, old: str, new: str) -> Term:
    if not (old + new).isalpha():
        raise UnsupportedError(f"a convolution in blocks has no gradient: {old}, {new}")
    return x if old == new else x.permute_dims(list(map(old.index, new)))


def weight_gradient(conv: Convolution, g: Term, data: Term, weight: Term) -> Term:
    """`g`, the gradient for the result, slides over the data as its kernel."""
    spatial = SPATIAL[conv.rank]
    image = _in_layout(data, conv.data_layout, f"NC{spatial}")
    wanted = _in_layout(weight, conv.kernel_layout, f"IO{spatial}").shape
    (batch, _, *area), channels = image.shape, wanted[0]
    by_group = image.reshape([batch, conv.groups, channels, *area]).swapped(0, 2)
    sums = call(
        f"conv{conv.rank}d",
        by_group.reshape([channels, shapes.simplified(batch * conv.groups), *area]),
        _in_layout(g, conv.out_layout, f"CN{spatial}"),
        strides=conv.dilation,
        padding=conv.padding,
        dilation=conv.strides,
        groups=conv.groups,
    )
    return _in_layout(cropped(sums, wanted), f"IO{spatial}", conv.kernel_layout)
