"""Single instructions on scalars and vectors, by dtype."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.codegen.llvm.types import (
    constant,
    literal_vector,
    mangled,
    register_type,
    vector_of,
)
from treadle.dtype import BOOL, DataType

_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Instructions(FunctionBuilder):
    def plain(self, opcode: str, dtype: DataType, a: Value, b: Value) -> Value:
        if isinstance(a, int) and isinstance(b, int) and opcode in _FOLDS:
            return constant(_FOLDS[opcode](a, b), dtype)
        if b == 0 and opcode in ("add", "sub"):
            return a
        return self.pure(f"{opcode} {register_type(dtype)} {a}, {b}")

    def select(
        self, condition: Value, dtype: DataType, a: Value, b: Value, lanes: int | None = None
    ) -> Value:
        """`lanes` is that of the condition, if it has fewer than the values."""
        kind, test = register_type(dtype), vector_of("i1", lanes or dtype.lanes)
        return self.pure(f"select {test} {condition}, {kind} {a}, {kind} {b}")

    def intrinsic(self, name: str, dtype: DataType, *operands: Value) -> Value:
        """Call an LLVM intrinsic whose operands and result are all of one type."""
        kind = register_type(dtype)
        return self.call(f"@llvm.{name}.{mangled(kind)}", kind, [(kind, x) for x in operands], True)

    def broadcast(self, value: Value, dtype: DataType) -> Value:
        """A scalar in each lane of the vector type `dtype`."""
        kind, element = register_type(dtype), register_type(dtype.scalar)
        if not str(value).startswith("%"):
            return f"splat ({element} {value})"
        first = self.pure(f"insertelement {kind} poison, {element} {value}, i32 0")
        mask = vector_of("i32", dtype.lanes)
        return self.pure(f"shufflevector {kind} {first}, {kind} poison, {mask} zeroinitializer")

    def lane(self, vector: Value, dtype: DataType, position: int) -> Value:
        if dtype.lanes == 1:
            return vector
        return self.pure(f"extractelement {register_type(dtype)} {vector}, i32 {position}")

    def shuffled(self, vector: Value, kind: str, picks: Sequence[int]) -> Value:
        order = f"{vector_of('i32', len(picks))} {literal_vector('i32', picks)}"
        return self.pure(f"shufflevector {kind} {vector}, {kind} poison, {order}")

    def across_lanes(self, operation: str, dtype: DataType, vector: Value) -> Value:
        """Combine the lanes with one of LLVM's integer reductions."""
        if dtype.lanes == 1:
            return vector
        kind, element = register_type(dtype), register_type(dtype.scalar)
        name = f"@llvm.vector.reduce.{operation}.{mangled(kind)}"
        return self.call(name, element, [(kind, vector)], pure=True)

    def from_lanes(self, values: list[Value], dtype: DataType) -> Value:
        if dtype.lanes == 1:
            return values[0]
        vector: Value = "poison"
        kind, element = register_type(dtype), register_type(dtype.scalar)
        for position, value in enumerate(values):
            vector = self.pure(f"insertelement {kind} {vector}, {element} {value}, i32 {position}")
        return vector

    def compare(self, relation: str, dtype: DataType, a: Value, b: Value) -> Value:
        """`relation` is eq, ne, lt, le, gt or ge. Only `ne` holds of NaN."""
        if isinstance(a, int) and isinstance(b, int) and dtype.is_signed:
            return constant(getattr(operator, relation)(a, b), BOOL)
        if dtype.is_float:
            opcode = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if dtype.is_signed else "u"
            opcode = f"icmp {sign}{relation}"
        return self.plain(opcode, dtype, a, b)

    def convert(self, opcode: str, value: Value, source: str, target: str) -> Value:
        return value if source == target else self.pure(f"{opcode} {source} {value} to {target}")
