"""Flash attention: one kernel that meets the keys a block at a time, with an online softmax.

No schedule turns a softmax into an online one, so this is written as loops. A task takes a tile of
queries. Scores have the queries along a vector's lanes, so the softmax needs no horizontal step;
the results have their features there. Keys, values and results are thus used where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from treadle import te, tir
from treadle.dtype import FLOAT32
from treadle.ir.node import node
from treadle.kernels.microkernels import RegisterTile, Shape
from treadle.kernels.paged_attention import FIRST_PEAK, decay
from treadle.kernels.prefetch import prefetch
from treadle.lowering.summation import carry
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.runtime.tensor import ALIGNMENT
from treadle.te.procedure import Procedure
from treadle.te.topi import shapes
from treadle.te.topi.nn.scaled_attention import Mask
from treadle.tir import ExprLike, PrimExpr, op
from treadle.tir.ir_builder import BufferVar

VECTORS = 2
_KEYS = 64
"""About this many keys make a block, whose scores and values then share the first-level cache."""
_MANY_KEYS = 512
"""Over more keys than this, the sums are compensated: each block is carried into a total."""
_ZERO = tir.const(0, FLOAT32)


class Operands(NamedTuple):
    """What a task reads. With `held`, the bias hides the keys outside that range."""

    query: te.Tensor
    key: te.Tensor
    value: te.Tensor
    bias: te.Tensor | None
    held: tuple[PrimExpr, PrimExpr] | None = None

    def seen(self, mask: Mask, first: PrimExpr, last: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        """The range of the keys that the queries from `first` to `last` have to read."""
        counts = self.query.shape[1], self.key.shape[1]
        low, high = mask.seen(first, *counts)[0], mask.seen(last, *counts)[1]
        if self.held is None:
            return low, high
        return op.maximum(low, self.held[0]), op.minimum(high, self.held[1])


@node("relax.treadle.tiled_attention")
class TiledAttention(Operator):
    """`nn.attention` in float32, whose `bias` comes as (batch, head, key, query).

    A register tile is `rows` high and two vectors of `lanes` wide. See `GuardedAttention` for
    `is_guarded`, and `SafeAttention` for `is_safe`.
    """

    scale: float
    lanes: int
    rows: int
    causal_mask: str | None = None
    window_size: int | None = None
    is_guarded: bool = False
    is_safe: bool = False

    def infer(
        self,
        query: TensorStructInfo,
        key: TensorStructInfo,
        value: TensorStructInfo,
        bias: TensorStructInfo | None = None,
    ) -> StructInfo:
        return tensor([*(query.extents or ())[:3], *(value.extents or ())[3:]], query.dtype, query)

    def lower(
        self, query: te.Tensor, key: te.Tensor, value: te.Tensor, bias: te.Tensor | None = None
    ) -> te.Tensor:
        (batch, queries, heads, depth), code = query.shape, Procedure("attention")
        result = code.output([batch, queries, heads, value.shape[3]], FLOAT32)
        tile = math.lcm(VECTORS * self.lanes, self.rows)
        tasks = [batch, heads, op.ceildiv(queries, tile)]
        with code.grid(tasks, key.shape[1] * depth * self.rows) as at:
            TileTask(self, code, Operands(query, key, value, bias), at, tile).write(result)
        return code.tensors()[0]

    def finish(
        self,
        code: Procedure,
        result: BufferVar,
        at: Sequence[PrimExpr],
        total: PrimExpr,
        sums: Callable[[PrimExpr], PrimExpr],
        value: te.Tensor,
        group: PrimExpr,
    ) -> None:
        """Store the result `at` (batch, query, head), from its `sums` and its weights' `total`."""
        _, keys, _, features = value.shape
        # The total is at least one, the peak's own weight, unless no key has any.
        is_blind = total == 0.0 if self.is_safe else keys == 0
        total = code.let("total", tir.Select(is_blind, _ZERO + 1, total))
        share = code.let("share", 1.0 / total)
        with code.vectors(features, self.lanes) as f:
            result[*at, f] = sums(f) * share
        if self.is_guarded:
            with code.if_scope(tir.Not(total > 0.0)), code.loop(features) as f:
                result[*at, f] = _ZERO
                with code.loop(keys) as key:
                    result[*at, f] += value(at[0], key, group, f) * 0.0


class TileTask:
    """Writes the code for the tile of queries `at` (batch, head, tile)."""

    def __init__(
        self,
        attention: TiledAttention,
        code: Procedure,
        operands: Operands,
        at: Sequence[PrimExpr],
        tile: int,
    ) -> None:
        self.attention, self.code, self.operands = attention, code, operands
        query, key, value, self.bias, _ = operands
        self.query, self.key, self.value = query, key, value
        self.mask = Mask(attention.causal_mask, attention.window_size)
        self.rows, self.width = attention.rows, VECTORS * attention.lanes
        (_, self.queries, heads, self.depth), (_, self.keys, groups, _) = query.shape, key.shape
        self.features = value.shape[3]
        self.batch, self.head = at[:2]
        self.group = self.head if shapes.equal(heads, groups) else self.head // (heads // groups)
        self.first = code.let("first", at[2] * tile)
        self.count = code.let("count", op.minimum(self.queries - self.first, tile))
        self.block = math.ceil(_KEYS / self.rows) * self.rows
        self.columns = self._scratch("columns", self.depth, tile)
        self.scores = self._scratch("scores", self.block, tile)
        room = op.ceildiv(self.features, self.width) * self.width
        self.sums, self.carried_sums = (self._scratch("sums", tile, room) for _ in range(2))
        self.total, self.carried_total = (self._scratch("total", tile) for _ in range(2))
        self.peak, self.kept = (self._scratch(name, tile) for name in ("peak", "kept"))

    def write(self, result: BufferVar) -> None:
        self._start()
        with self.code.steps(self.count, self.rows) as row:
            self._fetch(result.buffer, self.first + row, self.rows, self.head)
        low, high = self.operands.seen(self.mask, self.first, self.first + self.count - 1)
        with self.code.steps(high - low, self.block) as offset:
            start = self.code.let("start", low + offset)
            size = self.code.let("size", op.minimum(high - start, self.block))
            with self.code.steps(self.count, self.width) as queries:
                self._weigh(queries, size, self._score(queries, start, size))
            with self.code.steps(self.features, self.width) as features:  # noqa: SIM117
                with self.code.steps(self.count, self.rows) as queries:
                    self._mix(queries, features, start, size)
        self._finish(result)

    def _start(self) -> None:
        """Transpose the queries. Lanes past the last query are zero."""
        with self.code.steps(self.count, self.width) as queries:
            self._fetch(self.query, self.first + queries, self.width, self.head)
            with self._across() as lane:
                self.peak[queries + lane], self.total[queries + lane] = FIRST_PEAK, _ZERO
                self.carried_total[queries + lane] = _ZERO
            with self.code.loop(self.depth) as d, self._across() as lane:
                row = queries + lane
                element = self.query(self.batch, self.first + row, self.head, d).astype(FLOAT32)
                self.columns[d, row] = op.if_then_else(row < self.count, element, _ZERO)
        with self.code.loop(self.sums.buffer.shape[0]) as row, self._each_feature() as feature:
            self.sums[row, feature] = _ZERO
            with self._if_long():
                self.carried_sums[row, feature] = _ZERO

    def _score(self, queries: PrimExpr, start: PrimExpr, size: PrimExpr) -> BufferVar:
        """Store the scores of a block of keys, and give the greatest so far."""
        top = self._scratch("top", self.width)
        with self._across() as lane:
            top[lane] = self.peak[queries + lane]
        with self.code.steps(size, self.rows) as keys:
            products = self._tile()

            def key_at(row: PrimExpr) -> PrimExpr:
                return start + op.minimum(keys + row, size - 1)

            with self.code.if_scope(queries == 0):
                self._fetch(self.key, start + keys + self.rows, self.rows, self.group)
                self._fetch(self.value, start + keys, self.rows, self.group)
            products.clear()
            with self.code.loop(self.depth) as d:
                products.add_outer(
                    lambda row: self.key(self.batch, key_at(row), self.group, d),
                    lambda lane: self.columns[d, queries + lane],
                )
            with products.each() as (row, lane):
                position = self.first + queries + lane
                score = self._biased(products.sums[row, lane], position, key_at(row))
                self.scores[keys + row, queries + lane] = score = self.code.let("score", score)
                # This passes over NaN, which is cheaper. Such a score still has a weight of NaN.
                top[lane] = tir.Select(score > top[lane], score, top[lane])
        return top

    def _biased(self, product: PrimExpr, query: PrimExpr, key: PrimExpr) -> PrimExpr:
        score = product * tir.const(self.attention.scale, FLOAT32)
        if self.bias is not None:
            whole = [self.query.shape[0], self.query.shape[2], self.keys, self.queries]
            at = shapes.broadcast_index(self.bias.shape, whole, [self.batch, self.head, key, query])
            is_shared = shapes.is_constant(self.bias.shape[3], 1)
            term = self.bias(*at).astype(FLOAT32)
            score += term if is_shared else op.if_then_else(query < self.queries, term, _ZERO)
        return self.mask.applied(score, query, key, self.queries, self.keys)

    def _weigh(self, queries: PrimExpr, size: PrimExpr, top: BufferVar) -> None:
        """Turn the scores into weights, and find how much of the earlier ones a new peak keeps."""
        total = self._scratch("block_total", self.width)
        with self._across() as lane:
            self.kept[queries + lane] = decay(self.peak[queries + lane] - top[lane])
            self.peak[queries + lane] = top[lane]
            total[lane] = self.total[queries + lane] * self.kept[queries + lane]
        with self.code.loop(size) as key, self._across() as lane:
            self.scores[key, queries + lane] = decay(self.scores[key, queries + lane] - top[lane])
            total[lane] += self.scores[key, queries + lane]
        with self._if_long(), self._across() as lane:
            self.carried_total[queries + lane] *= self.kept[queries + lane]
            self.code.emit(carry(total[lane], self.carried_total[queries + lane]))
        with self._across() as lane:
            self.total[queries + lane] = total[lane]

    def _mix(self, queries: PrimExpr, features: PrimExpr, start: PrimExpr, size: PrimExpr) -> None:
        tile = self._tile()
        sums = tile.sums
        with tile.each() as (row, lane):
            sums[row, lane] = self.sums[queries + row, features + lane] * self.kept[queries + row]
        for key, is_masked in self._keys_seen(self.first + queries, start, size):
            with tile.each() as (row, lane):
                element = self.value(self.batch, start + key, self.group, features + lane)
                element = op.if_then_else(features + lane < self.features, element, _ZERO)
                if is_masked:  # a weight of zero would not hide an element that is not finite
                    at = self.first + queries + row, start + key, self.queries, self.keys
                    element = self.mask.applied(element, *at, hidden=0)
                sums[row, lane] += self.scores[key, queries + row] * element
        with tile.each() as (row, lane):
            self.sums[queries + row, features + lane] = sums[row, lane]
        with self._if_long(), self.code.loop(self.rows) as row, self._across() as lane:
            place = queries + row, features + lane
            self.carried_sums[place] *= self.kept[queries + row]
            self.code.emit(carry(self.sums[place], self.carried_sums[place]))

    def _keys_seen(
        self, query: PrimExpr, start: PrimExpr, size: PrimExpr
    ) -> Iterator[tuple[PrimExpr, bool]]:
        """Loops over a block's keys: those that all rows of a tile see, then those that some do."""
        if self.mask.causal_mask is None:
            with self.code.loop(size) as key:
                yield key, False
            return
        (first, shared_end), (shared_first, end) = (
            [
                self.code.let("edge", op.minimum(op.maximum(edge - start, 0), size))
                for edge in self.mask.seen(row, self.queries, self.keys)
            ]
            for row in (query, query + self.rows - 1)
        )
        shared = self.code.let("shared", op.maximum(shared_end - shared_first, 0))
        with self.code.loop(shared) as step:
            yield shared_first + step, False
        with self.code.loop(end - first - shared) as step:
            skipped = tir.Select(first + step < shared_first, shapes.ZERO, shared)
            yield self.code.let("key", first + step + skipped), True

    def _finish(self, result: BufferVar) -> None:
        code = self.code
        with self.code.loop(self.count) as row:
            with self._if_long():
                self.total[row] += self.carried_total[row]
                with self._each_feature() as f:
                    self.sums[row, f] += self.carried_sums[row, f]
            at, sums = (self.batch, self.first + row, self.head), lambda f: self.sums[row, f]
            self.attention.finish(code, result, at, self.total[row], sums, self.value, self.group)

    def _fetch(
        self, source: te.Tensor | tir.Buffer, first: PrimExpr, count: int, head: PrimExpr
    ) -> None:
        """A head's rows lie too far apart for the processor to foresee them."""
        line = ALIGNMENT // FLOAT32.itemsize
        with (
            self.code.loop(count, "unroll") as row,
            self.code.steps(source.shape[3], line) as column,
        ):
            self.code.emit(prefetch(source[self.batch, first + row, head, column]))

    def _if_long(self) -> AbstractContextManager[None]:
        return self.code.if_scope(self.keys > _MANY_KEYS)

    def _scratch(self, name: str, *shape: ExprLike) -> BufferVar:
        return self.code.scratch(name, FLOAT32, *shape)

    def _across(self) -> AbstractContextManager[PrimExpr]:
        """Over the width of a register tile."""
        return self.code.across(VECTORS, self.attention.lanes)

    def _tile(self) -> RegisterTile:
        return RegisterTile(self.code, Shape(self.rows, VECTORS), self.attention.lanes, FLOAT32)

    @contextmanager
    def _each_feature(self) -> Iterator[PrimExpr]:
        with self.code.steps(self.features, self.width) as features, self._across() as lane:
            yield features + lane


define(TiledAttention)
