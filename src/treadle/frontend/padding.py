"""Padding that makes a strided window give one result for each stride, as "SAME" asks."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import relax, te, tir
from treadle.errors import BadValueError, UnsupportedError
from treadle.te.topi import shapes
from treadle.te.topi.nn import padding
from treadle.te.topi.nn.window import per_axis
from treadle.te.topi.options import require_option

_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


def autopad(
    bb: relax.BlockBuilder,
    data: relax.Expr,
    strides: Sequence[int],
    kernel_shape: Sequence[int],
    dilations: Sequence[int] = (1,),
    pad_type: str = "constant",
    deconv: bool = False,
    mode: str = "SAME_UPPER",
    pad_value: float = 0.0,
) -> relax.Var:
    """Emit (batch, channels, ...) `data`, padded. "SAME_UPPER" puts an odd element at the end."""
    require_option("pad_type", pad_type, _MODES)
    require_option("mode", mode, ["SAME_UPPER", "SAME_LOWER"])
    if deconv:
        raise UnsupportedError("a transposed convolution is padded by its own `padding`")
    rank = len(kernel_shape)
    steps, gaps = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")

    def pad(x: te.Tensor) -> te.Tensor:
        if x.ndim != rank + 2:
            raise BadValueError(f"`data` must have {rank + 2} axes, not {x.ndim}")
        less, more = [tir.index(0)] * 2, [tir.index(0)] * 2
        for extent, size, step, gap in zip(x.shape[2:], kernel_shape, steps, gaps, strict=True):
            total = tir.op.maximum((size - 1) * gap - (extent - 1) % step, 0)
            less.append(shapes.simplified(total // 2))
            more.append(shapes.simplified(total - total // 2))
        before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
        if pad_type == "constant":
            return padding.pad(x, before, after, pad_value)
        return padding.edge_pad(x, before, after, _MODES[pad_type])

    return bb.emit_te(pad, data)
