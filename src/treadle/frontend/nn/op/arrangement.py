"""Making tensors, and moving their elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from treadle import relax, tir
from treadle.dtype import DataType
from treadle.frontend.nn.op.arithmetic import Operand, as_operand
from treadle.frontend.nn.tensor import Tensor, emit, unwrap, wrap_nested
from treadle.relax import op

Shape: TypeAlias = Sequence[int | tir.PrimExpr]


def full(shape: Shape, fill_value: Operand, dtype: str = "float32", name: str = "full") -> Tensor:
    return emit(op.full(shape, as_operand(fill_value, DataType(dtype)), dtype), name)


def zeros(shape: Shape, dtype: str = "float32", name: str = "zeros") -> Tensor:
    return emit(op.zeros(shape, dtype), name)


def ones(shape: Shape, dtype: str = "float32", name: str = "ones") -> Tensor:
    return emit(op.ones(shape, dtype), name)


def empty(shape: Shape, dtype: str = "float32", name: str = "empty") -> Tensor:
    """A tensor whose elements are not set."""
    return emit(op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0), name)


def arange(
    start: tir.ExprLike,
    end: tir.ExprLike | None = None,
    step: tir.ExprLike = 1,
    dtype: str | None = "float32",
    name: str = "arange",
) -> Tensor:
    return emit(op.arange(start, end, step, dtype), name)


def triu(x: Tensor, diagonal: int = 0, name: str = "triu") -> Tensor:
    return emit(op.triu(unwrap(x), diagonal), name)


def reshape(x: Tensor, shape: Shape, name: str = "reshape") -> Tensor:
    return emit(op.reshape(unwrap(x), shape), name)


def broadcast_to(x: Tensor, shape: Shape, name: str = "broadcast_to") -> Tensor:
    return emit(op.broadcast_to(unwrap(x), shape), name)


def squeeze(x: Tensor, axis: int = -1, name: str = "squeeze") -> Tensor:
    return emit(op.squeeze(unwrap(x), axis), name)


def unsqueeze(x: Tensor, dim: int, name: str = "unsqueeze") -> Tensor:
    return emit(op.expand_dims(unwrap(x), dim), name)


def permute_dims(x: Tensor, axes: Sequence[int] | None = None, name: str | None = None) -> Tensor:
    """By default, the axes are reversed. A `linear` layer's weight is renamed a `matmul`'s."""
    own = getattr(unwrap(x), "name_hint", "")
    usual = own.replace("linear", "matmul") if "linear" in own else "permute_dims"
    return emit(op.permute_dims(unwrap(x), axes), name or usual)


def permute(x: Tensor, axes: Sequence[int] | None, name: str = "permute") -> Tensor:
    return permute_dims(x, axes, name)


def repeat(x: Tensor, repeats: int, axis: int | None = None, name: str = "repeat") -> Tensor:
    return emit(op.repeat(unwrap(x), repeats, axis), name)


def concat(x: Sequence[Tensor], dim: int, name: str = "concat") -> Tensor:
    return emit(op.concat(unwrap(x), dim), name)


def split(
    ary: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0, name: str = "split"
) -> tuple[Tensor, ...]:
    parts = wrap_nested(op.split(unwrap(ary), indices_or_sections, axis), name)
    return parts if isinstance(parts, tuple) else (parts,)


def chunk(x: Tensor, chunks: int, dim: int = 0, name: str = "chunk") -> tuple[Tensor, ...]:
    return split(x, chunks, dim, name)


def take(x: Tensor, indices: Tensor, axis: int | None = None, name: str = "take") -> Tensor:
    return emit(op.take(unwrap(x), unwrap(indices), axis), name)


def pad(
    x: Tensor, pad: Sequence[int], mode: str = "constant", value: float = 0.0, name: str = "pad"
) -> Tensor:
    """`pad` has the widths before and after the first axis, then the second, and so on."""
    return emit(op.nn.pad(unwrap(x), pad, mode, value), name)


def sort(x: Tensor, axis: int = -1, descending: bool = False, name: str = "sort") -> Tensor:
    return emit(op.sort(unwrap(x), axis, descending), name)


def argsort(
    data: Tensor,
    axis: int = -1,
    descending: bool = False,
    dtype: str = "int32",
    name: str = "argsort",
) -> Tensor:
    return emit(op.argsort(unwrap(data), axis, descending, dtype), name)


def topk(
    data: Tensor,
    k: int = 1,
    axis: int = -1,
    ret_type: str = "both",
    largest: bool = True,
    dtype: str = "int32",
    name: str = "topk",
) -> Any:
    """The values, the indices or "both", as a pair."""
    return wrap_nested(op.topk(unwrap(data), k, axis, ret_type, largest, dtype), name)
