"""Dot products of the short integers that two int32 words hold, which are added to a third word.

A word's first integer is in its lowest bits. Each is one instruction on some processors, and has
the same value on all.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from functools import reduce
from typing import TypeVar

from treadle.dtype import INT32, DataType
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite
from treadle.tir.builtin import CallEffectKind, intrinsic, lanewise
from treadle.tir.expr import Call, PrimExpr
from treadle.tir.op import bitwise_or

N = TypeVar("N", bound=Node)


class Dot(Enum):
    U8_S8 = "u8_s8"
    S8_S8 = "s8_s8"
    U8_U8 = "u8_u8"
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

    @property
    def operands(self) -> tuple[DataType, DataType]:
        """The types of the two words' integers."""
        first, second = (_TYPES[name] for name in self.value.split("_")[:2])
        return first, second

    @classmethod
    def taking(cls, first: DataType, second: DataType) -> Dot | None:
        """The one that is exact for all integers of these types."""
        exact = cls.U8_S8, cls.S8_S8, cls.U8_U8, cls.S16_S16
        return next((dot for dot in exact if dot.operands == (first, second)), None)

    def formula(self, total: PrimExpr, a: PrimExpr, b: PrimExpr) -> PrimExpr:
        """The same value, by plain arithmetic."""
        firsts, seconds = map(_parts, (a, b), self.operands)
        seconds = seconds[1::2] if self is Dot.S16_S8 else seconds
        products = [x * y for x, y in zip(firsts, seconds, strict=True)]
        if self is not Dot.HALVES:
            return sum(products, total)
        halves = zip(_parts(total, _TYPES["s16"]), products[::2], products[1::2], strict=True)
        return word_of([_cast(half + x + y, "int16") for half, x, y in halves])


def without_dots(root: N) -> N:
    """For a back end that has no instructions for them."""

    def change(node: Node) -> Node | None:
        return dot.formula(*node.args) if isinstance(node, Call) and (dot := Dot.of(node)) else None

    return rewrite(root, change)  # type: ignore[no-any-return]


def word_of(parts: Sequence[PrimExpr]) -> PrimExpr:
    """The int32 that holds four integers of 8 bits, or two of 16."""
    bits = parts[0].dtype.bits
    fields = (_cast(_cast(x, f"uint{bits}"), INT32) << k * bits for k, x in enumerate(parts))
    return reduce(bitwise_or, fields)


def _parts(word: PrimExpr, dtype: DataType) -> list[PrimExpr]:
    return [_cast(_cast(word >> k, dtype), INT32) for k in range(0, INT32.bits, dtype.bits)]


def _cast(value: PrimExpr, dtype: DataType | str) -> PrimExpr:
    return value.astype(DataType(dtype).with_lanes(value.dtype.lanes))


MATRIX_DOT = intrinsic("matrix_dot_s8_s8", CallEffectKind.Pure)
"""Of three vectors that are 2 by 2 matrices of words: `total[i, j]` gains `S8_S8` of the two words
`a[i]` with the two words `b[j]`."""

_U8 = DataType("uint8")
_TYPES = {"u4": _U8, "u8": _U8, "s8": DataType("int8"), "s16": DataType("int16")}
_BY_OP: dict[object, Dot] = {dot.op: dot for dot in Dot}
