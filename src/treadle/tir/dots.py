"""Dot products of the short integers that two int32 words hold, which are added to a third word.

A word's first integer is in its lowest bits. Each is one instruction on some processors, and has
the same value on all.
"""

from __future__ import annotations

from enum import Enum

from treadle.tir.builtin import lanewise
from treadle.tir.expr import Call, PrimExpr


class Dot(Enum):
    U8_S8 = "u8_s8"
    S8_S8 = "s8_s8"
    PAIRS = "u8_s8_pairs"
    """`U8_S8`, where the first two products' sum fits an int16, and so does the last two's."""
    NIBBLES = "u4_s8"
    """`U8_S8`, where the unsigned bytes are under 16."""
    HALVES = "u8_s8_halves"
    """The two sums of `PAIRS`, each added to an int16 of the total."""
    S16_S16 = "s16_s16"
    S16_S8 = "s16_s8"
    """`S16_S16`, with the high byte of each of the second word's halves."""

    def __init__(self, name: str) -> None:
        self.op = lanewise(f"dot_{name}")

    @property
    def terms(self) -> int:
        return 2 if self in (Dot.S16_S16, Dot.S16_S8) else 4

    def __call__(self, total: PrimExpr, a: PrimExpr, b: PrimExpr) -> PrimExpr:
        return Call(total.dtype, self.op, [total, a, b])

    @classmethod
    def of(cls, expr: PrimExpr) -> Dot | None:
        return _BY_OP.get(expr.op) if isinstance(expr, Call) else None


_BY_OP: dict[object, Dot] = {dot.op: dot for dot in Dot}
