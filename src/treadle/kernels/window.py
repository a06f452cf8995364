"""Reads a definition as a window that slides over an image, with any number of axes.

That is a pool or a depthwise convolution in any layout, or a short convolution with its channels
first, whose filters share what they read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32, INT32, INT64, DataType
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import find, rewrite, walk
from treadle.kernels.definition import Axes, Definition, can_load_early, joined, known, stride_of
from treadle.lowering.summation import GEMM_TERMS, GEMV_TERMS, SLACK
from treadle.tir import BufferLoad, PrimExpr, Var, builtin, op

MOST_TAPS = 64
"""Along one axis, or of the channels in a group. Those of a line are unrolled."""
LONGEST_WINDOW = 16
"""Along a line, of those that are worth unrolling for each filter of a tile."""
MOST_TERMS, DEPTHWISE_TERMS = GEMM_TERMS, int(SLACK * GEMV_TERMS)
"""The numeric contract takes a longer sum in blocks. Filters that share an image have none."""
_Literal = tir.IntImm | tir.FloatImm


@dataclass(frozen=True)
class Slide:
    """An index of the image: `pixel * stride + tap * dilation + offset`."""

    axis: int
    pixel: Var
    stride: int
    offset: int
    tap: Var | None = None
    dilation: int = 1
    taps: int = 1

    @classmethod
    def of(cls, stage: Definition, image: BufferLoad, pixel: Var) -> Slide | None:
        axes = [k for k, index in enumerate(image.indices) if pixel in set(tir.variables(index))]
        if len(axes) != 1:
            return None
        idle = {a.var: a.domain.min for a in stage.block.iter_vars if a.var not in stage.extents}
        rest = Facts().poly(tir.substitute(image.indices[axes[0]], idle))
        tap = next((var for var in stage.reduced if var in rest.variables), None)
        steps = []
        for var in [pixel] if tap is None else [pixel, tap]:
            step, rest = rest.split(*Poly.of(var).atoms)
            steps.append(step.value or 0)
        if rest.value is None or min(steps) < 1:
            return None
        slide = cls(axes[0], pixel, steps[0], rest.value)
        if tap is None:
            return slide
        return replace(slide, tap=tap, dilation=steps[1], taps=known(stage.extents[tap]) or 0)

    def span(self, pixels: int) -> int:
        """How many columns of the image lie under so many neighbouring windows."""
        return (pixels - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Filters:
    """An axis of the result, along which each `group` of neighbours reads the same pixels."""

    axis: Var
    group: int

    @classmethod
    def of(cls, stage: Definition, image: BufferLoad) -> Filters | None:
        quotients = {x for x in find(tir.FloorDiv, *image.indices) if x.a in stage.extents}
        elsewhere = set(walk(*image.indices, enter=lambda node: node not in quotients))
        unread = [var for var in stage.extents if var not in elsewhere]
        if len(unread) != 1 or unread[0] not in set(stage.spatial[:-1]):
            return None
        count = known(stage.extents[axis := unread[0]]) or 0
        group = math.gcd(count, *(known(x.b) or 1 for x in quotients if x.a is axis))
        return cls(axis, group) if count and group > 1 else None


_Found = tuple[BufferLoad, Slide, Filters | None]


@dataclass(frozen=True, eq=False)
class Source:
    """The image at a `column` of the line, and at the window's other variables.

    It is `value` from the column `low` up to `high`, in a row that is `inside`, and else `filler`.
    """

    column: Var
    value: PrimExpr
    low: PrimExpr
    high: PrimExpr
    inside: PrimExpr
    filler: PrimExpr


@dataclass(frozen=True, eq=False)
class Window:
    """`result = combine(result, term)`, where the term reads the `image` under each tap.

    The `line` is the innermost axis that the window moves along. It is the result's last, if the
    image is planar, and otherwise lies just outside the channels.
    """

    stage: Definition
    combine: type[tir.Add | tir.Max | tir.Min]
    term: PrimExpr
    image: BufferLoad
    line: Slide
    source: Source
    filters: Filters | None = None
    epilogue: Definition | None = None

    @classmethod
    def of(cls, stage: Definition) -> Window | None:
        if stage.is_empty or not stage.spatial or (update := _update(stage)) is None:
            return None
        if any((known(stage.extents[tap]) or math.inf) > MOST_TAPS for tap in stage.reduced):
            return None
        combine, term = update
        if (found := _shared_image(stage, term) or _own_image(stage, term)) is None:
            return None
        image, line, filters = found
        column = Var("column", INT64)
        indices = [column if k == line.axis else x for k, x in enumerate(image.indices)]
        if line.tap in set(tir.variables(*indices)):
            return None
        ends = tir.index(0), image.buffer.shape[line.axis].astype(INT64)
        whole = Source(column, image.buffer[indices], *ends, op.all(), tir.const(0, image.dtype))
        return cls(stage, combine, term, image, line, whole, filters)

    def padded_by(self, padding: Definition) -> Window | None:
        """Reading in place what a stage surrounds with a constant, if that is all that it does."""
        value, source = padding.store.value, self.source
        if padding.store.buffer is not self.image.buffer or not _is_padding(padding):
            return None
        assert isinstance(source.value, BufferLoad)
        assert isinstance(value, tir.Call)
        pairs = zip(padding.store.indices, source.value.indices, strict=True)
        places = {x: index.astype(x.dtype) for x, index in pairs if isinstance(x, Var)}
        condition, inner, filler = (tir.substitute(x, places) for x in value.args)
        low, high, rows = source.low, source.high, []
        for test in op.conjuncts(condition):
            used = set(tir.variables(test))
            if source.column in used:
                match _bound(test, source.column, self.stage):
                    case 1, edge:
                        low = op.maximum(low, edge)
                    case -1, edge:
                        high = op.minimum(high, edge)
                    case _:
                        return None
            elif self.stage.spatial[-1] in used:
                inner = op.if_then_else(test, inner, filler)
            else:
                rows.append(test)
        low, high = map(Facts().simplify, (low, high))
        return replace(self, source=Source(source.column, inner, low, high, op.all(*rows), filler))

    @cached_property
    def run(self) -> Axes:
        """The result's last axes that make one long line, since no window moves within them."""
        stage, line, source = self.stage, self.line, self.source
        is_whole = same_extents([source.low, source.high], [0, stage.extents[line.pixel]])
        if line.tap is not None or (line.stride, line.offset) != (1, 0) or not is_whole:
            return Axes(stage, [line.pixel])
        store = stage.stored({x: x for x in stage.spatial}, self.term, self.epilogue)
        pixel = tir.substitute(source.value, {source.column: line.pixel.astype(INT64)})
        values = [store.buffer[store.indices], store.value, pixel, source.inside]
        return joined(stage, stage.spatial, values)[-1]

    @property
    def is_planar(self) -> bool:
        return self.line.pixel is self.stage.spatial[-1]

    @cached_property
    def is_pool(self) -> bool:
        """Whether a pixel gives the same term under every tap, and to every result."""
        beside = _variables_beside(self.image, self.term)
        return not self.filters and beside.isdisjoint(self.stage.reduced)

    @property
    def rows(self) -> Sequence[Var]:
        """The taps that choose a row of the image."""
        return [var for var in self.stage.reduced if var is not self.line.tap]

    @property
    def taps(self) -> int:
        return math.prod(known(self.stage.extents[var]) or 0 for var in self.stage.reduced)

    @property
    def dtype(self) -> DataType:
        """Of the totals."""
        result = self.stage.store.buffer.dtype
        return FLOAT32 if result.is_float and result.bits < FLOAT32.bits else result

    @property
    def start(self) -> PrimExpr:
        assert isinstance(self.stage.block.init, tir.BufferStore)
        return self.stage.block.init.value.astype(self.dtype)

    def term_of(self, pixel: PrimExpr) -> PrimExpr:
        term: PrimExpr = rewrite(self.term, before=lambda x: pixel if x is self.image else None)
        return term.astype(self.dtype)


def _update(stage: Definition) -> tuple[type[tir.Add | tir.Max | tir.Min], PrimExpr] | None:
    """How a reduction takes in a term, if it can be regrouped and its loads can come early."""
    store, init = stage.store, stage.block.init
    if not (isinstance(init, tir.BufferStore) and isinstance(init.value, _Literal)):
        return None
    if not isinstance(total := store.value, tir.Add | tir.Max | tir.Min) or total.dtype.is_bool:
        return None
    if isinstance(total, tir.Add) and init.value.value != 0:
        return None
    if any(known(axis.domain.min) != 0 for axis in stage.block.iter_vars):
        return None
    for earlier, term in (total.a, total.b), (total.b, total.a):
        if structural_equal(earlier, store.buffer[store.indices]):
            return (type(total), term) if can_load_early(term, store.buffer) else None
    return None


def _own_image(stage: Definition, term: PrimExpr) -> _Found | None:
    """The one load that differs for each result and each tap."""
    images = [x for x in find(BufferLoad, term) if stage.extents.keys() <= set(tir.variables(x))]
    line = _line_of(stage, images[0], term) if len(images) == 1 else None
    return (images[0], line, None) if line else None


def _shared_image(stage: Definition, term: PrimExpr) -> _Found | None:
    """The one load that moves along the last axis, if a few terms of many filters read it."""
    last = stage.spatial[-1]
    images = [x for x in find(BufferLoad, term) if last in set(tir.variables(x))]
    if len(images) != 1 or find(BufferLoad, *(image := images[0]).indices):
        return None
    filters, line = Filters.of(stage, image), Slide.of(stage, image, last)
    if not filters or not line or stride_of(image, last) != Poly.of(line.stride):
        return None
    beside = _variables_beside(image, term)
    if last in beside or filters.axis not in beside:
        return None
    slides = [slide for var in stage.spatial if (slide := Slide.of(stage, image, var))]
    taps, is_strided = {x.tap for x in slides} - {None}, any(x.stride > 1 for x in slides)
    terms = math.prod(known(stage.extents[var]) or 0 for var in stage.reduced)
    if terms > (DEPTHWISE_TERMS if taps >= set(stage.reduced) else MOST_TERMS):
        return None
    is_grouped = filters.group != known(stage.extents[filters.axis])
    is_matmul = stage.reduced and not (taps or is_strided or is_grouped)
    return None if is_matmul else (image, line, filters)


def _line_of(stage: Definition, image: BufferLoad, term: PrimExpr) -> Slide | None:
    """Nothing but the image may vary along it."""
    slides = [Slide.of(stage, image, var) for var in stage.spatial]
    is_pointwise = not stage.reduced and len(stage.loads) > 1  # a convolution with one tap
    if not (is_pointwise or any(x and x.tap is not None for x in slides)):
        return None
    if find(BufferLoad, *image.indices):
        return None
    beside, last = _variables_beside(image, term), stage.spatial[-1]
    *_, inner, planar = None, *(x if x and x.pixel not in beside else None for x in slides)
    if planar and (planar.tap is not None or planar.stride > 1 or inner is None or is_pointwise):
        return planar if stride_of(image, last) == Poly.of(planar.stride) else None
    return inner if last in set(tir.variables(image.indices[-1])) else None


def _variables_beside(image: BufferLoad, term: PrimExpr) -> set[Var]:
    return {x for x in walk(term, enter=lambda node: node is not image) if isinstance(x, Var)}


def _is_padding(stage: Definition) -> bool:
    value = stage.store.value
    if stage.is_reduction or not builtin.is_call(value, builtin.IF_THEN_ELSE):
        return False
    assert isinstance(value, tir.Call)
    condition, inner, filler = value.args
    inner = inner.value if isinstance(inner, tir.Cast) else inner
    named = {x for x in stage.store.indices if isinstance(x, Var)}
    return (
        isinstance(inner, BufferLoad)
        and isinstance(filler, _Literal)
        and not find(BufferLoad, condition)
        and all(axis.var in named for axis in stage.block.iter_vars)
    )


def _unnarrowed(position: PrimExpr) -> PrimExpr:
    """An axis is narrowed only to a type that holds its extent."""
    if isinstance(position, tir.Cast) and position.value.dtype in (INT32, INT64):
        return _unnarrowed(position.value) if position.dtype in (INT32, INT64) else position
    return position.astype(INT64) if position.dtype is INT32 else position


def _bound(test: PrimExpr, column: Var, stage: Definition) -> tuple[int, PrimExpr] | None:
    """`1, edge` if a test means `column >= edge`, and `-1, edge` if it means `column < edge`."""
    facts = Facts()
    if isinstance(test, tir.LT | tir.LE | tir.GT | tir.GE):
        test = type(test)(_unnarrowed(test.a), _unnarrowed(test.b))
    if len(slacks := facts.slacks(test) or []) != 1:
        return None
    sign, rest = slacks[0].split(*Poly.of(column).atoms)
    if sign.value not in (1, -1) or not rest.variables.isdisjoint([column, *stage.extents]):
        return None
    return (1, -facts.expr(rest)) if sign.value == 1 else (-1, facts.expr(rest + 1))
