"""Functions of elements, reductions and products. A `name` is that of the result's variable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np

from treadle import relax, tir
from treadle.dtype import DataType
from treadle.errors import BadTypeError
from treadle.frontend.nn.tensor import Tensor, emit, unwrap
from treadle.relax import op

Operand: TypeAlias = "Tensor | float | tir.PrimExpr"


def as_operand(value: Operand, dtype: DataType) -> relax.Expr:
    """A tensor as it is; a number or a size in `dtype`."""
    if isinstance(value, tir.IntImm | tir.FloatImm):
        value = value.value
    if isinstance(value, tir.PrimExpr):
        return relax.PrimValue(value.astype(dtype))
    if not isinstance(value, int | float | np.number):
        return unwrap(value)
    if not (dtype.is_float or isinstance(value, Integral) or float(value).is_integer()):
        raise BadTypeError(f"{value} is no {dtype}; convert the tensor with astype")
    return relax.const(value if dtype.is_float else int(value), dtype)


def _operands(*values: Operand) -> list[relax.Expr]:
    """Numbers take the dtype of the tensor beside them."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        raise BadTypeError(f"one of the operands must be an nn.Tensor, but they are {values}")
    return [as_operand(value, tensors[0].dtype) for value in values]


def unary(build: Callable[..., relax.Call]) -> Callable[..., Tensor]:
    def apply(x: Tensor, name: str = build.__name__) -> Tensor:
        return emit(build(unwrap(x)), name)

    apply.__name__ = apply.__qualname__ = build.__name__
    return apply


def _binary(build: Callable[..., relax.Call], hint: str = "") -> Callable[..., Tensor]:
    def apply(a: Operand, b: Operand, name: str = hint or build.__name__) -> Tensor:
        return emit(build(*_operands(a, b)), name)

    apply.__name__ = apply.__qualname__ = build.__name__
    return apply


def _reduction(build: Callable[..., relax.Call]) -> Callable[..., Tensor]:
    def apply(
        x: Tensor,
        axis: int | Sequence[int] | None = None,
        keepdims: bool = False,
        name: str = build.__name__,
    ) -> Tensor:
        return emit(build(unwrap(x), axis, keepdims), name)

    apply.__name__ = apply.__qualname__ = build.__name__
    return apply


exp, log, sqrt, square = map(unary, [op.exp, op.log, op.sqrt, op.square])
floor, negative, sigmoid, tanh = map(unary, [op.floor, op.negative, op.sigmoid, op.tanh])
add, subtract, divide = map(_binary, [op.add, op.subtract, op.divide])
multiply = _binary(op.multiply, "mul")
maximum, minimum, equal, not_equal = map(_binary, [op.maximum, op.minimum, op.equal, op.not_equal])
less, less_equal = map(_binary, [op.less, op.less_equal])
greater, greater_equal = map(_binary, [op.greater, op.greater_equal])
sum, max, min = map(_reduction, [op.sum, op.max, op.min])


def astype(x: Tensor, dtype: str, name: str = "astype") -> Tensor:
    value = unwrap(x)
    return x if x.dtype == dtype else emit(op.astype(value, dtype), name)


def clip(x: Tensor, min: float, max: float, name: str = "clip") -> Tensor:
    return emit(op.clip(unwrap(x), min, max), name)


def where(condition: Tensor, x1: Operand, x2: Operand, name: str = "where") -> Tensor:
    return emit(op.where(unwrap(astype(condition, "bool")), *_operands(x1, x2)), name)


def matmul(a: Tensor, b: Tensor, out_dtype: str | None = None, name: str = "matmul") -> Tensor:
    return emit(op.matmul(unwrap(a), unwrap(b), out_dtype), name)


def cumsum(
    data: Tensor,
    axis: int | None = None,
    dtype: str | None = None,
    exclusive: bool | None = None,
    name: str = "cumsum",
) -> Tensor:
    return emit(op.cumsum(unwrap(data), axis, dtype, bool(exclusive)), name)


def ccl_allreduce(
    x: Tensor, op_type: str = "sum", in_group: bool = True, name: str = "ccl_allreduce"
) -> Tensor:
    return emit(op.ccl.allreduce(unwrap(x), op_type, in_group), name)


def ccl_allgather(x: Tensor, num_workers: int, name: str = "ccl_allgather") -> Tensor:
    return emit(op.ccl.allgather(unwrap(x), num_workers), name)


def ccl_broadcast_from_worker0(x: Tensor, name: str = "broadcast_from_worker") -> Tensor:
    return emit(op.ccl.broadcast_from_worker0(unwrap(x)), name)
