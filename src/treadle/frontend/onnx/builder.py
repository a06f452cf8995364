"""What converters build with: values, Relax calls, and checks on sizes.

A model computes its shapes with the same operators as its data. So the elements of a small integer
tensor are *tracked*, as expressions over the model's sizes, for as long as they are known. Such a
tensor enters the function only if a kernel reads it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import relax, tir
from treadle.arith import Facts
from treadle.dtype import BOOL, INT32, INT64, DataType
from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.ir.span import Span
from treadle.relax import op
from treadle.runtime.tensor import Tensor
from treadle.te.topi.shapes import ONE, Shape, is_constant, normalize_axes, normalize_axis, shown
from treadle.tir import IntImm, PrimExpr

TRACKED_SIZE = 64
"""The most elements that a tracked tensor has: enough for two pads on each of 32 axes."""


@dataclass(eq=False)
class Value:
    """A tensor of the model. It has an `expr`, tracked `elements`, or both."""

    shape: Shape
    dtype: DataType
    expr: relax.Expr | None = None
    elements: NDArray[Any] | None = None

    @classmethod
    def of(cls, expr: relax.Expr) -> Value:
        info = expr.struct_info
        if not isinstance(info, relax.TensorStructInfo) or info.extents is None:
            raise UnsupportedError(f"the shape of the result is not known: it is {info}")
        return cls(info.extents, info.dtype, expr)

    @classmethod
    def tracked(cls, elements: Any, dtype: DataType = INT64) -> Value:
        """A tensor of these expressions, which come as an array, a list or just one."""
        array = np.asarray(elements, object)
        return cls([tir.index(n) for n in array.shape], dtype, elements=array)

    @classmethod
    def constant(cls, array: NDArray[Any]) -> Value:
        dtype = DataType(array.dtype)
        if not is_trackable(array.shape, dtype):
            return cls.of(relax.Constant(Tensor(array)))
        elements = [IntImm(dtype, number) for number in array.ravel().tolist()]
        return cls.tracked(np.array(elements, object).reshape(array.shape), dtype)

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


Integers: TypeAlias = Value | Sequence[int]
"""A list of integers, which is an input or an attribute according to the opset."""


def is_static(sizes: Iterable[PrimExpr | int]) -> bool:
    return all(isinstance(size, IntImm | int) for size in sizes)


def is_trackable(shape: Sequence[Any], dtype: DataType) -> bool:
    if dtype not in (INT64, INT32, BOOL) or not is_static(shape):
        return False
    return math.prod(max(int(extent), 1) for extent in shape) <= TRACKED_SIZE


def normal_axes(axes: Integers, rank: int) -> list[int]:
    return normalize_axes(constant_integers(axes, "the axes"), rank)


def symbolic_integers(values: Integers, role: str) -> list[PrimExpr]:
    """Integers that may depend on the model's sizes, but not on its data."""
    if not isinstance(values, Value):
        return [tir.index(value) for value in values]
    if not values.dtype.is_int:
        raise BadTypeError(f"{role} must be of an integer type, not {values.dtype}")
    if values.elements is not None:
        return [element.astype(INT64) for element in values.elements.flat]
    if values.array is None:
        raise UnsupportedError(f"{role} may depend on constants and shapes, but not on data")
    return [tir.index(number) for number in values.array.flat]


def constant_integers(values: Integers, role: str) -> list[int]:
    known = symbolic_integers(values, role)
    if not is_static(known):
        raise UnsupportedError(f"{role} must be constant, not {shown(known)}")
    return [element.value for element in known if isinstance(element, IntImm)]


class Builder:
    """Adds bindings to the open dataflow block, on behalf of one node after another."""

    def __init__(self, blocks: relax.BlockBuilder) -> None:
        self._blocks = blocks
        self.facts = Facts()
        self.span: Span | None = None
        self.output_count = 1
        """How many outputs the current node names."""

    # Calls

    def call(self, build: Callable[..., relax.Expr], *args: Any, **attributes: Any) -> Value:
        """Apply a Relax operator. Each `Value` among the arguments stands for its expression."""
        return self.bind(build(*map(self._argument, args), **attributes))

    def bind(self, expr: relax.Expr) -> Value:
        return Value.of(self._blocks.emit(expr.replace(span=self.span)))

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list) and arg and isinstance(arg[0], Value):
            return relax.Tuple([self.expr(value) for value in arg])
        return self.expr(arg) if isinstance(arg, Value) else arg

    def expr(self, value: Value) -> relax.Expr:
        """The expression that a kernel reads a value through."""
        if value.expr is None:
            assert value.elements is not None
            if (array := value.array) is not None:
                value.expr = relax.Constant(Tensor(array))
            else:
                sizes = relax.ShapeExpr([element.astype(INT64) for element in value.elements.flat])
                flat = self.call(op.shape_to_tensor, sizes)
                value.expr = self.expr(self.cast(self.reshape(flat, value.shape), value.dtype))
        return value.expr

    def scalar(self, number: float, dtype: DataType) -> Value:
        return Value.constant(np.array(number, dtype.numpy))

    def elementwise(
        self,
        build: Callable[..., relax.Expr],
        on_sizes: Callable[..., PrimExpr] | None,
        *operands: Value,
    ) -> Value:
        """Apply an operator with broadcasting; by `on_sizes`, if the operands are tracked."""
        shape = self.broadcast([operand.shape for operand in operands])
        tracked = [operand.elements for operand in operands if operand.elements is not None]
        if on_sizes and len(tracked) == len(operands) and is_trackable(shape, INT64):
            elements = [self.simplify(on_sizes(*each)) for each in np.broadcast(*tracked)]
            if elements:
                array = np.array(elements, object).reshape(np.broadcast(*tracked).shape)
                return Value.tracked(array, elements[0].dtype)
        return self.call(build, *(self.broadcastable(operand, shape) for operand in operands))

    def cast(self, value: Value, dtype: DataType) -> Value:
        if value.dtype == dtype:
            return value
        on_sizes = (lambda x: x.astype(dtype)) if is_trackable((), dtype) else None
        return self.elementwise(lambda x: op.astype(x, dtype), on_sizes, value)

    def reshape(self, value: Value, shape: Shape) -> Value:
        """The same elements in a shape that is known to hold them."""
        if value.elements is not None and is_trackable(shape, value.dtype):
            return Value.tracked(value.elements.reshape(shape), value.dtype)
        if len(shape) == value.rank and all(map(self.facts.equal, shape, value.shape)):
            return value
        return self.call(op.reshape, value, relax.ShapeExpr(shape))

    # Sizes

    def simplify(self, size: PrimExpr) -> PrimExpr:
        return size if size.is_atom else self.facts.simplify(size)

    def nonnegative(self, size: PrimExpr, role: str) -> PrimExpr:
        """A size that must not be negative. It is checked at run time if that cannot be proved."""
        if self.facts.prove(size >= 0):
            return self.simplify(size)
        if self.facts.prove(size < 0):
            raise BadValueError(f"{role} cannot be negative, but is {shown(self.simplify(size))}")
        clamped = self.simplify(tir.op.maximum(size, 0))
        self.require_equal(self.simplify(size), clamped)
        return clamped

    def require_equal(self, size: PrimExpr, expected: PrimExpr) -> None:
        if not self.facts.equal(size, expected):
            self._check(relax.ShapeExpr([size]), relax.ShapeStructInfo([expected]))

    def conform(self, value: Value, shape: Shape) -> Value:
        """A value that must have this shape. It is checked at run time if that cannot be proved."""
        if len(shape) == value.rank:
            pairs = zip(value.shape, shape, strict=True)
            doubts = [(own, other) for own, other in pairs if not self.facts.equal(own, other)]
            if not doubts:
                return value
            if not any(self.facts.prove(tir.NE(*pair)) for pair in doubts):
                info = relax.TensorStructInfo(shape, value.dtype)
                return Value.of(self._check(self.expr(value), info))
        raise BadValueError(f"expected the shape {shown(shape)}, but got {shown(value.shape)}")

    def _check(self, expr: relax.Expr, info: relax.StructInfo) -> relax.Var:
        checked = relax.DataflowVar("checked", info)
        binding = relax.MatchCast(checked, expr, info)
        self._blocks.emit_normalized(binding.replace(span=self.span))
        return checked

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """The shape that these broadcast to. A symbolic extent never stretches, even at 1."""
        columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=ONE)
        result = []
        for column in columns:
            extents = [extent for extent in column if not is_constant(extent, 1)]
            if len({extent.value for extent in extents if isinstance(extent, IntImm)}) > 1:
                listed = " and ".join(map(shown, shapes))
                raise BadValueError(f"the shapes {listed} do not broadcast together")
            result.append(plainest(extents or [ONE]))
        return result[::-1]

    def broadcastable(self, value: Value, shape: Shape) -> Value:
        """A value that must broadcast to this shape."""
        if value.rank > len(shape):
            raise BadValueError(f"{shown(value.shape)} does not broadcast to {shown(shape)}")
        pairs = zip(value.shape, shape[len(shape) - value.rank :], strict=True)
        return self.conform(
            value, [own if is_constant(own, 1) else extent for own, extent in pairs]
        )


def plainest(extents: Sequence[PrimExpr]) -> PrimExpr:
    """Of extents that have to be equal, the one to go on with: a constant, or else a variable."""
    return min(extents, key=lambda n: (not isinstance(n, IntImm), not isinstance(n, tir.Var)))
