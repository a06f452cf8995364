"""Flash attention over a paged key-value cache, which first takes in the step's keys and values.

For each layer and each of its heads, a page has the keys as (feature, token) and then the values as
(token, feature). Both products are then outer products with vectors along what the page holds, and
the rows of a tile are queries: a task's tokens, times the heads that share the keys. So one kernel
serves a prompt and a lone token, with a tile for each. The pages' sums are added in float64, so the
error does not grow with the length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from treadle import te, tir
from treadle.dtype import FLOAT32, FLOAT64, HANDLE, DataType
from treadle.kernels.definition import known
from treadle.kernels.microkernels import RegisterTile, Shape
from treadle.kernels.prefetch import prefetch
from treadle.kernels.shuffles import lane_sums, run_of
from treadle.lowering.elementary import DECAY
from treadle.runtime.paging import PAGE, SEGMENT, TILE, WHOLE, Tile
from treadle.runtime.tensor import ALIGNMENT
from treadle.te.procedure import Procedure
from treadle.tir import ExprLike, PrimExpr, builtin, op
from treadle.tir.ir_builder import BufferVar

FIRST_PEAK = tir.const(float(np.finfo("float32").min), FLOAT32)
"""It is finite, so that a block of masked keys has weights of zero and not NaN."""
_ZERO, _HIDDEN = tir.const(0, FLOAT32), tir.const(-math.inf, FLOAT32)
_WIDE_ZERO = tir.const(0, FLOAT64)
_ROWS, _WIDEST = 6, 16


def decay(exponent: PrimExpr) -> PrimExpr:
    return builtin.call_intrin(FLOAT32, DECAY, exponent)


@dataclass(frozen=True)
class Layout:
    """Of one layer in a page."""

    heads: int
    depth: int
    features: int
    dtype: DataType

    @property
    def width(self) -> int:
        """Of a row of values, which is whole vectors on any processor."""
        return math.ceil(self.features / _WIDEST) * _WIDEST

    @property
    def head_bytes(self) -> int:
        return PAGE * (self.depth + self.width) * self.dtype.itemsize


@dataclass(frozen=True)
class PagedAttention:
    """The tensors are (token, head, feature). A `window` or a `cap` of zero is none.

    `windows` gives each tile a window of its own, in place of that.
    """

    query: te.Tensor
    key: te.Tensor
    value: te.Tensor
    layer: te.Tensor
    tiles: te.Tensor
    pages: te.Tensor
    layout: Layout
    scale: float
    window: int
    cap: float
    lanes: int
    registers: int
    windows: te.Tensor | None = None

    @property
    def group(self) -> int:
        """How many heads of queries share one of keys."""
        return int(self.query.shape[1]) // self.layout.heads  # type: ignore[call-overload,no-any-return]

    def result(self) -> te.Tensor:
        code, layout = Procedure("paged_attention"), self.layout
        (tokens, heads, _), count = self.query.shape, self.tiles.shape[0]
        result = code.output([tokens, heads, tir.index(layout.features)], FLOAT32)
        parts = code.scratch("parts", FLOAT64, count, heads, layout.width + _WIDEST)
        appended = tokens * 4 * layout.depth // op.maximum(count, 1)
        with code.grid([layout.heads, count], appended) as (head, number):
            self._append(code, self._tile(code, number), head)
        with code.grid([layout.heads, count], PAGE * layout.depth * _WIDEST) as (head, number):
            tile = self._tile(code, number)
            window = self.window if self.windows is None else self.windows(number)
            task = partial(_Task, self, code, tile, code.named("window", tir.index(window)), head)
            code.cases(
                (tile.tokens == 1, lambda: task(1).write(result, parts, number)),
                (True, lambda: task(TILE).write(result, parts, number)),
            )
        with code.loop(count) as number:
            tile = self._tile(code, number)
            with code.if_scope(tile.segment == 0), code.loop(heads) as head:
                self._merge(code, tile, head, number, parts, result)
        return code.tensors()[0]

    def _tile(self, code: Procedure, number: PrimExpr) -> Tile:
        return Tile(*(code.let(name, self.tiles(number, k)) for k, name in enumerate(Tile._fields)))

    def page(
        self, code: Procedure, tile: Tile, number: PrimExpr, head: PrimExpr
    ) -> tuple[BufferVar, BufferVar]:
        """The keys and the values of a head, in one of a sequence's pages."""
        layout = self.layout
        start = self.pages(tile.table + number)
        start += (self.layer(0) * layout.heads + head) * layout.head_bytes

        def buffer(name: str, at: PrimExpr, *shape: int) -> BufferVar:
            made = tir.decl_buffer(list(map(tir.index, shape)), layout.dtype, name)
            code.emit(partial(tir.LetStmt, made.data, builtin.reinterpret(HANDLE, at)))
            return BufferVar(code, made)

        values = start + PAGE * layout.depth * layout.dtype.itemsize
        return buffer("keys", start, layout.depth, PAGE), buffer(
            "values", values, PAGE, layout.width
        )

    def _append(self, code: Procedure, tile: Tile, head: PrimExpr) -> None:
        layout = self.layout
        with code.if_scope(tile.segment <= 0), code.loop(tile.tokens) as step:
            token, position = tile.token + step, tile.position + step
            keys, values = self.page(code, tile, position // PAGE, head)
            with code.vectors(layout.depth, self.lanes) as d:
                keys[d, position % PAGE] = self.key(token, head, d).astype(layout.dtype)
            with code.vectors(layout.width, self.lanes) as f:
                element = op.if_then_else(f < layout.features, self.value(token, head, f), _ZERO)
                values[position % PAGE, f] = element.astype(layout.dtype)

    def _merge(
        self,
        code: Procedure,
        tile: Tile,
        head: PrimExpr,
        first: PrimExpr,
        parts: BufferVar,
        result: BufferVar,
    ) -> None:
        """A segment has left its sums, then its peak and the total of its weights."""
        width, segments = self.layout.width, tile.position // SEGMENT + 1
        peak = code.scratch("peak", FLOAT32, 1)
        sums = code.scratch("sums", FLOAT64, width + _WIDEST)
        peak[0] = FIRST_PEAK
        with code.loop(segments) as k:
            peak[0] = op.maximum(peak[0], parts[first + k, head, width].astype(FLOAT32))
        with code.vectors(width + _WIDEST, self.lanes) as f:
            sums[f] = _WIDE_ZERO
        with code.loop(segments) as k:
            below = parts[first + k, head, width].astype(FLOAT32) - peak[0]
            kept = code.let("kept", decay(below).astype(FLOAT64))
            with code.vectors(width, self.lanes) as f:
                sums[f] += parts[first + k, head, f] * kept
            sums[width] += parts[first + k, head, width + 1] * kept
        share = code.let("share", 1.0 / sums[width])
        with code.vectors(self.layout.features, self.lanes) as f:
            result[tile.token, head, f] = (sums[f] * share).astype(FLOAT32)


class _Task:
    """Writes the code for a tile of at most so many tokens, and one head of keys."""

    def __init__(
        self,
        attention: PagedAttention,
        code: Procedure,
        tile: Tile,
        window: PrimExpr,
        head: PrimExpr,
        most: int,
    ) -> None:
        self.attention, self.code, self.tile, self.head = attention, code, tile, head
        self.window, self.slides = window, known(window) != 0
        self.layout, self.lanes, group = attention.layout, attention.lanes, attention.group
        self.is_lone = most == 1
        self.rows = math.ceil(group / math.ceil(group / _ROWS)) if self.is_lone else _ROWS
        self.count = tir.index(group) if self.is_lone else tile.tokens * group
        room = math.ceil(most * group / self.rows) * self.rows
        self.queries = self._scratch("queries", room, self.layout.depth)
        self.sums = code.scratch("sums", FLOAT64, room, self.layout.width)
        self.totals = code.scratch("totals", FLOAT64, room, self.lanes)
        self.peaks = self._scratch("peaks", room)
        self.scores = self._scratch("scores", self.rows, PAGE)
        self.kept = code.scratch("kept", FLOAT64, self.rows)

    def write(self, result: BufferVar, parts: BufferVar, number: PrimExpr) -> None:
        code, tile = self.code, self.tile
        self._start()
        last = code.let("last", (tile.position + tile.tokens - 1) // PAGE)
        low, high = self._first_seen(tile.position) // PAGE, last + 1
        if self.is_lone:
            low = op.maximum(low, tile.segment * (SEGMENT // PAGE))
            end = op.minimum(high, (tile.segment + 1) * (SEGMENT // PAGE))
            high = tir.Select(tile.segment == WHOLE, high, end)
        low, high = code.let("low", low), code.let("high", high)
        with code.loop(high - low) as step:
            page, start = low + step, code.let("start", (low + step) * PAGE)
            keys, values = self.attention.page(code, tile, page, self.head)
            ahead = self.attention.page(code, tile, op.minimum(page + 1, last), self.head)
            with code.steps(self.count, self.rows) as top:  # noqa: SIM117
                with code.if_scope(self._position(top + self.rows - 1) >= start):
                    self._score(top, keys, ahead[0])
                    self._weigh(top, start)
                    self._mix(top, start, values, ahead[1])
        self._finish(result, parts, number)

    def _position(self, row: PrimExpr) -> PrimExpr:
        """That of a row's query. A row past the last repeats it."""
        return self.tile.position + self._place(row)[0]  # type: ignore[no-any-return]

    def _place(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        """A row's token in the tile, and its head."""
        row, group = op.minimum(row, self.count - 1), self.attention.group
        return tir.index(0) if self.is_lone else row // group, self.head * group + row % group

    def _first_seen(self, position: PrimExpr) -> PrimExpr:
        return op.maximum(position - self.window + 1, 0) if self.slides else tir.index(0)

    def _sees(self, row: PrimExpr, start: PrimExpr, key: PrimExpr) -> PrimExpr:
        position = self._position(row)
        ends = [key < position + 1 - start]
        ends += [tir.Not(key < self._first_seen(position) - start)] * self.slides
        return op.all(*ends)

    def _start(self) -> None:
        code, attention = self.code, self.attention
        factor = tir.const(attention.scale / (attention.cap or 1), FLOAT32)
        with code.loop(op.ceildiv(self.count, self.rows) * self.rows) as row:
            token, head = (code.named("place", x) for x in self._place(row))
            with code.vectors(self.layout.depth, self.lanes) as d:
                self.queries[row, d] = attention.query(self.tile.token + token, head, d) * factor
            with code.vectors(self.layout.width, self.lanes) as f:
                self.sums[row, f] = _WIDE_ZERO
            with code.loop(self.lanes, "vectorize") as lane:
                self.totals[row, lane] = _WIDE_ZERO
            self.peaks[row] = FIRST_PEAK

    def _score(self, top: PrimExpr, keys: BufferVar, ahead: BufferVar) -> None:
        tile, width = self._tile(PAGE)
        with self.code.steps(PAGE, width) as left:
            tile.clear()
            with self.code.loop(self.layout.depth) as d:
                self._fetch(ahead, d, left, width)
                tile.add_outer(
                    lambda row: self.queries[top + row, d],
                    lambda key: keys[d, left + key].astype(FLOAT32),
                )
            with tile.each() as (row, key):
                self.scores[row, left + key] = tile.sums[row, key]

    def _weigh(self, top: PrimExpr, start: PrimExpr) -> None:
        """Turn the scores into weights, and find how much of the earlier ones a new peak keeps."""
        code, lanes, cap = self.code, self.lanes, self.attention.cap
        with code.loop(self.rows) as row:
            with self._each_key() as key:
                score: PrimExpr = self.scores[row, key]
                score = tir.math.tanh(score) * tir.const(cap, FLOAT32) if cap else score
                self.scores[row, key] = tir.Select(
                    self._sees(top + row, start, key), score, _HIDDEN
                )
            vectors = (self.scores[row, run_of(k, lanes)] for k in range(0, PAGE, lanes))
            most = lane_sums(code, [code.let("most", reduce(_greater, vectors))], _greater)  # type: ignore[arg-type]
            peak = code.let("peak", _greater(self.peaks[top + row], most))
            self.kept[row] = decay(self.peaks[top + row] - peak).astype(FLOAT64)
            self.peaks[top + row] = peak
            with self._each_key() as key:
                self.scores[row, key] = decay(self.scores[row, key] - peak)
            with code.loop(lanes, "vectorize") as lane:
                total = sum(self.scores[row, k + lane] for k in range(0, PAGE, lanes))
                self.totals[top + row, lane] = self.totals[top + row, lane] * self.kept[row] + total

    def _mix(self, top: PrimExpr, start: PrimExpr, values: BufferVar, ahead: BufferVar) -> None:
        tile, width = self._tile(self.layout.width)
        with self.code.steps(self.layout.width, width) as left:
            tile.clear()
            for key, is_masked in self._keys_seen(top, start):
                self._fetch(ahead, key, left, width)
                with tile.each() as (row, f):
                    element = values[key, left + f].astype(FLOAT32)
                    if is_masked:  # a weight of zero would not hide an element that is not finite
                        element = tir.Select(self._sees(top + row, start, key), element, _ZERO)
                    tile.sums[row, f] += self.scores[row, key] * element
            with tile.each() as (row, f):
                place = top + row, left + f
                self.sums[place] = self.sums[place] * self.kept[row] + tile.sums[row, f]

    def _keys_seen(self, top: PrimExpr, start: PrimExpr) -> Iterator[tuple[PrimExpr, bool]]:
        """Loops over a page's keys: those that all rows of a tile see, then those that some do."""
        first, last = self._position(top), self._position(top + self.rows - 1)
        edges = self._first_seen(first), self._first_seen(last), first + 1, last + 1
        low, shared_low, shared_high, high = (
            self.code.let("edge", op.minimum(op.maximum(edge - start, 0), PAGE)) for edge in edges
        )
        shared = self.code.let("shared", op.maximum(shared_high - shared_low, 0))
        with self.code.loop(shared) as step:
            yield shared_low + step, False
        if not self.is_lone:
            with self.code.loop(high - low - shared) as step:
                skipped = tir.Select(low + step < shared_low, tir.index(0), shared)
                yield self.code.let("key", low + step + skipped), True

    def _finish(self, result: BufferVar, parts: BufferVar, number: PrimExpr) -> None:
        code, width = self.code, self.layout.width
        with code.loop(self.count) as row:
            token, head = (code.named("place", x) for x in self._place(row))
            total = lane_sums(code, [code.let("totals", self.totals[row, run_of(0, self.lanes)])])

            def whole() -> None:
                share = code.let("share", 1.0 / total)
                with code.vectors(self.layout.features, self.lanes) as f:
                    result[self.tile.token + token, head, f] = (self.sums[row, f] * share).astype(
                        FLOAT32
                    )

            def part() -> None:
                with code.vectors(width, self.lanes) as f:
                    parts[number, head, f] = self.sums[row, f]
                parts[number, head, width] = self.peaks[row].astype(FLOAT64)
                parts[number, head, width + 1] = total

            code.cases((not self.is_lone or self.tile.segment == WHOLE, whole), (True, part))

    def _tile(self, extent: int) -> tuple[RegisterTile, int]:
        """The widest whose columns divide an extent, and how many those are."""
        room = min((self.attention.registers - 1) // (self.rows + 1), 8)
        vectors = max(n for n in range(1, room + 1) if extent % (n * self.lanes) == 0)
        tile = RegisterTile(self.code, Shape(self.rows, vectors), self.lanes, FLOAT32)
        return tile, vectors * self.lanes

    def _fetch(self, ahead: BufferVar, row: PrimExpr, left: PrimExpr, width: int) -> None:
        """A lone query waits for memory, so it fetches the next page as it reads this one."""
        for column in range(0, width * self.is_lone, ALIGNMENT // ahead.dtype.itemsize):
            self.code.emit(prefetch(ahead[row, left + column]))

    def _each_key(self) -> AbstractContextManager[PrimExpr]:
        return self.code.across(PAGE // self.lanes, self.lanes)

    def _scratch(self, name: str, *shape: ExprLike) -> BufferVar:
        return self.code.scratch(name, FLOAT32, *shape)


def _greater(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    """It may pass over NaN, which is cheaper. Such a score still has a weight of NaN."""
    return tir.Select(b > a, b, a)
