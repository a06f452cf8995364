"""The rule for a matrix product or a convolution: it gives the block plans for the GEMM driver."""

from __future__ import annotations

import math
from dataclasses import replace

from treadle import tir
from treadle.autoschedule.choices import choose
from treadle.autoschedule.stages import Stage
from treadle.dtype import INT32
from treadle.kernels.contraction import Contraction
from treadle.kernels.definition import Definition, is_dense, known
from treadle.kernels.index_types import widened
from treadle.kernels.microkernels import (
    NARROWEST,
    STEPS_IN_HALVES,
    Shape,
    is_narrow,
    microkernels_of,
    outer_shapes,
    with_room_to_unpack,
)
from treadle.kernels.plan import PANEL_WIDTH, PLANS, Plan, Reading
from treadle.kernels.words import Wording, Words
from treadle.lowering.summation import GEMM_TERMS, GEMV_TERMS
from treadle.target import Cpu
from treadle.tir.dots import Dot

_WORD_TERMS = 1024
"""Exact sums need no blocks, and a panel that is read to its end streams best."""
_GEMV_VECTORS, _DOT_STREAMS = 4, 8
"""The sums of a one-row tile, in place and of dot products."""
_GEMV_STREAMS, _STREAMS = 4, 16
"""So many rows of a matrix are read side by side in place, for one row of results and for more."""
_IN_PLACE_ROWS, _DOT_ROWS = 16, 48
"""With more rows, packing the other operand costs less than it saves."""
_SHORT_ROW = 256
_DEQUANTIZED_ROWS = 16
_FEWEST_MATRIX_WORDS = 8
_TINY = 1024
"""A batch of matrices with no more elements is read almost in order, with no need to prefetch."""
_SHORTEST_DOT = 8
"""In vectors. A shorter one takes longer to add across its lanes than to multiply."""


def contraction_in(stage: Definition) -> Contraction | None:
    product = None if stage.is_empty else Contraction.of(stage)
    return product and product.along_last_axis()


def plan_contraction(stage: Stage, cpu: Cpu) -> None:
    product = contraction_in(stage)
    assert product is not None
    if PLANS not in stage.block.annotations:
        plans = _plans_in_words(stage, cpu) or _Planner(product, cpu).plans()
        stage.sch.annotate(stage.rv, PLANS, [plan.written() for plan in plans])


def _plans_in_words(stage: Stage, cpu: Cpu) -> list[Plan]:
    """For short integers, by the fastest dot product that is exact for them."""
    if stage.store.buffer.dtype is not INT32:
        return []
    realize = widened(stage.site.stmt)  # as the driver will see it
    assert isinstance(realize, tir.BlockRealize)
    product = contraction_in(Definition(realize.block))
    assert product is not None
    dots = microkernels_of(cpu, of_words=True).exact
    wordings = [x for dot in dots if (x := Wording.of(product, dot))]
    if not wordings:
        return []
    # With few rows, a second pass over the weights costs more than a slower dot product.
    frugal = min(wordings, key=lambda x: x.sums_columns)
    best = frugal if (known(product.a.side.count) or math.inf) <= _IN_PLACE_ROWS else wordings[0]
    plans = _Planner(best.product(), cpu).plans()
    return [replace(x, dot=(frugal if x.most_rows else best).dot.value) for x in plans]


class _Planner:
    def __init__(self, product: Contraction, cpu: Cpu) -> None:
        self._product, self._cpu = product, cpu
        self._rows, self._columns = known(product.a.side.count), known(product.b.side.count)
        self._lanes, self._of_words = cpu.lanes(product.dtype), product.term.dot is not None
        self._microkernels = microkernels_of(cpu, self._of_words)

    def plans(self) -> list[Plan]:
        """The variant for few rows comes first. Only those that the sizes may call for are kept."""
        if width := int(self._product.stage.block.annotations.get(PANEL_WIDTH, 0)):
            return self._panels(width)
        plans = []
        for plan in self._dot() or self._in_place():
            if plan.most_rows and (self._rows or 0) > plan.most_rows:
                continue
            plans.append(plan)
            is_wide = self._columns is not None or plan.reading is Reading.DOT
            if is_wide and (self._rows is not None or not plan.most_rows):
                return plans
        return [*plans, self._outer(Reading.PACKED)]

    def _panels(self, width: int) -> list[Plan]:
        """Many rows share the work of dequantising weights to floats, or of making words."""
        product, plan = self._product, self._outer(Reading.PANELS, width)
        is_dequantized = product.b.load.dtype.is_int and product.factor_dtype.is_float
        is_converted = is_dequantized or isinstance(product.b, Words)
        if not is_converted or (self._rows or math.inf) <= _DEQUANTIZED_ROWS:
            return [plan]
        few = [] if self._rows else [replace(plan, most_rows=_DEQUANTIZED_ROWS)]
        return [*few, replace(plan, reading=Reading.PACKED)]

    def _dot(self) -> list[Plan]:
        run, lanes, columns = self._product.runs[-1], self._lanes, self._columns
        if self._product.term.scale is not None:
            return []
        if not (self._product.a.is_dense_in_depth and self._product.b.is_dense_in_depth):
            return []
        length, shape = known(run.count) or _SHORTEST_DOT * lanes, self._microkernels.dot
        if length < lanes:
            return []
        width = min(lanes, 1 << ((columns or lanes) - 1).bit_length())
        shape = Shape(min(shape.rows, self._rows or shape.rows), min(shape.vectors, width))
        most = _DOT_ROWS if length >= _SHORTEST_DOT * lanes else shape.rows
        plan = self._plan(Reading.DOT, shape, lanes, width, GEMV_TERMS * lanes)
        if is_narrow(lanes, columns, length):
            return [plan]
        one = replace(plan, rows=1, vectors=min(width, _DOT_STREAMS), prefetches=0, most_rows=1)
        return [one, replace(plan, most_rows=most)]

    def _in_place(self) -> list[Plan]:
        """One row reads few streams, whole, which the processor foresees better than we could."""
        b, few = self._product.b, self._outer(Reading.IN_PLACE)
        per_word = b.per_word if isinstance(b, Words) else 1

        def reading(plan: Plan, streams: int, most_rows: int) -> Plan:
            terms = max(streams * b.packing // per_word, 2)
            plan = replace(plan, depth_block=min(terms, GEMV_TERMS), most_rows=most_rows)
            return self._within_columns(replace(plan, unroll=max(plan.unroll, b.packing)))

        one = replace(few, rows=1, vectors=_GEMV_VECTORS, prefetches=0)
        # Short rows, as a batch's usually are, follow each other in a few pages.
        has_short_rows = (
            self._columns <= _SHORT_ROW if self._columns else self._product.batch.variables
        )
        plans = [reading(one, GEMV_TERMS // 2 if has_short_rows else _GEMV_STREAMS, 1)]
        if is_dense(b.value, b.side.variables[-1]):
            return [*plans, reading(few, _STREAMS, _IN_PLACE_ROWS)]
        return plans if self._rows == 1 else []

    def _within_columns(self, plan: Plan) -> Plan:
        columns = self._columns or plan.vectors * plan.lanes
        lanes = min(plan.lanes, 1 << columns.bit_length() - 1)
        vectors = min(plan.vectors, columns // lanes)
        return replace(plan, vectors=vectors, lanes=lanes, width=vectors * lanes)

    def _outer(self, reading: Reading, width: int = 0) -> Plan:
        lanes, columns = self._lanes, width or self._columns
        while columns and lanes > NARROWEST and lanes >= 2 * columns:
            lanes //= 2
        # Panels of plain integers have the width of a tile that takes no words.
        of_words = self._of_words and not (width and isinstance(self._product.b, Words))
        shapes = outer_shapes(self._cpu, self._product.dtype, self._rows, columns, of_words)
        if width:  # which may have been chosen for another processor
            lanes = math.gcd(lanes, width)
            shapes = [x for x in shapes if x.vectors * lanes == width] or [Shape(1, width // lanes)]
        if self._product.term.dot is Dot.NIBBLES:
            shapes = [with_room_to_unpack(self._cpu, shape) for shape in shapes]
        shape, terms = choose("tile", shapes[:6]), GEMV_TERMS if self._rows == 1 else GEMM_TERMS
        terms = _WORD_TERMS if self._of_words and reading is Reading.PANELS else terms
        plan = self._plan(reading, shape, lanes, shape.vectors * lanes, terms)
        narrows = reading is Reading.PACKED and columns is None
        return replace(plan, unroll=choose("unroll sum", (2, 1, 4)), narrows=int(narrows))

    def _plan(self, reading: Reading, shape: Shape, lanes: int, width: int, terms: int) -> Plan:
        depth = known(self._product.depth.count) or math.inf
        is_tiny = max(self._rows or math.inf, self._columns or math.inf) * depth <= _TINY
        return Plan(
            reading,
            *shape,
            lanes,
            width,
            terms // choose("K-blocks in a block of the sum", (1, 2)),
            self._cpu.l2_bytes // choose("cache blocks in L2", (2, 4, 1)),
            prefetches=choose("prefetch", (0, 1) if is_tiny else (1, 0)),
            tasks_per_thread=choose("tasks for a thread", (16, 4, 64)),
            in_halves=int(self._sums_in_halves()),
            in_matrices=int(reading is not Reading.DOT and self._takes_matrices()),
        )

    def _takes_matrices(self) -> bool:
        """A short line does not repay the shuffles of the sums."""
        words = known(self._product.runs[-1].count) or math.inf
        is_long = self._product.term.dot is Dot.S8_S8 and words >= _FEWEST_MATRIX_WORDS
        return is_long and self._microkernels.has_matrices

    def _sums_in_halves(self) -> bool:
        term, steps = self._product.term, known(self._product.runs[-1].count) or math.inf
        is_short = term.scale is not None and term.dot is Dot.NIBBLES and steps <= STEPS_IN_HALVES
        return is_short and self._microkernels.bytes_dot is Dot.PAIRS
