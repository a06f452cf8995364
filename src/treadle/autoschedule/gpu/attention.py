"""Attention as one launch, which meets the keys a block at a time with a running softmax.

A block of threads takes a tile of queries, and a few threads share each query: first its keys, and
then its features. The keys and then the values pass through one matrix of shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from treadle import te, tir
from treadle.autoschedule.gpu.writing import Launch
from treadle.dtype import FLOAT32
from treadle.ir.node import node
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
_ZERO = tir.const(0, FLOAT32)
_LEAST = tir.const(float(np.finfo("float32").min), FLOAT32)
"""The first peak. It is finite, so that a block of masked keys has weights of zero and not NaN."""


def keys_at_once(depth: int, features: int, shared_bytes: int) -> int | None:
    """As many as fit. None if the heads are too wide."""

    def size(keys: int) -> int:
        cells = QUERIES * (depth + 1) + keys * (max(depth, features) + 2) + 2 * QUERIES * (keys + 1)
        return cells * FLOAT32.itemsize + 64  # each of the four matrices is aligned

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
        self.depth, self.features = int(depth), int(self.value.shape[3])  # type: ignore[call-overload]
        self.group = head if shapes.equal(heads, groups) else head // (heads // groups)
        self.own = launch.matrix("queries", FLOAT32, QUERIES, self.depth, 1)
        width = max(self.depth, self.features)
        self.met = launch.matrix("keys", FLOAT32, self.step, width, 1 + width % 2)
        self.scores = launch.matrix("scores", FLOAT32, QUERIES, self.step, 1)
        self.weights = launch.matrix("weights", FLOAT32, QUERIES, self.step, 1)

    def write(self, result: BufferVar) -> None:
        launch, code, batch = self.launch, self.launch.code, self.batch
        low, _ = self.mask.seen(self.first, self.queries, self.keys)
        last = op.minimum(self.first + QUERIES, self.queries) - 1
        _, high = self.mask.seen(last, self.queries, self.keys)
        with launch.bound("threadIdx.x", THREADS) as self.thread:
            self.row, self.member = self.thread // _TEAM, self.thread % _TEAM
            self.turns = math.ceil(self.features / _TEAM)
            sums = launch.registers("sums", FLOAT32, self.turns)
            peak, total = (launch.registers(name, FLOAT32, 1) for name in ("peak", "total"))
            peak[0], total[0] = _LEAST, _ZERO
            with launch.unrolled(self.turns) as [turn]:
                sums[turn] = _ZERO
            self._fetch(self.own, self.query, self.head, self.first, self.queries)
            with launch.loop(op.ceildiv(high - low, self.step)) as done:
                start = low + done * self.step
                self._fetch(self.met, self.key, self.group, start, high)
                self._score(start, high)
                kept = self._weigh(peak)
                self._fetch(self.met, self.value, self.group, start, high)
                self._mix(sums, total, kept)
            # The total is at least one, the peak's own weight, unless no key has any.
            is_blind = total[0] == 0.0 if isinstance(self.plain, SafeAttention) else self.keys == 0
            share = code.let("share", 1.0 / tir.Select(is_blind, _ZERO + 1, total[0]))
            with launch.unrolled(self.turns) as [turn]:
                query, feature = self.first + self.row, turn * _TEAM + self.member
                with code.if_scope(op.all(query < self.queries, feature < self.features)):
                    sums[turn] *= share
                    if isinstance(self.plain, GuardedAttention):
                        with code.if_scope(tir.Not(total[0] > 0.0)):
                            self._without_weights(sums, turn, feature)
                    result[batch, query, self.head, feature] = sums[turn].astype(result.dtype)

    def _fetch(
        self, tile: BufferVar, source: te.Tensor, head: PrimExpr, first: PrimExpr, end: PrimExpr
    ) -> None:
        """Positions from `end` on are zero."""
        launch, lines, length = self.launch, tile.buffer.shape[0], source.shape[3]
        with launch.loop(op.ceildiv(lines * length, THREADS), "unroll") as turn:
            number = turn * THREADS + self.thread
            line, at = number // length, number % length
            with launch.code.if_scope(line < lines):
                element = source(self.batch, first + line, head, at).astype(FLOAT32)
                tile[line, at] = op.if_then_else(first + line < end, element, _ZERO)

    def _score(self, start: PrimExpr, end: PrimExpr) -> None:
        launch, turns = self.launch, self.step // _TEAM
        products = launch.registers("products", FLOAT32, turns)
        with launch.unrolled(turns) as [turn]:
            products[turn] = _ZERO
        with launch.loop(self.depth) as d, launch.unrolled(turns) as [turn]:
            products[turn] += self.own[self.row, d] * self.met[turn * _TEAM + self.member, d]
        with launch.unrolled(turns) as [turn]:
            column = turn * _TEAM + self.member
            score = self._biased(products[turn], start + column)
            hidden = tir.const(-math.inf, FLOAT32)
            self.scores[self.row, column] = op.if_then_else(start + column < end, score, hidden)

    def _biased(self, product: PrimExpr, key: PrimExpr) -> PrimExpr:
        query = op.minimum(self.first + self.row, self.queries - 1)
        score = product * (self.depth**-0.5 if self.plain.scale is None else self.plain.scale)
        for bias in self.bias:
            whole = [self.query.shape[0], self.query.shape[2], self.queries, self.keys]
            at = shapes.broadcast_index(bias.shape, whole, [self.batch, self.head, query, key])
            score += bias(*at).astype(FLOAT32)
        return self.mask.applied(score, query, key, self.queries, self.keys)

    def _weigh(self, peak: BufferVar) -> PrimExpr:
        """Turn the scores into weights, and give how much of the earlier ones a new peak keeps."""
        launch = self.launch
        earlier = launch.code.let("earlier", peak[0])
        with launch.loop(self.step) as key:
            peak[0] = op.maximum(peak[0], self.scores[self.row, key])
        with launch.unrolled(self.step // _TEAM) as [turn]:
            at = self.row, turn * _TEAM + self.member
            self.weights[at] = tir.math.exp(self.scores[at] - peak[0])
        return launch.code.let("kept", tir.math.exp(earlier - peak[0]))

    def _mix(self, sums: BufferVar, total: BufferVar, kept: PrimExpr) -> None:
        launch = self.launch
        total[0] *= kept
        with launch.unrolled(self.turns) as [turn]:
            sums[turn] *= kept
        with launch.loop(self.step) as key:
            weight = launch.code.let("weight", self.weights[self.row, key])
            total[0] += weight
            with launch.unrolled(self.turns) as [turn]:
                feature = op.minimum(turn * _TEAM + self.member, self.features - 1)
                sums[turn] += weight * self.met[key, feature]

    def _without_weights(self, sums: BufferVar, turn: PrimExpr, feature: PrimExpr) -> None:
        """Weights of zero still pass on a value that is not finite."""
        sums[turn] = _ZERO
        with self.launch.loop(self.keys) as key:
            sums[turn] += self.value(self.batch, key, self.group, feature).astype(FLOAT32) * 0.0


define(BlockAttention)
