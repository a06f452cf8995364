"""Code for the dot products of words: the processor's instruction, or the nearest that it has."""

from __future__ import annotations

from typing import NamedTuple

from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.codegen.llvm.types import constant, register_type, vector_of
from treadle.dtype import INT32, DataType
from treadle.tir.dots import Dot


class _Instruction(NamedTuple):
    feature: str
    """Empty if every x86-64 has it."""
    lanes: int
    name: str
    operand_bits: int
    sum_bits: int = 0
    """Of its results, if it does not add them to a total itself."""


def _vnni(name: str) -> list[_Instruction]:
    """LLVM 20 takes their operands as whole words, which later versions accept too."""
    features = {"avx512vnni": (16, 8, 4), "avxvnni": (8, 4)}
    return [
        _Instruction(feature, lanes, f"x86.avx512.{name}.{32 * lanes}", 32)
        for feature, widths in features.items()
        for lanes in widths
    ]


_INSTRUCTIONS = {
    Dot.U8_S8: [
        *_vnni("vpdpbusd"),
        _Instruction("i8mm", 4, "aarch64.neon.usdot.v4i32.v16i8", 8),
    ],
    Dot.S8_S8: [_Instruction("dotprod", 4, "aarch64.neon.sdot.v4i32.v16i8", 8)],
    Dot.U8_U8: [_Instruction("dotprod", 4, "aarch64.neon.udot.v4i32.v16i8", 8)],
    Dot.HALVES: [
        _Instruction("avx512bw", 16, "x86.avx512.pmaddubs.w.512", 8, 16),
        _Instruction("avx2", 8, "x86.avx2.pmadd.ub.sw", 8, 16),
        _Instruction("ssse3", 4, "x86.ssse3.pmadd.ub.sw.128", 8, 16),
    ],
    Dot.S16_S16: [
        *_vnni("vpdpwssd"),
        _Instruction("avx512bw", 16, "x86.avx512.pmaddw.d.512", 16, 32),
        _Instruction("avx2", 8, "x86.avx2.pmadd.wd", 16, 32),
        _Instruction("", 4, "x86.sse2.pmadd.wd", 16, 32),
    ],
}
_SMMLA = _Instruction("i8mm", 4, "aarch64.neon.smmla.v4i32.v16i8", 8)


def emit_dot(
    out: FunctionBuilder, dot: Dot, dtype: DataType, total: Value, a: Value, b: Value
) -> Value:
    return _Words(out, dtype).dot(dot, total, a, b)


def emit_matrix_dot(
    out: FunctionBuilder, dtype: DataType, total: Value, a: Value, b: Value
) -> Value:
    words, kind = _Words(out, dtype), register_type(dtype)
    if _SMMLA.feature in out.module.cpu.features:
        return words.call(_SMMLA, total, a, b)
    for k in range(2):
        rows, columns = [k, k, k + 2, k + 2], [k, k + 2, k, k + 2]
        total = words.dot(
            Dot.S8_S8, total, out.shuffled(a, kind, rows), out.shuffled(b, kind, columns)
        )
    return total


class _Words:
    """Arithmetic on the parts of words. Every value is of the words' type."""

    def __init__(self, out: FunctionBuilder, dtype: DataType) -> None:
        self._out, self._dtype, self._kind = out, dtype, register_type(dtype)

    def dot(self, dot: Dot, total: Value, a: Value, b: Value) -> Value:
        if self._dtype.lanes > self._out.module.cpu.lanes(INT32) and self._dtype.lanes % 2 == 0:
            return self._by_halves(dot, total, a, b)
        if instruction := self._instruction(dot):
            return self.call(instruction, total, a, b)
        if dot in (Dot.PAIRS, Dot.NIBBLES):
            if self._instruction(Dot.U8_S8) or not self._instruction(Dot.HALVES):
                return self.dot(Dot.U8_S8, total, a, b)
            pairs = self.dot(Dot.HALVES, constant(0, self._dtype), a, b)
            return self.dot(Dot.S16_S16, total, pairs, constant(0x10001, self._dtype))
        if dot is Dot.S16_S8:
            return self.dot(Dot.S16_S16, total, a, self._parts(b, 16)[1])
        bits = 32 if dot is Dot.S16_S16 else 16
        first, second = (dtype.is_signed for dtype in dot.operands)
        for x, y in zip(self._parts(a, bits, first), self._parts(b, bits, second), strict=True):
            if dot in (Dot.U8_S8, Dot.S8_S8, Dot.U8_U8):
                total = self.dot(Dot.S16_S16, total, x, y)
            else:
                total = self._each("add", bits, total, self._each("mul", bits, x, y))
        return total

    def _by_halves(self, dot: Dot, *operands: Value) -> Value:
        """Of vectors that are longer than a register."""
        out, lanes = self._out, self._dtype.lanes
        half = _Words(out, self._dtype.with_lanes(lanes // 2))
        low, high = (
            half.dot(dot, *(out.shuffled(x, self._kind, picks) for x in operands))
            for picks in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return out.shuffled(low, half._kind, range(lanes), high)

    def _instruction(self, dot: Dot) -> _Instruction | None:
        cpu = self._out.module.cpu
        for row in _INSTRUCTIONS.get(dot, ()):
            is_there = row.feature in cpu.features if row.feature else cpu.is_x86
            if is_there and row.lanes == self._dtype.lanes:
                return row
        return None

    def call(self, instruction: _Instruction, total: Value, *operands: Value) -> Value:
        out, name, bits = self._out, f"@llvm.{instruction.name}", instruction.sum_bits
        typed = [self._as(instruction.operand_bits, x) for x in operands]
        if not bits:
            return out.call(name, self._kind, [(self._kind, total), *typed], pure=True)
        sums = out.call(name, self._type(bits), typed, pure=True)
        return self._each("add", bits, total, self._words(bits, sums))

    def _parts(self, words: Value, bits: int, is_signed: bool = True) -> tuple[Value, Value]:
        """The low and the high half of each integer of so many bits, each widened to that."""
        half = constant(bits // 2 * (0x10001 if bits == 16 else 1), self._dtype)
        raised, shift = self._each("shl", bits, words, half), "ashr" if is_signed else "lshr"
        return self._each(shift, bits, raised, half), self._each(shift, bits, words, half)

    def _each(self, opcode: str, bits: int, a: Value, b: Value) -> Value:
        (kind, x), (_, y) = self._as(bits, a), self._as(bits, b)
        return self._words(bits, self._out.pure(f"{opcode} {kind} {x}, {y}"))

    def _type(self, bits: int) -> str:
        return vector_of(f"i{bits}", self._dtype.lanes * 32 // bits)

    def _as(self, bits: int, words: Value) -> tuple[str, Value]:
        return self._type(bits), self._out.convert("bitcast", words, self._kind, self._type(bits))

    def _words(self, bits: int, value: Value) -> Value:
        return self._out.convert("bitcast", value, self._type(bits), self._kind)
