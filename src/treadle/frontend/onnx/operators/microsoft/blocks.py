"""Operators on weights that are quantised in blocks, and packed several to a byte."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from treadle import te, tir
from treadle.dtype import BOOL, INT64
from treadle.errors import BadTypeError, BadValueError
from treadle.frontend.building.arithmetic import add, where
from treadle.frontend.building.arrangement import transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.gathering import gather
from treadle.frontend.building.packing import unpacked
from treadle.frontend.building.products import matmul, precise_matmul
from treadle.frontend.building.quantization import UINT8, dequantize, finite
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.onnx.registry import MICROSOFT, converts
from treadle.te.topi.elementwise import precise
from treadle.te.topi.shapes import ONE, Index, shown, size, wide
from treadle.tir import PrimExpr

_INT8_ACCURACY = 4
"""The `accuracy_level` that lets the activations be rounded to 8 bits."""


def _shaped(b: Builder, table: Value, name: str, *shape: int) -> Value:
    """A tensor that may come in any shape with as many elements."""
    rule = f"`{name}` must have the shape {shown(wide(shape))}, or as many elements, not %d"
    b.require(size(table.shape) == math.prod(shape), rule, size(table.shape))
    if (array := table.array) is not None:
        return table.holding(array.reshape(shape))
    return b.reshape(table, wide(shape))


def _require_blocks(packed: Value, *sizes: int) -> None:
    if min(sizes) < 1 or packed.dtype != UINT8:
        raise BadValueError("`K`, `N` and `block_size` must be positive, and `B` must hold uint8")


@converts("MatMulNBits", domain=MICROSOFT)
def packed_matmul(
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    _require_blocks(packed, K, N, block_size)
    blocks = -(-K // block_size)
    steps = unpacked(b, _shaped(b, packed, "B", N, -(-blocks * block_size * bits // 8)), bits, K)
    scales, zero = _shaped(b, finite(scales), "scales", N, blocks), b.scalar(1 << bits - 1, UINT8)
    if zero_points and zero_points.dtype == UINT8:
        zero_points = _shaped(b, zero_points, "zero_points", N, -(-blocks * bits // 8))
        zero = unpacked(b, zero_points, bits, blocks)
    elif zero_points:
        zero = _shaped(b, zero_points, "zero_points", N, blocks)
    groups = g_idx and _shaped(b, g_idx, "g_idx", K)
    if groups and (order := _block_order(groups, block_size)):
        x = b.conform(x, [*x.shape[:-1], steps.shape[1]])
        x, steps = (gather(b, v, order, -1) for v in (x, steps))
    elif groups:
        scales, zero = (gather(b, v, groups, 1) if v.rank else v for v in (scales, zero))
        block_size = 1
    rounds = accuracy_level == _INT8_ACCURACY
    weights = dequantize(b, steps, scales, zero, 1, x.dtype, block_size, rounds)
    product = precise_matmul(b, x, transpose(b, weights))
    return b.cast(add(b, product, b.precise(bias)) if bias else product, x.dtype)


def _block_order(groups: Value, block_size: int) -> Value | None:
    """The order of the features that makes each group a block, if the groups are known and even."""
    if (known := groups.array) is None:
        return None
    order = np.argsort(known, kind="stable")
    is_even = np.array_equal(known[order], np.arange(known.size) // block_size)
    return Value.constant(order) if is_even else None


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index outside the table gives zeros."""
    if block_size < 1:
        raise BadValueError(f"`block_size` must be positive, not {block_size}")
    if zero_points and zero_points.dtype != data.dtype:
        raise BadTypeError(f"the zero points must hold {data.dtype}, not {zero_points.dtype}")
    if data.dtype == UINT8:
        width, count = fixed([x.shape[x.axis(-1)] for x in (data, scales)], "a packed axis")
        data = unpacked(b, data, bits, width * 8 // bits)
        if zero_points:
            shape = [*scales.shape[:-1], *wide([-(-count * bits // 8)])]
            zero_points = unpacked(b, b.conform(zero_points, shape), bits, count)
        zero_points = zero_points or b.scalar(1 << bits - 1, UINT8)
    table = dequantize(b, data, scales, zero_points, quantize_axis, block_size=block_size)
    axis, indices = data.axis(gather_axis), b.cast(indices, INT64)
    extent = Value.tracked(data.shape[axis])
    is_inside = b.map(
        "inside", lambda i, n: tir.op.all(-n <= i, i < n), indices, extent, dtype=BOOL
    )
    rows = gather(b, table, where(b, is_inside, indices, b.scalar(0, INT64)), axis)
    is_inside = b.reshape(is_inside, [*indices.shape, *[ONE] * (data.rank - 1 - axis)])
    return where(b, is_inside, rows, b.scalar(0, rows.dtype))


_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_CODEBOOKS = [*_FP4, *-_FP4], _NF4
"""What bitsandbytes' sixteen codes stand for, by `quant_type`."""


@converts("MatMulBnb4", domain=MICROSOFT)
def codebook_matmul(
    b: Builder,
    x: Value,
    packed: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The codes are not evenly spaced, so weights become floats. A byte's high half is first."""
    _require_blocks(packed, K, N, block_size)

    def decode(codes: te.Tensor, scales: te.Tensor, codebook: te.Tensor) -> te.Tensor:
        def element(i: Index) -> PrimExpr:
            place = i[0] * K + i[1]
            code = codes(place // 2).astype(INT64) >> (1 - place % 2) * 4 & 15
            return (codebook(code) * precise(scales(place // block_size))).astype(x.dtype)

        return te.tabulate(wide([N, K]), element, "decoded")

    codes = _shaped(b, packed, "B", -(-N * K // 2))
    scales = _shaped(b, finite(absmax), "absmax", -(-N * K // block_size))
    codebook = Value.constant(np.array(_CODEBOOKS[quant_type], np.float32))
    weights = b.kernel(decode, codes, scales, codebook)
    return matmul(b, x, transpose(b, weights) if transB else weights)
