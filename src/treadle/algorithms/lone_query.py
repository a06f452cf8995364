"""Flash attention for one query, as in a step of decoding, which reads each key and value once.

Vectors run along the features. A task takes a few heads that share their keys, as the rows of its
register tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from treadle import tir
from treadle.algorithms.attention import Operands, TiledAttention
from treadle.dtype import FLOAT32
from treadle.kernels.definition import known
from treadle.kernels.microkernels import RegisterTile, Shape
from treadle.kernels.paged_attention import FIRST_PEAK, decay
from treadle.kernels.shuffles import lane_sums, run_of
from treadle.lowering.summation import carry
from treadle.te.procedure import Procedure
from treadle.te.topi import shapes
from treadle.te.topi.nn.scaled_attention import Mask
from treadle.tir import ExprLike, PrimExpr, op
from treadle.tir.ir_builder import BufferVar

_KEYS, _MOST_ROWS, _VECTORS = 64, 4, 2
_ZERO, _HIDDEN = tir.const(0, FLOAT32), tir.const(-math.inf, FLOAT32)


def heads_together(heads: PrimExpr, groups: PrimExpr) -> int:
    """How many heads of the query one task takes."""
    sharing = known(heads // op.maximum(groups, 1)) or 1
    return max(n for n in range(1, _MOST_ROWS + 1) if sharing % n == 0)


class LoneQueryTask:
    """Writes the code for `rows` heads `at` (batch, which such heads, query)."""

    def __init__(
        self,
        attention: TiledAttention,
        code: Procedure,
        operands: Operands,
        at: Sequence[PrimExpr],
        rows: int,
    ) -> None:
        self.attention, self.code, self.rows, self.lanes = attention, code, rows, attention.lanes
        query, key, value, self.bias, _ = operands
        self.query, self.key, self.value = query, key, value
        (_, _, heads, self.depth), (_, self.keys, groups, _) = query.shape, key.shape
        self.batch, self.head, self.position = at[0], code.named("head", at[1] * rows), at[2]
        self.group = code.named("group", self.head // (heads // groups))
        mask = Mask(attention.causal_mask, attention.window_size)
        low, high = operands.seen(mask, self.position, self.position)
        self.low, self.high = code.named("low", low), code.named("high", high)
        self.features, width = value.shape[3], _VECTORS * self.lanes
        self.room = op.ceildiv(self.features, width) * width
        """A row of `sums` has the weighted values, and from here on a vector of the weights."""
        self.sums, self.carried = (self._scratch("sums", self.room + self.lanes) for _ in range(2))
        self.scores = self._scratch("scores", _KEYS)
        self.peak, self.kept = self._scratch("peak"), self._scratch("kept")

    def write(self, result: BufferVar) -> None:
        code = self.code
        with code.loop(self.rows) as row:
            self.peak[row] = FIRST_PEAK
            with code.vectors(self.room + self.lanes, self.lanes) as f:
                self.sums[row, f], self.carried[row, f] = _ZERO, _ZERO
        with code.steps(self.high - self.low, _KEYS) as offset:
            start = code.let("start", self.low + offset)
            size = code.let("size", op.minimum(self.high - start, _KEYS))
            self._score(start, size)
            with code.loop(self.rows) as row:
                self._weigh(row, start, size)
            self._mix(start, size)
            with code.loop(self.rows) as row, code.vectors(self.room + self.lanes, self.lanes) as f:
                self.carried[row, f] *= self.kept[row]
                code.emit(carry(self.sums[row, f], self.carried[row, f]))
        with code.loop(self.rows) as row:
            self._finish(row, result)

    def _score(self, start: PrimExpr, size: PrimExpr) -> None:
        """Each key leaves a vector of partial products, and as many of those are summed at once."""
        code, lanes = self.code, self.lanes
        partial = self._scratch("partial", lanes * lanes)
        with code.steps(size, lanes) as first:
            with code.loop(lanes) as step:
                key, tile = (
                    code.let("key", start + op.minimum(first + step, size - 1)),
                    self._tile(1),
                )
                tile.clear()
                with code.steps(self.depth, lanes, "unroll") as left, tile.each() as (row, lane):
                    d = left + lane
                    q = self.query(self.batch, self.position, self.head + row, d)
                    term = q.astype(FLOAT32) * self.key(self.batch, key, self.group, d)
                    tile.sums[row, lane] += op.if_then_else(d < self.depth, term, _ZERO)
                with tile.each() as (row, lane):
                    partial[row, step * lanes + lane] = tile.sums[row, lane]
            with code.loop(self.rows) as row:
                vectors = [partial[row, run_of(k * lanes, lanes)] for k in range(lanes)]
                total = lane_sums(code, [code.let("partial", x) for x in vectors])
                self.scores[row, run_of(first, lanes)] = total

    def _weigh(self, row: PrimExpr, start: PrimExpr, size: PrimExpr) -> None:
        """Turn the scores into weights, and find how much of the earlier ones a new peak keeps."""
        code, lanes = self.code, self.lanes
        with code.across(_KEYS // lanes, lanes) as key:
            score = self.scores[row, key] * tir.const(self.attention.scale, FLOAT32)
            if self.bias is not None:
                whole = [self.query.shape[0], self.query.shape[2], self.keys, self.query.shape[1]]
                at = [self.batch, self.head + row, start + key, self.position]
                score += self.bias(*shapes.broadcast_index(self.bias.shape, whole, at)).astype(
                    FLOAT32
                )
            self.scores[row, key] = op.if_then_else(key < size, score, _HIDDEN)
        vectors: list[PrimExpr] = [
            self.scores[row, run_of(k, lanes)] for k in range(0, _KEYS, lanes)
        ]
        most = lane_sums(code, [code.let("most", reduce(tir.Max, vectors))], tir.Max)
        peak = code.let("peak", op.maximum(self.peak[row], most))
        self.kept[row] = decay(self.peak[row] - peak)
        self.peak[row] = peak
        with code.loop(lanes, "vectorize") as lane:
            self.sums[row, self.room + lane] *= self.kept[row]
        with code.loop(_KEYS // lanes, "unroll") as k, code.loop(lanes, "vectorize") as lane:
            weight = code.let("weight", decay(self.scores[row, k * lanes + lane] - peak))
            self.scores[row, k * lanes + lane] = weight
            self.sums[row, self.room + lane] += weight

    def _mix(self, start: PrimExpr, size: PrimExpr) -> None:
        with self.code.steps(self.features, _VECTORS * self.lanes) as left:
            tile = self._tile(_VECTORS)
            with tile.each() as (row, lane):
                tile.sums[row, lane] = self.sums[row, left + lane] * self.kept[row]
            with self.code.loop(size) as key, tile.each() as (row, lane):
                element = self.value(self.batch, start + key, self.group, left + lane)
                element = op.if_then_else(left + lane < self.features, element, _ZERO)
                tile.sums[row, lane] += self.scores[row, key] * element
            with tile.each() as (row, lane):
                self.sums[row, left + lane] = tile.sums[row, lane]

    def _finish(self, row: PrimExpr, result: BufferVar) -> None:
        code, at = self.code, (self.batch, self.position, self.head + row)
        with code.vectors(self.room + self.lanes, self.lanes) as f:
            self.sums[row, f] += self.carried[row, f]
        total = lane_sums(code, [code.let("totals", self.sums[row, run_of(self.room, self.lanes)])])
        self.attention.finish(
            code, result, at, total, lambda f: self.sums[row, f], self.value, self.group
        )

    def _tile(self, vectors: int) -> RegisterTile:
        return RegisterTile(self.code, Shape(self.rows, vectors), self.lanes, FLOAT32)

    def _scratch(self, name: str, *shape: ExprLike) -> BufferVar:
        return self.code.scratch(name, FLOAT32, self.rows, *shape)
