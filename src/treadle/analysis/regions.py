"""Rectangular regions of buffers: their hulls, and what they become as loops run."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.dtype import DataType
from treadle.tir import BufferRegion, MatchBufferRegion, PrimExpr, Range, Var, builtin, op

Domains = Mapping[Var, Range]
Span = tuple[Poly, Poly]
"""The first and the last integer of a range."""


def span_of(axis: Range, facts: Facts) -> Span:
    first = facts.poly(axis.min)
    return first, first + facts.poly(axis.extent) - 1


def range_of(span: Span, dtype: DataType, facts: Facts) -> Range:
    extent = facts.recombined(span[1] - span[0] + 1)
    return Range.from_min_extent(facts.expr(span[0], dtype), facts.expr(extent, dtype))


def union(spans: Sequence[Span], facts: Facts) -> Span:
    lows, highs = zip(*spans, strict=True)
    return functools.reduce(facts.minimum, lows), functools.reduce(facts.maximum, highs)


def relaxed(region: BufferRegion, loops: Domains, facts: Facts | None = None) -> BufferRegion:
    """A region that holds this one at every iteration of `loops`."""

    def widen(axis: Range, size: PrimExpr) -> Range:
        if not any(var in loops for var in tir.variables(axis)):
            return axis
        known = facts or Facts()
        first, last = (known.relaxed(end, loops) for end in span_of(axis, known))
        if first is None or last is None:
            return Range(size)
        return range_of((first[0], last[1]), axis.min.dtype.scalar, known)

    if not loops:
        return region
    return BufferRegion(region.buffer, list(map(widen, region.region, region.buffer.shape)))


def hull(regions: Sequence[BufferRegion], facts: Facts | None = None) -> BufferRegion:
    """The least region that holds several of one buffer."""
    known = facts or Facts()

    def join(axes: Sequence[Range]) -> Range:
        spans = [span_of(axis, known) for axis in axes]
        if len(set(spans)) == 1:
            return axes[0]
        return range_of(union(spans, known), axes[0].min.dtype.scalar, known)

    axes = zip(*(region.region for region in regions), strict=True)
    return BufferRegion(regions[0].buffer, list(map(join, axes)))


def narrowed(loops: Domains, condition: PrimExpr) -> Domains:
    """The domains of loops where a condition holds, as far as it bounds single variables."""
    domains, facts = dict(loops), Facts()
    for part in op.conjuncts(condition):
        if builtin.is_call(part, builtin.LIKELY):
            [part] = part.args  # type: ignore[attr-defined]
        for slack in facts.slacks(part) or ():
            moving = [atom for atom in slack.atoms if not atom.variables.isdisjoint(domains)]
            if len(moving) != 1 or not isinstance(var := moving[0].leaf, Var):
                continue
            factor, rest = slack.split(moving[0])
            if not factor.value or rest.value is None:
                continue
            first, last = span_of(domains[var], facts)
            if factor.value > 0:
                first = facts.maximum(first, Poly.of(-(rest.value // factor.value)))
            else:
                last = facts.minimum(last, Poly.of(rest.value // -factor.value))
            domains[var] = range_of((first, last), var.dtype, facts)
    return domains


def through_view(view: MatchBufferRegion, region: BufferRegion) -> BufferRegion:
    """The part of a view's source that a region of the view stands for."""
    source, facts = view.source.region, Facts()
    dropped = len(source) - len(region.region)
    moved = [
        Range.from_min_extent(facts.simplify(whole.min + part.min), part.extent)
        for whole, part in zip(source[dropped:], region.region, strict=True)
    ]
    return BufferRegion(view.source.buffer, [*source[:dropped], *moved])


def contains(outer: Span, inner: Span, facts: Facts) -> bool:
    gaps = inner[0] - outer[0], outer[1] - inner[1]
    return all(facts.nonnegative(facts.recombined(gap)) for gap in gaps)
