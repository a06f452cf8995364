"""Attention as one launch, which meets the keys a block at a time with a running softmax.

A block of threads takes a tile of queries, and a few threads share each query: first its keys, and
then its features. The keys and then the values pass through one matrix of shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import te, tir
from treadle.autoschedule.gpu.writing import Launch
from treadle.dtype import FLOAT32
from treadle.ir.node import node
from treadle.kernels.definition import known
from treadle.kernels.paged_attention import FIRST_PEAK
from treadle.lowering.summation import carry
from treadle.passes.rules.attention import GuardedAttention
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.nn.scaled_attention import Attention, SafeAttention
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.procedure import Procedure
from treadle.te.topi import shapes
from treadle.te.topi.nn.scaled_attention import Mask
from treadle.tir import PrimExpr, op
from treadle.tir.ir_builder import BufferVar

QUERIES, _TEAM = 16, 8
THREADS = QUERIES * _TEAM
_RUN = 4
"""The elements that one instruction reads."""
_ZERO = tir.const(0, FLOAT32)


def _gap(length: int) -> int:
    """An odd number of vectors in a line puts those of a team's eight lines in different banks."""
    return (_RUN - length) % (2 * _RUN)


def keys_at_once(depth: int, features: int, shared_bytes: int) -> int | None:
    """As many as fit. None if the heads are too wide."""

    def size(keys: int) -> int:
        widths = (QUERIES, depth), (keys, max(depth, features)), (QUERIES, keys), (QUERIES, _TEAM)
        return sum(lines * (length + _gap(length)) * FLOAT32.itemsize for lines, length in widths)

    return next((keys for keys in (64, 32, 16) if size(keys) <= shared_bytes), None)


@node("relax.treadle.block_attention")
class BlockAttention(Operator):
    """`plain`, computed in float32, which meets `step` keys at a time."""

    plain: Attention
    step: int

    def infer(
        self,
        query: TensorStructInfo,
        key: TensorStructInfo,
        value: TensorStructInfo,
        bias: TensorStructInfo | None = None,
    ) -> StructInfo:
        return self.plain.infer(query, key, value, bias)

    def lower(self, *operands: te.Tensor) -> te.Tensor:
        query, _, value, *_ = operands
        (batch, queries, heads, _), launch = query.shape, Launch(code := Procedure("attention"))
        result = code.output([batch, queries, heads, value.shape[3]], query.dtype)
        tiles = op.ceildiv(queries, QUERIES)
        with launch.bound("blockIdx.x", batch * heads * tiles) as block:
            at = block // tiles // heads, block // tiles % heads, block % tiles
            sequence, head, tile = map(launch.once, at)
            _Block(self, launch, operands, sequence, head, tile * QUERIES).write(result)
        return code.tensors()[0]


class _Block:
    def __init__(
        self,
        attention: BlockAttention,
        launch: Launch,
        operands: Sequence[te.Tensor],
        batch: PrimExpr,
        head: PrimExpr,
        first: PrimExpr,
    ) -> None:
        self.plain, self.step, self.launch = attention.plain, attention.step, launch
        self.query, self.key, self.value, *self.bias = operands
        self.batch, self.head, self.first = batch, head, first
        self.mask = Mask(self.plain.causal_mask, self.plain.window_size)
        (_, self.queries, heads, depth), (_, self.keys, groups, _) = (x.shape for x in operands[:2])
        self.depth, self.features = known(depth) or 0, known(self.value.shape[3]) or 0
        self.group = head if shapes.equal(heads, groups) else head // (heads // groups)
        self.own = self._matrix("queries", QUERIES, self.depth)
        self.met = self._matrix("keys", self.step, max(self.depth, self.features))
        self.tops = self._matrix("tops", QUERIES, _TEAM)
        self.weights = self._matrix("weights", QUERIES, self.step)
        self.run = math.gcd(self.features, _RUN)
        self.turns = math.ceil(self.features / self.run / _TEAM)

    def _matrix(self, name: str, lines: int, length: int) -> BufferVar:
        return self.launch.matrix(name, FLOAT32, lines, length, _gap(length))

    def write(self, result: BufferVar) -> None:
        launch = self.launch
        low, _ = self.mask.seen(self.first, self.queries, self.keys)
        last = op.minimum(self.first + QUERIES, self.queries) - 1
        _, high = self.mask.seen(last, self.queries, self.keys)
        with launch.bound("threadIdx.x", THREADS) as self.thread:
            self.row, self.member = self.thread // _TEAM, self.thread % _TEAM
            sums, partials = (launch.zeros("sums", FLOAT32, self.turns, self.run) for _ in range(2))
            total, partial = (launch.zeros("total", FLOAT32, 1) for _ in range(2))
            peak = launch.registers("peak", FLOAT32, 1)
            peak[0] = FIRST_PEAK
            self._fetch(self.own, self.query, self.head, self.first, self.queries)
            with launch.loop(op.ceildiv(high - low, self.step)) as done:
                start = low + done * self.step
                self._fetch(self.met, self.key, self.group, start, high)
                kept = self._weigh(self._score(start, high), peak)
                self._fetch(self.met, self.value, self.group, start, high)
                self._mix(partials, partial, start, kept)
                total[0] *= kept
                launch.code.emit(carry(partial[0], total[0]))
                with launch.unrolled(self.turns, self.run) as at:
                    sums[at] *= kept
                    launch.code.emit(carry(partials[at], sums[at]))
            self._finish(result, sums, total[0])

    def _fetch(
        self, tile: BufferVar, source: te.Tensor, head: PrimExpr, first: PrimExpr, end: PrimExpr
    ) -> None:
        """Positions from `end` on are zero."""
        launch, lines, length = self.launch, tile.buffer.shape[0], source.shape[3]
        run = math.gcd(known(length) or 1, _RUN)
        vectors = length // run
        with launch.loop(op.ceildiv(lines * vectors, THREADS), "unroll") as turn:
            number = turn * THREADS + self.thread
            line, at = number // vectors, number % vectors * run
            with launch.code.if_scope(line < lines), launch.lanes(run) as lane:
                element = source(self.batch, first + line, head, at + lane).astype(FLOAT32)
                tile[line, at + lane] = op.if_then_else(first + line < end, element, _ZERO)

    def _read(self, tile: BufferVar, line: PrimExpr, at: PrimExpr, count: int) -> BufferVar:
        held = self.launch.registers(tile.buffer.name, FLOAT32, count)
        with self.launch.lanes(count) as lane:
            held[lane] = tile[line, at + lane]
        return held

    def _score(self, start: PrimExpr, end: PrimExpr) -> BufferVar:
        """Those of this thread's keys, which are every eighth."""
        launch, turns, run = self.launch, self.step // _TEAM, math.gcd(self.depth, _RUN)
        scores = launch.zeros("scores", FLOAT32, turns)
        with launch.loop(self.depth // run) as d:
            query = self._read(self.own, self.row, d * run, run)
            with launch.unrolled(turns) as [turn]:
                key = self._read(self.met, turn * _TEAM + self.member, d * run, run)
                with launch.unrolled(run) as [lane]:
                    scores[turn] += query[lane] * key[lane]
        with launch.unrolled(turns) as [turn]:
            position, hidden = start + turn * _TEAM + self.member, tir.const(-math.inf, FLOAT32)
            scores[turn] = op.if_then_else(
                position < end, self._biased(scores[turn], position), hidden
            )
        return scores

    def _biased(self, product: PrimExpr, key: PrimExpr) -> PrimExpr:
        query = op.minimum(self.first + self.row, self.queries - 1)
        score = product * (self.depth**-0.5 if self.plain.scale is None else self.plain.scale)
        for bias in self.bias:
            whole = [self.query.shape[0], self.query.shape[2], self.queries, self.keys]
            at = shapes.broadcast_index(bias.shape, whole, [self.batch, self.head, query, key])
            score += bias(*at).astype(FLOAT32)
        return self.mask.applied(score, query, key, self.queries, self.keys)

    def _weigh(self, scores: BufferVar, peak: BufferVar) -> PrimExpr:
        """Turn the scores into weights, and give how much of the earlier ones a new peak keeps."""
        launch = self.launch

        def raise_peak(score: PrimExpr) -> None:
            """This passes over NaN, which is cheaper. Such a score still has a weight of NaN."""
            peak[0] = tir.Select(score > peak[0], score, peak[0])

        earlier = launch.code.let("earlier", peak[0])
        with launch.unrolled(self.step // _TEAM) as [turn]:
            raise_peak(scores[turn])
        self.tops[self.row, self.member] = peak[0]
        with launch.unrolled(_TEAM) as [member]:
            raise_peak(self.tops[self.row, member])
        with launch.unrolled(self.step // _TEAM) as [turn]:
            self.weights[self.row, turn * _TEAM + self.member] = tir.math.exp(
                scores[turn] - peak[0]
            )
        return launch.code.let("kept", tir.math.exp(earlier - peak[0]))

    def _first_feature(self, turn: PrimExpr) -> PrimExpr:
        return (turn * _TEAM + self.member) * self.run

    def _mix(self, sums: BufferVar, total: BufferVar, start: PrimExpr, kept: PrimExpr) -> None:
        """Add one block's weighted values, and its weights, to what the last one rounded away."""
        launch = self.launch
        total[0] *= kept
        with launch.unrolled(self.turns, self.run) as at:
            sums[at] *= kept
        with launch.loop(self.step // _RUN) as keys:
            weights = self._read(self.weights, self.row, keys * _RUN, _RUN)
            with launch.unrolled(_RUN) as [key]:
                total[0] += weights[key]
                pair = self.first + self.row, start + keys * _RUN + key, self.queries, self.keys
                with launch.unrolled(self.turns) as [turn]:  # noqa: SIM117
                    with launch.code.if_scope((first := self._first_feature(turn)) < self.features):
                        value = self._read(self.met, keys * _RUN + key, first, self.run)
                        with launch.unrolled(self.run) as [lane]:
                            # A weight of zero would not hide an element that is not finite.
                            element = self.mask.applied(value[lane], *pair, hidden=0)
                            sums[turn, lane] += weights[key] * element

    def _finish(self, result: BufferVar, sums: BufferVar, total: PrimExpr) -> None:
        launch, code, query = self.launch, self.launch.code, self.first + self.row
        # The total is at least one, the peak's own weight, unless no key has any.
        is_blind = total == 0.0 if isinstance(self.plain, SafeAttention) else self.keys == 0
        share = code.let("share", 1.0 / tir.Select(is_blind, _ZERO + 1, total))
        with launch.unrolled(self.turns, self.run) as (turn, lane):
            feature = self._first_feature(turn) + lane
            with code.if_scope(op.all(query < self.queries, feature < self.features)):
                sums[turn, lane] *= share
                if isinstance(self.plain, GuardedAttention):
                    with code.if_scope(tir.Not(total > 0.0)):
                        sums[turn, lane] = _ZERO  # which still passes on a value that is not finite
                        with launch.loop(self.keys) as key:
                            value = self.value(self.batch, key, self.group, feature)
                            sums[turn, lane] += value.astype(FLOAT32) * 0.0
                result[self.batch, query, self.head, feature] = sums[turn, lane].astype(
                    result.dtype
                )


define(BlockAttention)
