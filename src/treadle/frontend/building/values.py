"""The values of a model, as converters see them.

A model computes its shapes with the same operators as its data. So the elements of a small integer
tensor are *tracked*, as expressions over the model's sizes, for as long as they are known. Such a
tensor enters the function only if a kernel reads it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import relax, tir
from treadle.arith.wrapping import unprotected
from treadle.dtype import BOOL, INT32, INT64, DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir import limits
from treadle.ir.span import SourceName, Span
from treadle.ir.traversal import walk
from treadle.runtime.tensor import Tensor
from treadle.te.topi.shapes import Shape, normalize_axis, shown
from treadle.tir import IntImm, PrimExpr

TRACKED_SIZE = 64
"""The most elements that a tracked tensor has: enough for two pads on each of 32 axes."""
_LONGEST_FORMULA = 100
"""In nodes. Arithmetic on a longer one is left to a kernel: a product may square its length."""


@dataclass(eq=False)
class Value:
    """A tensor of the model. It has an `expr`, tracked `elements`, or both."""

    shape: Shape
    dtype: DataType
    expr: relax.Expr | None = None
    elements: NDArray[Any] | None = None
    parts: Sequence[Value] = ()
    """The vectors that this one joins. Some may be known at import though the whole is not."""
    cast_from: Value | None = None
    """The tracked integers that these floats were made of."""

    @classmethod
    def of(cls, expr: relax.Expr) -> Value:
        info = expr.struct_info
        if not isinstance(info, relax.TensorStructInfo) or info.extents is None:
            raise UnsupportedError(f"the shape of the result is not known: it is {info}")
        limits.RANK.check(info.ndim, "a tensor")
        return cls(info.extents, info.dtype, expr)

    @classmethod
    def tracked(cls, elements: Any, dtype: DataType = INT64) -> Value:
        """A tensor of these expressions, which come as an array, a list or just one."""
        array = np.asarray(elements, object)
        return cls([tir.index(n) for n in array.shape], dtype, elements=array)

    @classmethod
    def constant(cls, array: NDArray[Any], name: str | None = None) -> Value:
        """A weight keeps its name as its span."""
        dtype = DataType(array.dtype)
        if not is_trackable(array.shape, dtype):
            return cls.of(
                relax.Constant(Tensor(array), span=Span(SourceName(name)) if name else None)
            )
        elements = [IntImm(dtype, number) for number in array.ravel().tolist()]
        return cls.tracked(np.array(elements, object).reshape(array.shape), dtype)

    def holding(self, array: NDArray[Any]) -> Value:
        """This weight in another form, under the same name."""
        return Value.of(relax.Constant(Tensor(array), span=self.expr.span if self.expr else None))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def array(self) -> NDArray[Any] | None:
        """The contents, if they are constant."""
        if self.elements is not None and is_static(self.elements.flat):
            numbers = [element.value for element in self.elements.flat]
            return np.array(numbers, self.dtype.numpy).reshape(self.elements.shape)
        return self.expr.data.array if isinstance(self.expr, relax.Constant) else None

    def axis(self, axis: int) -> int:
        return normalize_axis(axis, self.rank)

    def extents(self, rank: int, role: str) -> Shape:
        """The shape, which must have this rank."""
        if self.rank != rank:
            raise BadValueError(f"{role} must have {rank} axes, not the shape {shown(self.shape)}")
        return self.shape


@dataclass(frozen=True)
class Tensors:
    """One of ONNX's sequences. Its length is known at import."""

    values: Sequence[Value]


Item: TypeAlias = Value | Tensors | None
"""What a name stands for. An optional is its content, or None."""


def is_static(sizes: Iterable[PrimExpr | int]) -> bool:
    return all(isinstance(size, IntImm | int) for size in sizes)


def static(sizes: Sequence[PrimExpr]) -> list[int] | None:
    """The sizes as numbers, if all are constant."""
    numbers = [size.value for size in sizes if isinstance(size, IntImm)]
    return numbers if len(numbers) == len(sizes) else None


def fixed(sizes: Sequence[PrimExpr], role: str) -> list[int]:
    """The sizes as numbers. They must be constant."""
    if (numbers := static(sizes)) is None:
        raise UnsupportedError(f"{role} must be fixed, not {shown(sizes)}")
    return numbers


def is_trackable(shape: Sequence[Any], dtype: DataType) -> bool:
    if dtype not in (INT64, INT32, BOOL) or not is_static(shape):
        return False
    return math.prod(max(int(extent), 1) for extent in shape) <= TRACKED_SIZE


def is_brief(elements: NDArray[Any]) -> bool:
    return all(x.is_atom or len(list(walk(x))) <= _LONGEST_FORMULA for x in elements.flat)


def may_wrap(value: Value) -> bool:
    """Whether a tensor's integers might differ from what they are as sizes."""
    return value.elements is None or any(unprotected(x) is not x for x in value.elements.flat)
