"""Linear quantisation, with a scale and a zero point for a tensor, an axis or blocks of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle import tir
from treadle.dtype import FLOAT32, INT32, INT64, DataType
from treadle.errors import BadValueError
from treadle.te import reduction
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr, builtin, op

ROUNDER = 1.5 * 2**23
"""Its neighbours are whole numbers, so a sum with it has the nearest integer in its low bits."""
_UINT32, _UINT64 = DataType("uint32"), DataType("uint64")
_SIGN_BIT = 1 << 31


def parameter_checks(data: Shape, axis: int, name: str, shape: Shape) -> Checks:
    """A scale or a zero point has one element, or one for each position on the axis."""
    if len(shape) > 1:
        raise BadValueError(f"`{name}` must have at most 1 axis, not {len(shape)}")
    if all(shapes.is_constant(n, 1) for n in shape):
        return []
    extent = data[shapes.normalize_axis(axis, len(data))]
    message = f"`{name}` must have 1 element or %d, not %d"
    return shapes.require(op.any(shape[0] == extent, shape[0] == 1), message, extent, shape[0])


def block_checks(data: Shape, axis: int, block_size: int, name: str, shape: Shape) -> Checks:
    """A scale or a zero point has the data's shape, with one position for each block."""
    if len(shape) != len(data):
        raise BadValueError(f"`{name}` must have {len(data)} axes, not {len(shape)}")
    wanted = shapes.replaced(data, axis, op.ceildiv(data[axis], block_size))
    what = f"the extents of `{name}`, and those of the data in blocks of {block_size},"
    pairs = zip(shape, wanted, strict=True)
    return [check for own, extent in pairs for check in shapes.require_equal(own, extent, what)]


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


def saturated(real: PrimExpr, zero: PrimExpr, dtype: DataType) -> PrimExpr:
    """The nearest integer, a tie to even, moved by a zero point and held to the type's range.

    NaN gives the least value.
    """
    if dtype.bits > 16 or real.dtype is not FLOAT32 or not zero.dtype.is_int:
        whole = tir.math.nearbyint(real).astype("float64" if dtype.bits > 16 else real.dtype)
        steps = (whole + zero.astype(whole.dtype)).astype(dtype)
        return tir.Select(tir.math.isnan(real), op.min_value(dtype), steps)
    low, high = (limit - zero.astype(INT32) for limit in dtype.limits)
    held = tir.Select(real > low.astype(FLOAT32), real, low.astype(FLOAT32))
    held = tir.Select(held < high.astype(FLOAT32), held, high.astype(FLOAT32))
    return (builtin.reinterpret(INT32, held + ROUNDER) + zero.astype(INT32)).astype(dtype)


def centered(steps: PrimExpr, zero: PrimExpr) -> PrimExpr:
    """`steps - zero`, in a type that holds it."""
    wide = FLOAT32
    if steps.dtype.is_int and zero.dtype.is_int:
        wide = INT32 if max(steps.dtype.bits, zero.dtype.bits) < 32 else INT64
    return steps.astype(wide) - zero.astype(wide)


def quantize(
    data: Tensor, scale: Tensor, zero_point: Tensor, axis: int = -1, out_dtype: str = "int8"
) -> Tensor:
    """`data / scale + zero_point`, saturated. To an integer, the quotient's tie rounds to even."""
    dtype = DataType(out_dtype)

    def formula(x: PrimExpr, step: PrimExpr, zero: PrimExpr) -> PrimExpr:
        ratio = precise(x) / precise(step)
        if dtype.is_int:
            return saturated(ratio, zero, dtype)
        limit = op.max_value(dtype).astype(ratio.dtype)
        return op.maximum(op.minimum(ratio + zero.astype(ratio.dtype), limit), -limit).astype(dtype)

    return _per_channel(formula, (data, scale, zero_point), axis, "quantized")


def dequantize(
    data: Tensor, scale: Tensor, zero_point: Tensor, axis: int = -1, out_dtype: str = "float32"
) -> Tensor:
    """`(data - zero_point) * scale`."""

    def formula(x: PrimExpr, step: PrimExpr, zero: PrimExpr) -> PrimExpr:
        return (centered(x, zero) * precise(step)).astype(out_dtype)

    return _per_channel(formula, (data, scale, zero_point), axis, "dequantized")


def dequantize_blocks(
    data: Tensor, scale: Tensor, zero_point: Tensor, axis: int, block_size: int, out_dtype: str
) -> Tensor:
    """Each block of positions on the axis has its own scale. A lone zero point serves them all."""

    def element(i: Index) -> PrimExpr:
        block = shapes.replaced(i, axis, i[axis] // block_size)
        zero = zero_point(*block[: zero_point.ndim])
        return (centered(data(*i), zero) * precise(scale(*block))).astype(out_dtype)

    checks = block_checks(data.shape, axis, block_size, "scale", scale.shape)
    if zero_point.ndim:
        checks += block_checks(data.shape, axis, block_size, "zero_point", zero_point.shape)
    return tabulate(data.shape, element, "dequantized", checks)


def packed_range(data: Tensor, axes: Sequence[int]) -> Tensor:
    """How far the data reach below 0 and above it, as two float32 in each 64-bit word.

    Reductions share a pass only if they have one result, hence the word. They compare bits, which
    takes one instruction and keeps NaN: as signed integers the positive floats come last, and as
    unsigned ones the negative floats do.
    """
    shape = shapes.without(data.shape, axes)

    def greatest(kind: DataType, name: str) -> Tensor:
        def element(i: Index) -> PrimExpr:
            over, kept = {n: reduction.reduce_axis((0, data.shape[n]), "k") for n in axes}, iter(i)
            at = [over[n].var if n in over else next(kept) for n in range(data.ndim)]
            bits = builtin.reinterpret(kind, data(*at).astype(FLOAT32))
            return reduction.max(bits, list(over.values())) if over else bits

        return tabulate(shape, element, name)

    negative, positive = greatest(_UINT32, "negative"), greatest(INT32, "positive")

    def pair(i: Index) -> PrimExpr:
        sign = tir.const(_SIGN_BIT, _UINT32)
        below, above = op.maximum(negative(*i), sign) - sign, op.maximum(positive(*i), 0)
        return below.astype(_UINT64) | above.astype(_UINT64) << 32

    return tabulate(shape, pair, "packed_range")


def unpacked_range(words: Tensor) -> Tensor:
    def element(i: Index) -> PrimExpr:
        half = words(*i[:-1]) >> (i[-1] * 32).astype(_UINT64)
        return builtin.reinterpret(FLOAT32, half.astype(_UINT32))

    return tabulate([*words.shape, tir.index(2)], element, "range")
