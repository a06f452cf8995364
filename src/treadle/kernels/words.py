"""Rewrites a contraction of short integers as one of dot products, on int32 words of its depth.

A factor that the dot product cannot take as it is may be a short integer plus an offset: a zero
point, or 128 for a byte of the other sign. Sums of the factors, taken ahead, make up for those:

    sum((a + a0) * (b + b0)) = sum(a * b) + a0 * sum(b) + b0 * (sum(a) + a0 * depth)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from treadle import tir
from treadle.arith import Facts
from treadle.arith.bounds import Bounds
from treadle.arith.wrapping import Ranges
from treadle.dtype import INT32, INT64, DataType
from treadle.ir.traversal import find
from treadle.kernels.blocking import Line
from treadle.kernels.contraction import Contraction, Factor, Term
from treadle.kernels.definition import Axes, Definition, Point, is_dense, joined, known
from treadle.kernels.shuffles import lane_sums, run_of
from treadle.te.procedure import Procedure
from treadle.tir import IterVar, PrimExpr, Var, builtin, op
from treadle.tir.dots import Dot, word_of

Loader = Callable[["Words", Point], PrimExpr]
"""Gives a vector of a factor's words, for the row or column at a point."""
_SUMMED_VECTORS = 4
"""Of neighbouring columns, so that their sums take whole cache lines."""


@dataclass(frozen=True, eq=False)
class Words(Factor):
    """A factor whose value is a word of neighbouring terms. Zeros fill the last word.

    `short` is the term at a `position` in the depth's last run, which has `count` of them.
    """

    short: PrimExpr
    position: Var
    count: PrimExpr

    @property
    def per_word(self) -> int:
        return INT32.bits // self.short.dtype.bits

    @property
    def is_dense_in_depth(self) -> bool:
        return is_dense(self.short, self.position)

    def along(self, code: Procedure, line: Line, lanes: int) -> Iterator[tuple[PrimExpr, Loader]]:
        """Opens a loop over a line's whole vectors, and then a branch for the rest.

        Each gives its first step, and what loads either factor's vector there: as consecutive
        terms, since word by word they would be gathered.
        """
        start, width = line.first * self.per_word, lanes * self.per_word
        length = line.length * self.per_word
        if not Facts().prove(self.count % self.per_word == 0):
            length = op.minimum(length, self.count - start)

        def loader(first: PrimExpr, is_whole: bool) -> Loader:
            def load(factor: Words, point: Point) -> PrimExpr:
                terms = code.scratch("terms", factor.short.dtype, width)
                with code.loop(width, "vectorize") as lane:
                    term = factor.side.stage.at({**point, **line.outer}, factor.short)
                    term = tir.substitute(term, {factor.position: start + first + lane})
                    is_inside = is_whole or first + lane < length
                    terms[lane] = op.if_then_else(is_inside, term, tir.const(0, term.dtype))
                return builtin.reinterpret(INT32.with_lanes(lanes), terms[run_of(0, width)])

            return load

        with code.loop(length // width) as vector:
            yield vector * lanes, loader(vector * width, is_whole=True)
        with code.if_scope(length % width > 0):
            yield length // width * lanes, loader(length // width * width, is_whole=False)


class _InWords(Contraction):
    @cached_property
    def runs(self) -> list[Axes]:
        """The words are a run of their own."""
        *outer, word = self.depth.variables
        return [*joined(self.stage, outer, self.term.parts), Axes(self.stage, [word])]


@dataclass(frozen=True, eq=False)
class _Split:
    """A factor as a `short` integer, and an `offset` that is the same all along the depth."""

    short: PrimExpr
    offset: PrimExpr | None = None

    @classmethod
    def of(cls, factor: Factor, dtype: DataType) -> _Split | None:
        value, depth = factor.value, set(factor.side.stage.reduced)
        options = [(value, tir.const(0))]
        if isinstance(value, tir.Add | tir.Sub) and find(tir.BufferLoad, value.a):  # noqa: SIM102
            if depth.isdisjoint(tir.variables(value.b)):
                options.append((value.a, value.b if isinstance(value, tir.Add) else -value.b))
        middle = 1 << dtype.bits - 1
        for shift, (rest, offset) in itertools.product((0, middle, -middle), options):
            if Ranges().held(rest).within(Bounds(*(end + shift for end in dtype.limits))):
                is_plain = rest is value and not shift
                return cls((rest - shift).astype(dtype), None if is_plain else offset + shift)
        return None


@dataclass(frozen=True, eq=False)
class Wording:
    """How a contraction takes a dot product, whose words are of one `run` of the depth."""

    plain: Contraction
    dot: Dot
    run: Axes
    a: _Split
    b: _Split
    is_swapped: bool
    """Whether the dot product takes the columns' word first."""

    @classmethod
    def of(cls, product: Contraction, dot: Dot) -> Wording | None:
        """Of a product with int64 axes, with the fewest sums. None unless it is proved exact."""
        starts = {known(axis.domain.min) for axis in product.stage.block.iter_vars}
        if product.term.dot or product.dtype is not INT32 or starts != {0}:
            return None
        if (run := _run_for_words(product, INT32.bits // dot.operands[0].bits)) is None:
            return None
        found = []
        for is_swapped, dtypes in (False, dot.operands), (True, dot.operands[::-1]):
            a, b = map(_Split.of, (product.a, product.b), dtypes)
            found += [cls(product, dot, run, a, b, is_swapped)] if a and b else []
        return min(found, key=lambda x: (x.sums_columns, x.b.offset is not None), default=None)

    @property
    def sums_columns(self) -> bool:
        """Whether the factor that has the columns is read twice."""
        return self.a.offset is not None

    def product(self, correction: PrimExpr | int = 0) -> Contraction:
        """In words, with so much added to each sum."""
        plain, block, run = self.plain, self.plain.stage.block, self.run
        per_word, word = INT32.bits // self.a.short.dtype.bits, Var("word", INT64)
        position = Var("position", INT64)

        def packed(short: PrimExpr) -> PrimExpr:
            def term(k: int) -> PrimExpr:
                at = word * per_word + k
                value = tir.substitute(short, {position: at})
                is_inside = k == 0 or Facts().prove(run.count % per_word == 0) or at < run.count
                return op.if_then_else(is_inside, value, tir.const(0, value.dtype))

            return word_of([term(k) for k in range(per_word)])

        point = run.at(position)
        shorts = [tir.substitute(x.short, point) for x in (self.a, self.b)]
        values = list(map(packed, shorts))
        first, second = values[::-1] if self.is_swapped else values
        words = tir.Range(tir.index(0), op.ceildiv(run.count, per_word))
        axes = [axis for axis in block.iter_vars if axis.var not in point]
        store, init = plain.stage.store, block.init
        assert isinstance(init, tir.BufferStore)
        total = store.buffer[store.indices] + self.dot(tir.const(0), first, second)
        stage = Definition(
            block.replace(
                iter_vars=[*axes, IterVar(words, word, IterVar.CommReduce)],
                body=store.replace(value=total),
                init=init.replace(value=init.value + correction),
            )
        )
        a, b = (
            Words(value, Axes(stage, factor.side.variables), short, position, run.count)
            for value, factor, short in zip(values, (plain.a, plain.b), shorts, strict=True)
        )
        batch, depth = Axes(stage, plain.batch.variables), Axes(stage, stage.reduced)
        return _InWords(stage, batch, depth, a, b, Term(first, second, self.dot), plain.epilogue)

    def corrected(self, code: Procedure, lanes: int) -> Contraction:
        """Write the loops that sum the factors, and give the product that makes use of those."""
        product, a0, b0 = self.product(), self.a.offset, self.b.offset
        correction: PrimExpr = tir.const(0)
        if b0 is not None:
            correction = _summed(code, product, product.a, lanes)
            correction += 0 if a0 is None else a0 * self.plain.depth.count.astype(INT32)
            correction *= b0
        if a0 is not None:
            correction += a0 * _summed(code, product, product.b, lanes)
        return self.product(correction)


def _run_for_words(product: Contraction, per_word: int) -> Axes | None:
    """The last, unless it is as short as a window. Integers may be added in any order."""

    def length(run: Axes) -> float:
        return known(run.count) or math.inf

    last = product.runs[-1]
    run = last if length(last) >= 2 * per_word else max(product.runs, key=length)
    return run if length(run) > per_word else None


def _summed(code: Procedure, product: Contraction, factor: Factor, lanes: int) -> PrimExpr:
    """The sum of a factor's terms, at the point of the result. It is a dot product with ones."""
    assert isinstance(factor, Words)
    batch, side, (*outer, run) = product.batch, factor.side, product.runs
    sums = code.scratch("factor_sums", INT32, *batch.extents, *side.extents, 1)
    ones = word_of([tir.const(1, factor.short.dtype)] * factor.per_word)
    dot = Dot.taking(factor.short.dtype, DataType(f"int{factor.short.dtype.bits}"))
    assert dot is not None
    is_deep = factor.is_dense_in_depth or not side.variables
    vectors, vector = 1 if is_deep else _SUMMED_VECTORS, run_of(0, lanes)
    width = 1 if is_deep else vectors * lanes
    tasks = batch.count, op.ceildiv(side.count, width)
    with code.grid(tasks, product.depth.count * width // lanes + 1) as (matrix, group):
        total, first = code.scratch("total", INT32, vectors * lanes), group * width
        with code.across(vectors, lanes) as lane:
            total[lane] = 0
        with code.grid([x.count for x in outer]) as steps:
            point = {v: at for x, k in zip(outer, steps, strict=True) for v, at in x.at(k).items()}
            line = Line(run, batch.at(matrix) | point, tir.index(0), run.count, tir.index(0))
            if is_deep:
                for _, load in factor.along(code, line, lanes):
                    words = load(factor, side.at(first)), tir.Broadcast(ones, tir.const(lanes))
                    total[vector] = dot(total[vector], *words)
            else:
                with (
                    code.loop(run.count) as step,
                    code.across(vectors, lanes) as lane,
                    code.if_scope(first + lane < side.count),
                ):
                    word = factor.at({**line.at(step), **side.at(first + lane)})
                    total[lane] = dot(total[lane], word, ones)
        with code.loop(op.minimum(side.count - first, width)) as lane:
            place = *batch.at(matrix).values(), *side.at(first + lane).values(), 0
            sums[place] = lane_sums(code, [total[vector]]) if is_deep else total[lane]
    return sums[(*batch.variables, *side.variables, 0)]
