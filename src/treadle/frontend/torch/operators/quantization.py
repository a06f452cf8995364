"""The quantisation operators of ATen, `quantized_decomposed` and torchao.

They differ in which elements share a scale. So each says that as torchao does, by a block size for
each axis, and two functions do the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, TypeAlias

import numpy as np
import torch

from treadle import relax, tir
from treadle.dtype import FLOAT32, FLOAT64, INT32, DataType
from treadle.errors import UnsupportedError
from treadle.frontend.building import quantization
from treadle.frontend.building.arithmetic import add, divide, maximum, minimum, multiply
from treadle.frontend.building.arrangement import quotient, reshaped, transpose
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.products import matmul
from treadle.frontend.building.quantization import center, finite, is_single, spread
from treadle.frontend.building.values import Value, fixed
from treadle.frontend.torch.numbers import as_tensor
from treadle.frontend.torch.operators.elementwise import promoted
from treadle.frontend.torch.registry import Convert, Operand, Size, converts
from treadle.passes.peephole import name_of
from treadle.te.topi.shapes import ONE, is_constant, replaced, size
from treadle.tir import PrimExpr

_Blocks: TypeAlias = Sequence[int | None]
"""How many positions of each axis share a scale. None stands for all of them."""
_Limit: TypeAlias = Value | int


def decomposed(names: str) -> Callable[[Convert], Convert]:
    return converts(" ".join(f"quantized_decomposed::{name}" for name in names.split()))


def _per_channel(x: Value, axis: int) -> _Blocks:
    return [1 if own == x.axis(axis) else None for own in range(x.rank)]


def _per_group(x: Value, group_size: int | None = None) -> _Blocks:
    """A token is a group, and so is a row that is shorter than one."""
    is_whole = not group_size or getattr(x.shape[-1], "value", inf) <= group_size
    return [*[1] * (x.rank - 1), None if is_whole else group_size]


def integers_for(first: int, last: int) -> DataType:
    """The narrowest type that holds a range."""
    holders = map(DataType, ("uint8", "int8", "int16", "uint16"))
    return next((t for t in holders if t.limits[0] <= first and last <= t.limits[1]), INT32)


def limits_of(dtype: torch.dtype, first: int | None, last: int | None) -> list[int]:
    """torchao's limits default to those of the type, which may have any number of bits."""
    if dtype.is_floating_point:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    least, greatest = DataType(str(dtype).removeprefix("torch.")).limits
    return [least if first is None else first, greatest if last is None else last]


def affine_blocks(b: Builder, x: Value, block_size: Sequence[Size]) -> _Blocks:
    pairs = zip(map(tir.index, block_size), x.shape, strict=True)
    return [
        None if b.facts.equal(n, whole) and not is_constant(n, 1) else fixed([n], "a block")[0]
        for n, whole in pairs
    ]


def block_counts(b: Builder, x: Value, blocks: _Blocks) -> list[PrimExpr]:
    pairs = zip(x.shape, blocks, strict=True)
    return [quotient(b, n, block, "an axis in blocks") if block else ONE for n, block in pairs]


def _table(b: Builder, parameter: Value, x: Value, blocks: _Blocks, kept: int = -1) -> Value:
    """A scale or a zero point that broadcasts to `x`, but for the blocks of one axis."""
    if is_single(parameter):
        return b.reshape(parameter, [])
    table = reshaped(b, parameter, block_counts(b, x, blocks))
    for axis, block in enumerate(blocks):
        if block and axis != kept:
            table = spread(b, table, axis, x.shape[axis], block)
    return table


def _narrowest(b: Builder, zero: Value | None, steps: DataType) -> Value:
    """PyTorch keeps zero points as int64 or floats, where an integer kernel wants bytes."""
    if zero is None or is_constant(size(zero.shape), 0):
        return b.scalar(0, steps)
    if (array := zero.array) is not None and steps.is_int:
        with np.errstate(invalid="ignore"):
            narrow = array.astype(steps.numpy)
        if np.array_equal(narrow, array):
            return Value.constant(narrow if narrow.any() else np.zeros((), steps.numpy))
    cast = b.blocks.lookup_binding(zero.expr) if isinstance(zero.expr, relax.Var) else None
    if isinstance(cast, relax.Call) and name_of(cast) == "astype":
        source = Value.of(cast.args[0])
        if source.dtype == steps and zero.dtype.bits > max(steps.bits, 16):
            return source
    if zero.dtype == steps:
        return zero
    return b.cast(zero, INT32 if zero.dtype.is_int else FLOAT32)


def _quantize(
    b: Builder,
    x: Value,
    inverse: Value,
    zero: Value | None,
    blocks: _Blocks,
    limits: Sequence[_Limit],
    dtype: DataType,
    shifts_first: bool = False,
) -> Value:
    """`inverse` is the reciprocal of the scale. Some add the zero point before they round."""
    if not dtype.is_int:
        raise UnsupportedError(f"cannot quantise to {dtype}")
    real, zero = promoted(x, inverse), _table(b, _narrowest(b, zero, dtype), x, blocks)
    ratio = multiply(b, b.cast(x, real), b.cast(_table(b, inverse, x, blocks), real))
    if shifts_first:
        ratio, zero = add(b, ratio, b.cast(zero, real)), b.scalar(0, dtype)
    steps = quantization.rounded(b, ratio, zero, dtype)
    for hold, limit, own in zip((maximum, minimum), limits, dtype.limits, strict=True):
        if isinstance(limit, Value):
            steps = hold(b, steps, b.cast(b.single(limit, "a limit"), dtype))
        elif limit != own:
            steps = hold(b, steps, as_tensor(b, limit, dtype))
    return steps


def _inverse(b: Builder, scale: Value) -> Value:
    return divide(b, b.scalar(1, scale.dtype), finite(scale))


def _dequantize(
    b: Builder, steps: Value, scale: Value, zero: Value | None, blocks: _Blocks, dtype: DataType
) -> Value:
    scale = b.cast(finite(scale), FLOAT32) if scale.dtype is FLOAT64 else finite(scale)
    zero, counts = _narrowest(b, zero, steps.dtype), block_counts(b, steps, blocks)
    varying = [axis for axis, count in enumerate(counts) if not is_constant(count, 1)]
    if len(varying) < 2 and all(blocks[axis] == 1 for axis in varying):
        scale, zero = (reshaped(b, x, [size(x.shape)]) for x in (scale, zero))
        return quantization.dequantize(b, steps, scale, zero, max(varying, default=0), dtype)
    # One axis keeps its blocks, that with the longest. The tables are repeated along the others.
    pairs = enumerate(zip(blocks, steps.shape, strict=True))
    length, axis = max((block or getattr(n, "value", 1) or 1, axis) for axis, (block, n) in pairs)
    shape = replaced(steps.shape, axis, b.simplify(steps.shape[axis] // length))
    tables = (_table(b, x, steps, blocks, axis) for x in (scale, zero))
    scale, zero = (b.expand(x, shape) if x.rank else x for x in tables)
    return quantization.dequantize(b, steps, scale, zero, axis, dtype, length)


@decomposed("quantize_per_tensor quantize_per_tensor.tensor quantize_per_tensor.tensor2")
def quantize_per_tensor(
    b: Builder, x: Value, scale: Operand, zero: Operand, *limits: _Limit, dtype: DataType
) -> Value:
    inverse = b.single(_inverse(b, b.cast(_as_scale(b, scale), FLOAT64)), "the scale")
    return _quantize(b, b.precise(x), inverse, as_tensor(b, zero), [None] * x.rank, limits, dtype)


def _as_scale(b: Builder, scale: Operand) -> Value:
    return finite(scale if isinstance(scale, Value) else as_tensor(b, scale, FLOAT64))


@decomposed("dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_tensor.tensor2")
def dequantize_per_tensor(
    b: Builder, x: Value, scale: Operand, zero: Operand, *_: Any, out_dtype: Any, dtype: DataType
) -> Value:
    return _dequantize(b, x, _as_scale(b, scale), as_tensor(b, zero), [None] * x.rank, dtype)


@decomposed("quantize_per_channel")
def quantize_per_channel(
    b: Builder, x: Value, scales: Value, zeros: Value, axis: int, *limits: _Limit, dtype: DataType
) -> Value:
    blocks = _per_channel(x, axis)
    return _quantize(b, b.precise(x), _inverse(b, scales), zeros, blocks, limits, dtype)


@decomposed("dequantize_per_channel")
def dequantize_per_channel(
    b: Builder,
    x: Value,
    scales: Value,
    zeros: Value | None,
    axis: int,
    *_: Any,
    out_dtype: Any,
    dtype: DataType,
) -> Value:
    return _dequantize(b, x, scales, zeros, _per_channel(x, axis), dtype)


@decomposed("quantize_per_token quantize_per_channel_group")
def quantize_per_group(
    b: Builder,
    x: Value,
    scales: Value,
    zeros: Value,
    low: int,
    high: int,
    group_size: int | None = None,
    *,
    dtype: DataType,
) -> Value:
    blocks = _per_group(x, group_size)
    return _quantize(b, x, _inverse(b, scales), zeros, blocks, [low, high], dtype, True)


@decomposed("dequantize_per_token dequantize_per_channel_group")
def dequantize_per_group(
    b: Builder, x: Value, scales: Value, zeros: Value | None, *rest: Any, dtype: DataType
) -> Value:
    """The limits follow, then any size of a group, and then the result's dtype."""
    return _dequantize(b, x, scales, zeros, _per_group(x, *rest[2:-1]), dtype)


@converts("torchao::quantize_affine")
def quantize_affine(
    b: Builder,
    x: Value,
    block_size: Sequence[Size],
    scale: Value,
    zero: Value | None,
    output_dtype: torch.dtype,
    low: int | None,
    high: int | None,
    *,
    dtype: DataType,
) -> Value:
    blocks, limits = affine_blocks(b, x, block_size), limits_of(output_dtype, low, high)
    return _quantize(b, x, _inverse(b, scale), zero, blocks, limits, dtype)


@converts("torchao::dequantize_affine")
def dequantize_affine(
    b: Builder,
    x: Value,
    block_size: Sequence[Size],
    scale: Value,
    zero: Value | None,
    *_: Any,
    dtype: DataType,
) -> Value:
    return _dequantize(b, x, scale, zero, affine_blocks(b, x, block_size), dtype)


def _fake(b: Builder, x: Value, scale: Value, zero: Value, blocks: _Blocks, *limits: int) -> Value:
    dtype, scale = integers_for(*limits), b.cast(finite(scale), FLOAT32)
    is_real = zero.dtype.is_float
    steps = _quantize(b, b.precise(x), _inverse(b, scale), zero, blocks, limits, dtype, is_real)
    return _dequantize(b, steps, scale, zero, blocks, x.dtype)


@converts("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams")
def fake_per_tensor(b: Builder, x: Value, scale: Operand, zero: Operand, *limits: int) -> Value:
    return _fake(b, x, _as_scale(b, scale), as_tensor(b, zero), [None] * x.rank, *limits)


@converts("fake_quantize_per_channel_affine quantized_decomposed::fake_quant_per_channel")
def fake_per_channel(
    b: Builder, x: Value, scales: Value, zeros: Value, axis: int, *limits: int
) -> Value:
    return _fake(b, x, scales, zeros, _per_channel(x, axis), *limits)


converts("_int_mm")(lambda b, x, y: matmul(b, center(b, x), center(b, y)))


@converts("_weight_int8pack_mm")
def int8_weight_product(b: Builder, x: Value, weight: Value, scales: Value) -> Value:
    return matmul(b, x, transpose(b, quantization.dequantize(b, weight, scales, None, 0, x.dtype)))
