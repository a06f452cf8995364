"""Linear quantisation, with one scale and zero point or with one for each position on an axis."""

from __future__ import annotations

from collections.abc import Callable

from treadle import tir
from treadle.dtype import FLOAT32, INT32, INT64, DataType
from treadle.errors import BadValueError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr, op


def parameter_checks(data: Shape, axis: int, name: str, shape: Shape) -> Checks:
    """A scale or a zero point has one element, or one for each position on the axis."""
    if len(shape) > 1:
        raise BadValueError(f"`{name}` must have at most 1 axis, not {len(shape)}")
    if all(shapes.is_constant(n, 1) for n in shape):
        return []
    extent = data[shapes.normalize_axis(axis, len(data))]
    message = f"`{name}` must have 1 element or %d, not %d"
    return shapes.require(op.any(shape[0] == extent, shape[0] == 1), message, extent, shape[0])


def _per_channel(
    formula: Callable[[PrimExpr, PrimExpr, PrimExpr], PrimExpr],
    operands: tuple[Tensor, Tensor, Tensor],
    axis: int,
    name: str,
) -> Tensor:
    data, scale, zero_point = operands
    checks = parameter_checks(data.shape, axis, "scale", scale.shape)
    checks += parameter_checks(data.shape, axis, "zero_point", zero_point.shape)

    def read(x: Tensor, i: Index) -> PrimExpr:
        if all(shapes.is_constant(n, 1) for n in x.shape):
            return x(*[0] * x.ndim)
        return x(*shapes.broadcast_index(x.shape, [data.shape[axis]], [i[axis]]))

    return tabulate(
        data.shape, lambda i: formula(data(*i), read(scale, i), read(zero_point, i)), name, checks
    )


def quantize(
    data: Tensor, scale: Tensor, zero_point: Tensor, axis: int = -1, out_dtype: str = "int8"
) -> Tensor:
    """`data / scale + zero_point`, saturated. To an integer, the quotient's tie rounds to even."""
    dtype = DataType(out_dtype)

    def formula(x: PrimExpr, step: PrimExpr, zero: PrimExpr) -> PrimExpr:
        ratio = precise(x) / precise(step)
        if dtype.is_int:  # the conversion saturates, and 32 bits need more digits than a float has
            whole = tir.math.nearbyint(ratio).astype("float64" if dtype.bits > 16 else ratio.dtype)
            return (whole + zero.astype(whole.dtype)).astype(dtype)
        limit = op.max_value(dtype).astype(ratio.dtype)
        return op.maximum(op.minimum(ratio + zero.astype(ratio.dtype), limit), -limit).astype(dtype)

    return _per_channel(formula, (data, scale, zero_point), axis, "quantized")


def dequantize(
    data: Tensor, scale: Tensor, zero_point: Tensor, axis: int = -1, out_dtype: str = "float32"
) -> Tensor:
    """`(data - zero_point) * scale`."""

    def formula(x: PrimExpr, step: PrimExpr, zero: PrimExpr) -> PrimExpr:
        wide = FLOAT32
        if x.dtype.is_int and zero.dtype.is_int:
            wide = INT32 if max(x.dtype.bits, zero.dtype.bits) < 32 else INT64
        return ((x.astype(wide) - zero.astype(wide)) * precise(step)).astype(out_dtype)

    return _per_channel(formula, (data, scale, zero_point), axis, "dequantized")
