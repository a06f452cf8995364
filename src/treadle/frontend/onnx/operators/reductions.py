"""Operators that sum or compare along axes: products of matrices, statistics, normalisations."""

from __future__ import annotations

from collections.abc import Callable

from treadle import relax
from treadle.dtype import FLOAT32
from treadle.errors import BadValueError, UnsupportedError
from treadle.frontend.onnx.builder import Builder, Integers, Value, normal_axes, plainest
from treadle.frontend.onnx.operators.elementwise import add, divide, multiply, subtract
from treadle.frontend.onnx.operators.shapes import flatten, stretched, transpose
from treadle.frontend.onnx.reading import read_dtype
from treadle.frontend.onnx.registry import converts
from treadle.relax import op
from treadle.te.topi.shapes import ONE, shown


@converts("MatMul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    if x.rank == 0 or y.rank == 0:
        raise BadValueError(f"cannot multiply {shown(x.shape)} by {shown(y.shape)}")
    *_, inner = y.shape[:-1] or y.shape
    depth = plainest([x.shape[-1], inner])
    batch = b.broadcast([x.shape[:-2], y.shape[:-2]])
    x = b.conform(x, [*x.shape[:-1], depth])
    y = b.conform(y, [*y.shape[:-2], depth, *y.shape[1:][-1:]])
    x, y = (b.broadcastable(v, [*batch, *v.shape[-2:]]) for v in (x, y))
    return b.call(op.matmul, x, y)


@converts("Gemm", since=7)
def gemm(
    b: Builder,
    x: Value,
    y: Value,
    bias: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if y.rank != 2:
        raise BadValueError(f"B must be a matrix, but has the shape {shown(y.shape)}")
    if transA and x.rank > 1:
        x = transpose(b, x, [*range(x.rank - 2), -1, -2])
    product = _scaled(b, matmul(b, x, transpose(b, y) if transB else y), alpha)
    if bias is None or beta == 0:
        return product
    return add(b, product, _scaled(b, b.broadcastable(bias, product.shape), beta))


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    if not (x.dtype.is_float or factor.is_integer()):
        raise UnsupportedError(f"scaling {x.dtype} by {factor} is not supported")
    return x if factor == 1 else multiply(b, x, b.scalar(factor, x.dtype))


def _statistic(op_type: str, build: Callable[..., relax.Expr]) -> None:
    @converts(op_type)
    def convert(
        b: Builder,
        data: Value,
        axes: Integers | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        reduced = normal_axes(axes or [], data.rank)
        if not reduced and not noop_with_empty_axes:
            reduced = list(range(data.rank))
        return b.call(build, data, reduced, bool(keepdims)) if reduced else data


_statistic("ReduceMax", op.max)
_statistic("ReduceMean", op.mean)
_statistic("ReduceMin", op.min)
_statistic("ReduceProd", op.prod)
_statistic("ReduceSum", op.sum)


def _softmax(op_type: str, build: Callable[..., relax.Expr]) -> None:
    @converts(op_type, since=13)
    def along_axis(b: Builder, data: Value, axis: int = -1) -> Value:
        return b.call(build, data, data.axis(axis))

    @converts(op_type)
    def from_axis_on(b: Builder, data: Value, axis: int = 1) -> Value:
        if data.axis(axis) == data.rank - 1:
            return along_axis(b, data)
        return b.reshape(along_axis(b, flatten(b, data, axis)), data.shape)


_softmax("Softmax", op.nn.softmax)
_softmax("LogSoftmax", op.nn.log_softmax)


@converts("LayerNormalization")
def layer_norm(
    b: Builder,
    data: Value,
    scale: Value,
    bias: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if read_dtype(stash_type) != FLOAT32:
        raise UnsupportedError(f"statistics of type {read_dtype(stash_type)} are not supported")
    axes = list(range(data.axis(axis), data.rank))
    row = data.shape[axes[0] :]

    def over_row(value: Value) -> Value:
        return stretched(b, value, row)

    zero, one = b.scalar(0, data.dtype), b.scalar(1, data.dtype)
    bias = bias or zero
    if max(scale.rank, bias.rank) <= len(row):
        return b.call(op.nn.layer_norm, data, over_row(scale), over_row(bias), axes, epsilon)
    # The scale or the bias may vary from row to row, which the operator cannot express.
    normal = b.call(op.nn.layer_norm, data, over_row(one), over_row(zero), axes, epsilon)
    scale, bias = (b.broadcastable(value, data.shape) for value in (scale, bias))
    return add(b, multiply(b, normal, scale), bias)


def per_channel(b: Builder, vector: Value, data: Value) -> Value:
    """A vector with one element for each channel of `data`, shaped to broadcast against it."""
    channels = data.shape[data.axis(1)]
    return b.reshape(b.conform(vector, [channels]), [channels, *[ONE] * (data.rank - 2)])


@converts("BatchNormalization", since=9)
def batch_norm(
    b: Builder,
    data: Value,
    *vectors: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    """`momentum` concerns only training, which older opsets ask for by naming more outputs."""
    if training_mode or b.output_count > 1:
        raise UnsupportedError("training mode is not supported")
    scale, bias, mean, variance = (per_channel(b, b.cast(v, data.dtype), data) for v in vectors)
    deviation = b.call(op.sqrt, add(b, variance, b.scalar(epsilon, data.dtype)))
    return add(b, multiply(b, subtract(b, data, mean), divide(b, scale, deviation)), bias)
