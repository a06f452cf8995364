"""The instructions for each operation on values. This is where the numeric contract is kept.

Float sums and products may fuse into FMAs and do nothing else that changes a value. No integer
operation traps or is undefined: they wrap, and a division by zero gives zero.
"""

from __future__ import annotations

import operator

from treadle import tir
from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.codegen.llvm.types import (
    constant,
    is_narrow_float,
    mangled,
    memory_type,
    register_type,
    vector_of,
)
from treadle.dtype import BOOL, DataType
from treadle.errors import UnsupportedError

_PLAIN: dict[type, str] = {
    tir.Add: "add",
    tir.Sub: "sub",
    tir.Mul: "mul",
    tir.And: "and",
    tir.Or: "or",
}
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Arithmetic(FunctionBuilder):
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
        vector, kind, element = "poison", register_type(dtype), register_type(dtype.scalar)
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

    def binary(self, kind: type, dtype: DataType, a: Value, b: Value) -> Value:
        """The operation of a node class, on operands of type `dtype`."""
        if issubclass(kind, tir.CmpExpr):
            return self.compare(kind.__name__.lower(), dtype, a, b)
        if dtype.is_float:
            return self.rounded(self._real(kind, dtype, a, b), dtype)
        if kind in _PLAIN:
            return self.plain(
                "or" if dtype.is_bool and kind is tir.Add else _PLAIN[kind], dtype, a, b
            )
        if kind in (tir.Min, tir.Max):
            return self.intrinsic(
                f"{'s' if dtype.is_signed else 'u'}{kind.__name__.lower()}", dtype, a, b
            )
        quotient = self._quotient(dtype, a, b, floors=kind in (tir.FloorDiv, tir.FloorMod))
        if kind in (tir.Div, tir.FloorDiv):
            return quotient
        return self.plain("sub", dtype, a, self.plain("mul", dtype, quotient, b))

    def _real(self, kind: type, dtype: DataType, a: Value, b: Value) -> Value:
        if kind in _PLAIN:
            return self.plain(f"f{_PLAIN[kind]} contract", dtype, a, b)
        if kind in (tir.Min, tir.Max):
            if _is_literal(a):
                a, b = b, a
            # This is one instruction on x86, and gives `a` if either is NaN.
            beats = self.compare("lt" if kind is tir.Min else "gt", dtype, b, a)
            best = self.select(beats, dtype, b, a)
            return self.select(self.plain("fcmp uno", dtype, b, b), dtype, b, best)
        if kind in (tir.Div, tir.FloorDiv):
            quotient = self.plain("fdiv", dtype, a, b)
            return quotient if kind is tir.Div else self.intrinsic("floor", dtype, quotient)
        remainder = self.plain("frem", dtype, a, b)
        if kind is tir.Mod:
            return remainder
        wrong_sign = self._opposes(dtype, remainder, b)
        return self.select(wrong_sign, dtype, self.plain("fadd", dtype, remainder, b), remainder)

    def _opposes(self, dtype: DataType, remainder: Value, divisor: Value) -> Value:
        """Whether a remainder is not zero, and differs in sign from the divisor."""
        zero, test = constant(0, dtype), BOOL.with_lanes(dtype.lanes)
        signs = [self.compare("lt", dtype, x, zero) for x in (remainder, divisor)]
        nonzero = self.compare("ne", dtype, remainder, zero)
        return self.plain("and", test, self.plain("xor", test, *signs), nonzero)

    def _quotient(self, dtype: DataType, a: Value, b: Value, floors: bool) -> Value:
        zero, one = constant(0, dtype), constant(1, dtype)
        if isinstance(b, int) and b > 0:
            if isinstance(a, int) and a >= 0:
                return a // b
            if not (floors and dtype.is_signed):
                return self.plain("sdiv" if dtype.is_signed else "udiv", dtype, a, b)
            if b.bit_count() == 1:
                return self.plain("ashr", dtype, a, b.bit_length() - 1)
            sign = self.plain("ashr", dtype, a, dtype.bits - 1)  # a // b is ~(~a / b) for a < 0
            return self.plain(
                "xor", dtype, self.plain("udiv", dtype, self.plain("xor", dtype, a, sign), b), sign
            )
        # Dividing magnitudes cannot overflow, and LLVM may hoist it out of a loop.
        sizes = [self.magnitude(dtype, x) for x in (a, b)]
        quotient = self.plain("udiv", dtype, sizes[0], self.intrinsic("umax", dtype, sizes[1], one))
        if dtype.is_signed:
            negative = self.compare("lt", dtype, self.plain("xor", dtype, a, b), zero)
            quotient = self.select(
                negative, dtype, self.plain("sub", dtype, zero, quotient), quotient
            )
            if floors:
                remainder = self.plain("sub", dtype, a, self.plain("mul", dtype, quotient, b))
                lower = self.plain("sub", dtype, quotient, one)
                quotient = self.select(self._opposes(dtype, remainder, b), dtype, lower, quotient)
        return self.select(self.compare("eq", dtype, b, zero), dtype, zero, quotient)

    def magnitude(self, dtype: DataType, a: Value) -> Value:
        negated = self.plain("sub", dtype, constant(0, dtype), a)
        return self.intrinsic("smax", dtype, a, negated) if dtype.is_signed else a

    # Conversions

    def convert(self, opcode: str, value: Value, source: str, target: str) -> Value:
        return value if source == target else self.pure(f"{opcode} {source} {value} to {target}")

    def cast(self, value: Value, source: DataType, target: DataType) -> Value:
        """A float too large for an integer type saturates, and NaN becomes zero."""
        old, new = register_type(source), register_type(target)
        if target.is_bool:
            return self.compare("ne", source, value, constant(0, source))
        if source.is_handle or target.is_handle:
            return self.convert("ptrtoint" if source.is_handle else "inttoptr", value, old, new)
        if target.is_float:
            widens = "fpext" if target.bits > source.bits else "fptrunc"
            opcode = widens if source.is_float else "sitofp" if source.is_signed else "uitofp"
            return self.rounded(self.convert(opcode, value, old, new), target)
        if source.is_float:
            name = (
                f"@llvm.fpto{'s' if target.is_signed else 'u'}i.sat.{mangled(new)}.{mangled(old)}"
            )
            return self.call(name, new, [(old, value)], pure=True)
        if isinstance(value, int) and (source.is_signed or value >= 0):
            return constant(value, target)
        widens = "sext" if source.is_signed else "zext"
        return self.convert("trunc" if target.bits < source.bits else widens, value, old, new)

    def rounded(self, value: Value, dtype: DataType) -> Value:
        """A 16-bit float is computed as a `float`, and rounded after each operation."""
        return self.loaded(self.stored(value, dtype), dtype) if is_narrow_float(dtype) else value

    def stored(self, value: Value, dtype: DataType) -> Value:
        """From a value's form in a register to its form in memory."""
        register, memory = register_type(dtype), memory_type(dtype)
        if not is_narrow_float(dtype):
            return self.convert("zext", value, register, memory)
        if dtype.scalar == "float16":
            half = self._half(dtype)
            return self.convert(
                "bitcast", self.convert("fptrunc", value, register, half), half, memory
            )
        word = DataType("uint32").with_lanes(dtype.lanes)
        bits = self.convert("bitcast", value, register, register_type(word))
        odd = self.plain(
            "and", word, self.plain("lshr", word, bits, constant(16, word)), constant(1, word)
        )
        nearest = self.plain(
            "add", word, self.plain("add", word, bits, constant(0x7FFF, word)), odd
        )
        is_nan = self.plain("fcmp uno", dtype, value, value)
        kept = self.select(is_nan, word, constant(0x7FC00000, word), nearest)
        return self.convert(
            "trunc", self.plain("lshr", word, kept, constant(16, word)), register_type(word), memory
        )

    def loaded(self, value: Value, dtype: DataType) -> Value:
        """From a value's form in memory to its form in a register."""
        register, memory = register_type(dtype), memory_type(dtype)
        if dtype.is_bool:
            return self.pure(f"icmp ne {memory} {value}, zeroinitializer")
        if not is_narrow_float(dtype):
            return value
        if dtype.scalar == "float16":
            half = self._half(dtype)
            return self.convert(
                "fpext", self.convert("bitcast", value, memory, half), half, register
            )
        word = DataType("uint32").with_lanes(dtype.lanes)
        wide = self.convert("zext", value, memory, register_type(word))
        return self.convert(
            "bitcast",
            self.plain("shl", word, wide, constant(16, word)),
            register_type(word),
            register,
        )

    def _half(self, dtype: DataType) -> str:
        if self.module.cpu.is_x86 and "f16c" not in self.module.cpu.features:
            raise UnsupportedError("float16 needs a processor with the F16C instructions")
        return vector_of("half", dtype.lanes)


def _is_literal(value: Value) -> bool:
    return not str(value).startswith("%")
