"""Cheaper ways to dequantise a few bits of a packed integer, which give the very same floats."""

from __future__ import annotations

from dataclasses import dataclass

from treadle import tir
from treadle.dtype import FLOAT32, INT32, DataType
from treadle.ir.expr import Op
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite, walk
from treadle.kernels.contraction import Factor
from treadle.kernels.definition import Point
from treadle.kernels.shuffles import run_of
from treadle.te.procedure import Procedure
from treadle.tir import PrimExpr, Var, builtin

_AND = Op.get("tir.bitwise_and")
_EXACT = 256
"""Every 16-bit float holds the integers under this."""
_FEWEST_LANES = 16
"""Processors with shorter vectors may have no instruction that picks their lanes."""


def _field(node: Node) -> tuple[PrimExpr, int] | None:
    """For `bits & mask`, with a mask of the lowest few bits: those two."""
    match node:
        case tir.Call(args=[bits, tir.IntImm(value=mask)]) if node.op is _AND:
            return (bits, mask) if 0 < mask < _EXACT and not mask & mask + 1 else None
    return None


def without_idle_rounding(value: PrimExpr) -> PrimExpr:
    """In `(float16(field) - 7) * scale`, only the product can be inexact."""

    def change(node: Node) -> Node | None:
        match node:
            case tir.Mul(a=tir.Sub(a=tir.Cast(value=x), b=tir.FloatImm(value=zero)), b=scale):
                if node.dtype.bits == 16 and _field(x) and zero in range(_EXACT):
                    real = (x.astype(FLOAT32) - zero) * scale.astype(FLOAT32)
                    return real.astype(node.dtype)
        return None

    return rewrite(value, change)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Codebook:
    """A factor that is a function of one `field` of bits, and the same one for a group of terms.

    A vector holds that function's value for every code, and the fields pick from its lanes.
    """

    factor: Factor
    field: PrimExpr
    lanes: int
    words: int
    """Neighbouring lanes take their fields from so many words in turn. A broadcast spreads those,
    where terms in their own order would need a shuffle for each column."""

    @classmethod
    def of(cls, factor: Factor, lanes: int, rows: int, columns: int) -> Codebook | None:
        """For a tile of dot products."""
        fields = {x: found[1] for x in walk(factor.value) if (found := _field(x))}
        last = factor.side.stage.reduced[-1]

        def is_grouped(node: Node) -> bool:
            return isinstance(node, PrimExpr) and factor.terms_in(node) % lanes == 0

        moving = [x for x in fields if last in set(walk(x, enter=lambda x: not is_grouped(x)))]
        if len(moving) != 1 or fields[field := moving[0]] >= lanes or lanes < _FEWEST_LANES:
            return None
        assert isinstance(field, PrimExpr)
        rest = walk(factor.value, enter=lambda x: x is not field and not is_grouped(x))
        words = lanes // factor.packing if rows < columns and lanes % factor.packing == 0 else 1
        return None if last in set(rest) else cls(factor, field, lanes, words)

    def _term(self, lane: PrimExpr) -> PrimExpr:
        return lane % self.words * (self.lanes // self.words) + lane // self.words

    def reordered(self, vector: PrimExpr) -> PrimExpr:
        """Neighbouring terms of the other factor, in the order of this one's lanes."""
        return tir.Shuffle([vector], [self._term(tir.const(lane)) for lane in range(self.lanes)])

    def vector(self, code: Procedure, point: Point, dtype: DataType) -> PrimExpr:
        """Along the depth, from a point that is a multiple of the lanes along it."""
        stage, entry, found = self.factor.side.stage, Var("entry", INT32), _field(self.field)
        assert found is not None
        (bits, mask), last = found, stage.reduced[-1]
        step = (entry & mask).astype(self.field.dtype)
        value = rewrite(self.factor.value, before=lambda x: step if x is self.field else None)
        table, codes = (code.scratch("codebook", x, self.lanes) for x in (dtype, INT32))
        with code.loop(self.lanes, "vectorize") as lane:
            entries = tir.substitute(stage.at(point, value), {entry: lane.astype(INT32)})
            table[lane] = entries.astype(dtype)
            codes[lane] = stage.at({**point, last: point[last] + self._term(lane)}, bits).astype(
                INT32
            )
        whole = run_of(0, self.lanes)
        return tir.Call(dtype.with_lanes(self.lanes), builtin.PERMUTE, [table[whole], codes[whole]])
