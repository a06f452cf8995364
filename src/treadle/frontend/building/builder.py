"""What converters build with: Relax calls and kernels, applied to values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import relax, te, tir
from treadle.dtype import FLOAT32, INT64, DataType
from treadle.errors import BadValueError
from treadle.frontend.building.constants import evaluated
from treadle.frontend.building.sizes import Sizes
from treadle.frontend.building.values import Value, is_brief, is_trackable
from treadle.relax import op
from treadle.runtime.tensor import Tensor
from treadle.te.topi import elementwise
from treadle.te.topi.shapes import ONE, Shape, equal, is_constant, shown, size
from treadle.tir import PrimExpr


def precise_dtype(dtype: DataType) -> DataType:
    """The type that formulas of several steps work in."""
    return FLOAT32 if dtype.is_float and dtype.bits < FLOAT32.bits else dtype


class Builder(Sizes):
    """Adds bindings to the open dataflow block, on behalf of one node after another."""

    outputs: Sequence[str] = ()
    """The names of the current node's outputs. One that is omitted is empty."""
    keeps_state = False
    """If so, slices stay operators, so that a write through one can be traced to the state."""

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    # Calls

    def call(self, build: Callable[..., relax.Expr], *args: Any, **attributes: Any) -> Value:
        """Apply a Relax operator. Each `Value` among the arguments stands for its expression."""
        return Value.of(self.emit(build(*map(self._argument, args), **attributes)))

    def kernel(self, compute: Callable[..., te.Tensor], *args: Any) -> Value:
        """Apply a function of `te` tensors. Any symbolic size that it uses must be an argument."""
        return Value.of(self._traced(compute, args))

    def kernels(self, compute: Callable[..., Sequence[te.Tensor]], *args: Any) -> list[Value]:
        """As `kernel`, for a function with several results."""
        return [Value.of(field) for field in self.fields(self._traced(compute, args))]

    def _traced(self, compute: Callable[..., Any], args: Sequence[Any]) -> relax.Var:
        name, operands = compute.__name__.strip("_"), map(self._argument, args)
        return self.emit(self.blocks.call_te(compute, *operands, primfunc_name_hint=name))

    def emit(self, expr: relax.Expr) -> relax.Var:
        return self.blocks.emit(expr.replace(span=self.span))

    def fields(self, whole: relax.Var) -> list[relax.Var]:
        """The results of a call, however many it has."""
        if not isinstance(info := whole.struct_info, relax.TupleStructInfo):
            return [whole]
        return [self.emit(relax.TupleGetItem(whole, i)) for i in range(len(info.fields))]

    def shaped(self, expr: relax.Expr, shape: Sequence[PrimExpr | None]) -> Value:
        """A tensor whose shape Relax cannot tell. Each None is an extent that depends on data."""
        assert isinstance(expr.struct_info, relax.TensorStructInfo)
        extents = [self.fresh() if extent is None else extent for extent in shape]
        return Value.of(self.match(expr, relax.TensorStructInfo(extents, expr.struct_info.dtype)))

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

    # Constants

    def scalar(self, number: float, dtype: DataType) -> Value:
        return Value.constant(np.array(number, dtype.numpy))

    def known(self, value: Value) -> NDArray[Any] | None:
        """The contents of a small tensor, if they follow from the model's constants alone."""
        if value.elements is None and isinstance(value.expr, relax.Var):
            value.expr = evaluated(self.blocks, value.expr) or value.expr
        return value.array

    # Elements

    def elementwise(
        self,
        build: Callable[..., relax.Expr],
        on_sizes: Callable[..., PrimExpr] | None,
        *operands: Value,
    ) -> Value:
        """Apply an operator with broadcasting; by `on_sizes`, if the operands are tracked."""
        shape = self.broadcast([operand.shape for operand in operands])
        tracked = [operand.elements for operand in operands if operand.elements is not None]
        is_tracked = len(tracked) == len(operands) and all(map(is_brief, tracked))
        if on_sizes and is_tracked and is_trackable(shape, INT64):
            elements = [self.element(on_sizes(*each)) for each in np.broadcast(*tracked)]
            if elements:
                array = np.array(elements, object).reshape(np.broadcast(*tracked).shape)
                return Value.tracked(array, elements[0].dtype)
        return self.call(build, *(self.broadcastable(operand, shape) for operand in operands))

    def map(
        self,
        name: str,
        formula: Callable[..., PrimExpr],
        *operands: Value,
        dtype: DataType | None = None,
    ) -> Value:
        """Apply a formula with broadcasting. It sees short floats as float32.

        The result has the dtype of the first operand, unless `dtype` is given.
        """

        def element(*elements: PrimExpr) -> PrimExpr:
            return formula(*map(elementwise.precise, elements)).astype(dtype or operands[0].dtype)

        def compute(*tensors: te.Tensor) -> te.Tensor:
            result: te.Tensor = elementwise.broadcast(element, name, *tensors)
            return result

        compute.__name__ = name
        shape = self.broadcast([operand.shape for operand in operands])
        return self.kernel(compute, *(self.broadcastable(operand, shape) for operand in operands))

    def cast(self, value: Value, dtype: DataType) -> Value:
        if value.dtype == dtype:
            return value
        on_sizes = (lambda x: x.astype(dtype)) if is_trackable((), dtype) else None
        result = self.elementwise(lambda x: op.astype(x, dtype), on_sizes, value)
        if dtype.is_float and value.elements is not None:
            result.cast_from = value
        return result

    def precise(self, value: Value) -> Value:
        return self.cast(value, precise_dtype(value.dtype))

    # Shapes

    def reshape(self, value: Value, shape: Shape) -> Value:
        """The same elements in a shape that is known to hold them."""
        if value.elements is not None and is_trackable(shape, value.dtype):
            return Value.tracked(value.elements.reshape(shape), value.dtype)
        if len(shape) == value.rank and all(map(self.facts.equal, shape, value.shape)):
            return value
        return self.call(op.reshape, value, relax.ShapeExpr(shape))

    def single(self, value: Value, role: str) -> Value:
        """The one element of a tensor, with no axes."""
        self.require_equal(size(value.shape), ONE, f"the number of elements in {role}")
        return self.reshape(value, [])

    def conform(self, value: Value, shape: Shape) -> Value:
        """A value that must have this shape. It is checked at run time if that cannot be proved."""
        if len(shape) == value.rank:
            pairs = zip(value.shape, shape, strict=True)
            # Relax's operators do not know what `facts` has assumed, so they need the match too.
            doubts = [(own, other) for own, other in pairs if not equal(own, other)]
            if not doubts:
                return value
            if not any(self.facts.prove(tir.NE(*pair)) for pair in doubts):
                for pair in doubts:
                    self.note_equal(*pair)
                return self.shaped(self.expr(value), shape)
        raise BadValueError(f"expected the shape {shown(shape)}, but got {shown(value.shape)}")

    def broadcastable(self, value: Value, shape: Shape) -> Value:
        """A value that must broadcast to this shape, with extents that plainly do."""
        if value.rank > len(shape):
            raise BadValueError(f"{shown(value.shape)} does not broadcast to {shown(shape)}")
        before, after = [], []
        for own, extent in zip(value.shape, shape[len(shape) - value.rank :], strict=True):
            after.append(own if is_constant(own, 1) else extent)
            before.append(own if self.may_expand(own, extent) else after[-1])
            if before[-1] is not after[-1]:
                self.require_broadcast(own, extent)
        value = self.conform(value, before)
        if all(a is b for a, b in zip(before, after, strict=True)):
            return value
        return self.call(op.broadcast_to, value, relax.ShapeExpr(after))

    def expand(self, value: Value, shape: Shape) -> Value:
        """A value broadcast to this shape."""
        value = self.broadcastable(value, shape)
        if value.elements is not None and is_trackable(shape, value.dtype):
            extents = [int(extent) for extent in shape]  # type: ignore[call-overload]
            return Value.tracked(np.broadcast_to(value.elements, extents), value.dtype)
        if value.rank == len(shape) and all(map(self.facts.equal, value.shape, shape)):
            return value
        return self.call(op.broadcast_to, value, relax.ShapeExpr(shape))
