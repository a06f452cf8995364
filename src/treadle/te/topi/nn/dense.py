"""Layers that are made of matrix products."""

from __future__ import annotations

from treadle.errors import BadValueError
from treadle.te.tensor import Tensor
from treadle.te.topi import linear_algebra, shapes
from treadle.te.topi.elementwise import add
from treadle.te.topi.shapes import Shape
from treadle.te.topi.transform import reshape
from treadle.tir import PrimExpr


def matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    product = linear_algebra.matmul(tensor_a, tensor_b, transpose_a, transpose_b, out_dtype)
    return product if bias is None else add(product, bias)


def dense(
    data: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: str | None = None
) -> Tensor:
    return matmul(data, weight, bias, out_dtype, transpose_b=True)


def batch_matmul(
    tensor_a: Tensor,
    tensor_b: Tensor,
    oshape: object = None,
    out_dtype: str | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Tensor:
    """The operands give the shape of the result, so `oshape` is not needed."""
    return matmul(tensor_a, tensor_b, None, out_dtype, transpose_a, transpose_b)


def flatten(data: Tensor) -> Tensor:
    """Merge every axis but the first."""
    return reshape(data, flattened_shape(data.shape))


def flattened_shape(shape: Shape) -> list[PrimExpr]:
    if not shape:
        raise BadValueError("`data` must have at least 1 axis, not 0")
    return [shape[0], shapes.size(shape[1:])]
