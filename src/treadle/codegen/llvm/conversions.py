"""Casts, and the passage of a value between its forms in a register and in memory.

The 16-bit floats need no support from the processor or the C library.
"""

from __future__ import annotations

from treadle.codegen.llvm.builder import Value
from treadle.codegen.llvm.instructions import Instructions
from treadle.codegen.llvm.types import (
    constant,
    is_narrow_float,
    mangled,
    memory_type,
    register_type,
    vector_of,
)
from treadle.dtype import BOOL, FLOAT32, DataType

_WORD = DataType("uint32")
_REBIAS = 127 - 15
"""What a float's exponent field has more than a float16's of the same value."""


class Conversions(Instructions):
    def cast(self, value: Value, source: DataType, target: DataType) -> Value:
        """A float too large for an integer type saturates, and NaN becomes zero."""
        old, new = register_type(source), register_type(target)
        if target.is_bool:
            return self.compare("ne", source, value, constant(0, source))
        if source.is_handle or target.is_handle:
            return self.convert("ptrtoint" if source.is_handle else "inttoptr", value, old, new)
        if source.scalar == "float64" and target.scalar == "float16":
            return self.rounded(self._to_odd(value, source), target)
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
        if self._is_native(dtype):
            half = vector_of("half", dtype.lanes)
            return self.convert(
                "bitcast", self.convert("fptrunc", value, register, half), half, memory
            )
        word = _WORD.with_lanes(dtype.lanes)
        encode = self._float16_bits if dtype.scalar == "float16" else self._bfloat16_bits
        return self.convert("trunc", encode(value, word), register_type(word), memory)

    def loaded(self, value: Value, dtype: DataType) -> Value:
        """From a value's form in memory to its form in a register."""
        register, memory = register_type(dtype), memory_type(dtype)
        if dtype.is_bool:
            return self.pure(f"icmp ne {memory} {value}, zeroinitializer")
        if not is_narrow_float(dtype):
            return self.convert("trunc", value, memory, register)
        if self._is_native(dtype):
            half = vector_of("half", dtype.lanes)
            return self.convert(
                "fpext", self.convert("bitcast", value, memory, half), half, register
            )
        word = _WORD.with_lanes(dtype.lanes)
        bits = self.convert("zext", value, memory, register_type(word))
        if dtype.scalar == "float16":
            return self._float16_value(bits, word)
        return self._as_float(self._with("shl", word, bits, 16), word)

    def _is_native(self, dtype: DataType) -> bool:
        cpu = self.module.cpu
        return dtype.scalar == "float16" and (not cpu.is_x86 or "f16c" in cpu.features)

    # Floats as their bits, which are of the type `word`

    def _with(self, opcode: str, dtype: DataType, value: Value, number: float) -> Value:
        return self.plain(opcode, dtype, value, constant(number, dtype))

    def _as_float(self, bits: Value, word: DataType) -> Value:
        return self.convert("bitcast", bits, register_type(word), vector_of("float", word.lanes))

    def _as_bits(self, value: Value, word: DataType) -> Value:
        return self.convert("bitcast", value, vector_of("float", word.lanes), register_type(word))

    def _dropping(self, count: int, bits: Value, word: DataType) -> Value:
        """Shift out the lowest bits, rounding to the nearest and a tie to even."""
        odd = self._with("and", word, self._with("lshr", word, bits, count), 1)
        nearest = self.plain("add", word, self._with("add", word, bits, (1 << count - 1) - 1), odd)
        return self._with("lshr", word, nearest, count)

    def _unless_nan(self, value: Value, word: DataType, bits: Value, nan: int) -> Value:
        is_nan = self.plain("fcmp uno", FLOAT32.with_lanes(word.lanes), value, value)
        return self.select(is_nan, word, constant(nan, word), bits)

    def _bfloat16_bits(self, value: Value, word: DataType) -> Value:
        nearest = self._dropping(16, self._as_bits(value, word), word)
        return self._unless_nan(value, word, nearest, 0x7FC0)

    def _float16_bits(self, value: Value, word: DataType) -> Value:
        real, bits = FLOAT32.with_lanes(word.lanes), self._as_bits(value, word)
        size = self._with("and", word, bits, 0x7FFFFFFF)
        normal = self._dropping(13, self._with("sub", word, size, _REBIAS << 23), word)
        normal = self.intrinsic("umin", word, normal, constant(0x7C00, word))
        # The floats just above a half are as far apart as the subnormals, so the sum rounds.
        raised = self._as_bits(self._with("fadd", real, self._as_float(size, word), 0.5), word)
        is_small = self._with("icmp ult", word, size, _REBIAS + 1 << 23)
        size = self.select(is_small, word, self._with("and", word, raised, 0x7FF), normal)
        sign = self._with("and", word, self._with("lshr", word, bits, 16), 0x8000)
        return self._unless_nan(value, word, self.plain("or", word, size, sign), 0x7E00)

    def _float16_value(self, bits: Value, word: DataType) -> Value:
        real, size = FLOAT32.with_lanes(word.lanes), self._with("and", word, bits, 0x7FFF)
        moved = self._with("shl", word, size, 13)
        count = self.convert("sitofp", size, register_type(word), register_type(real))
        subnormal = self._as_bits(self._with("fmul", real, count, 2.0**-24), word)
        normal = self._with("add", word, moved, _REBIAS << 23)
        finite = self.select(self._with("icmp ult", word, size, 0x400), word, subnormal, normal)
        special = self._with("or", word, moved, 0x7F800000)
        size = self.select(self._with("icmp ult", word, size, 0x7C00), word, finite, special)
        sign = self._with("shl", word, self._with("and", word, bits, 0x8000), 16)
        return self._as_float(self.plain("or", word, size, sign), word)

    def _to_odd(self, value: Value, source: DataType) -> Value:
        """A double as the float next to it whose last bit is set, which is safe to round again."""
        word, test = _WORD.with_lanes(source.lanes), BOOL.with_lanes(source.lanes)
        double, single = register_type(source), vector_of("float", source.lanes)
        nearest = self.convert("fptrunc", value, double, single)
        back = self.convert("fpext", nearest, single, double)
        sizes = [self.intrinsic("fabs", source, x) for x in (back, value)]
        overshot, inexact = (
            self.cast(self.plain(f"fcmp {relation}", source, *sizes), test, word)
            for relation in ("ogt", "one")
        )
        truncated = self.plain("sub", word, self._as_bits(nearest, word), overshot)
        return self._as_float(self.plain("or", word, truncated, inexact), word)
