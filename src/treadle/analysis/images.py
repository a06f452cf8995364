"""The set of points that a tuple of indices takes as some variables run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.analysis.regions import Domains, Span, range_of
from treadle.arith import Atom, Facts, Poly
from treadle.arith.facts import reads_state
from treadle.dtype import INT64
from treadle.tir import PrimExpr, Var, op

_ZERO = Poly.of(0)
_MAX_STEPS = 64
"""A bound on the changes of variables, any number of which is correct."""


def substituted(poly: Poly, values: Mapping[Var, Poly], facts: Facts) -> Poly:
    """Replace variables, and simplify what that allows."""

    def of_atom(atom: Atom) -> Poly:
        if atom.variables.isdisjoint(values):
            return Poly.of(atom)
        if isinstance(atom.leaf, Var):
            return values[atom.leaf]
        if atom.leaf is not None:
            used = {v: facts.expr(values[v], v.dtype) for v in atom.variables if v in values}
            return facts.poly(tir.substitute(atom.leaf, used))
        a, b = (substituted(arg, values, facts) for arg in atom.args)
        if atom.kind in (tir.Min, tir.Max):
            return facts.minimum(a, b) if atom.kind is tir.Min else facts.maximum(a, b)
        return facts.divide(a, b)[atom.kind is tir.FloorMod]

    if poly.variables.isdisjoint(values):
        return poly
    total = _ZERO
    for monomial, coefficient in poly.terms.items():
        term = Poly.of(coefficient)
        for atom in monomial:
            term *= of_atom(atom)
        total += term
    return facts.recombined(total)


def is_data_dependent(poly: Poly) -> bool:
    """Whether an index holds anything but arithmetic on variables."""
    return any(
        any(map(is_data_dependent, atom.args)) if atom.leaf is None else reads_state(atom.leaf)
        for atom in poly.atoms
    )


@dataclass(frozen=True)
class Box:
    """The points of `spans` at which no guard is negative. Guards name a point by `axes`."""

    spans: list[Span]
    axes: list[Var]
    guards: list[Poly]

    def guards_at(self, point: Sequence[Poly], facts: Facts) -> list[Poly]:
        values = dict(zip(self.axes, point, strict=True))
        return [substituted(guard, values, facts) for guard in self.guards]

    def holds(self, point: Sequence[Poly], facts: Facts) -> bool:
        """Whether a point is sure to be in the set."""
        slacks = self.guards_at(point, facts)
        for (first, last), index in zip(self.spans, point, strict=True):
            slacks += [index - first, last - index]
        return all(facts.nonnegative(facts.recombined(slack)) for slack in slacks)


class Image:
    """Indices over `domains`, where `condition` holds. Other variables are parameters.

    It changes variables to undo the splits and fuses that the indices show. The set stays the
    same, but where it is a box, each index comes to be one variable and an offset.
    """

    def __init__(
        self, indices: Sequence[Poly], domains: Domains, condition: PrimExpr, facts: Facts
    ) -> None:
        self._facts = facts.copy()
        self._indices = list(indices)
        self._guards: list[Poly] = []
        self._extents: dict[Var, Poly] = {}
        self._is_exact = not any(map(is_data_dependent, indices))
        for part in op.conjuncts(condition):
            slacks = facts.slacks(part)
            if slacks is None or any(map(is_data_dependent, slacks)):
                self._is_exact = False
            else:
                self._guards += slacks
        for var, domain in domains.items():
            self._extents[var] = facts.poly(domain.extent)
        for var, domain in domains.items():
            if (first := facts.poly(domain.min)) != 0:
                self._change({var: first + self._fresh(self._extents[var])})
        if any(
            self._moves(extent) or is_data_dependent(extent) for extent in self._extents.values()
        ):
            self._is_exact = False
            return
        for _ in range(_MAX_STEPS):
            if not (self._narrow() or self._unsplit() or self._unfuse()):
                break

    def bounds(self) -> list[Span | None]:
        """For each index, a range that holds all its values, if one is found."""
        domains = {
            var: range_of((_ZERO, extent - 1), INT64, self._facts)
            for var, extent in self._extents.items()
        }
        spans = [self._facts.relaxed(index, domains) for index in self._indices]
        return [
            None if span is None or any(map(is_data_dependent, span)) else span for span in spans
        ]

    def box(self) -> Box | None:
        """The set exactly, if it is a box."""
        axes = [Var(f"axis{k}", INT64) for k in range(len(self._indices))]
        values: dict[Var, Poly] = {}
        spans = []
        for axis, index in zip(axes, self._indices, strict=True):
            steps = self._linear_terms(index)
            base, reach = index, _ZERO
            if len(steps) == 1:
                [(var, step)] = steps.items()
                if var in values or step.value not in (1, -1):
                    return None
                base, reach = index - step * Poly.of(var), step * (self._extents[var] - 1)
                values[var] = (Poly.of(axis) - base) * step
            if self._moves(base):
                return None
            spans.append((base + reach, base) if -1 in steps.values() else (base, base + reach))
        guards = [substituted(guard, values, self._facts) for guard in self._guards]
        if not self._is_exact or any(map(self._moves, guards)):
            return None
        return Box(spans, axes, guards)

    def _moves(self, poly: Poly) -> bool:
        return not poly.variables.isdisjoint(self._extents)

    def _linear_terms(self, poly: Poly) -> dict[Var, Poly]:
        """The running variables that are terms of a sum, with their strides."""
        variables = (atom for atom in poly.atoms if atom.leaf in self._extents)
        strides = {atom.leaf: poly.split(atom)[0] for atom in variables}
        return {v: s for v, s in strides.items() if isinstance(v, Var) and not self._moves(s)}

    def _sums(self) -> Iterator[Poly]:
        stack = [*self._indices, *self._guards]
        while stack:
            poly = stack.pop()
            yield poly
            stack += [arg for atom in poly.atoms for arg in atom.args]

    def _fresh(self, extent: Poly) -> Poly:
        if extent == 1:
            return _ZERO
        var = Var("x", INT64)
        self._facts.limit(var, _ZERO, extent - 1)
        self._extents[var] = extent
        return Poly.of(var)

    def _change(self, values: Mapping[Var, Poly]) -> None:
        self._indices = [substituted(index, values, self._facts) for index in self._indices]
        self._guards = [substituted(guard, values, self._facts) for guard in self._guards]
        self._extents = {
            var: substituted(extent, values, self._facts)
            for var, extent in self._extents.items()
            if var not in values
        }

    def _narrow(self) -> bool:
        """Drop a guard that always holds, or that only shortens one variable's range."""
        used = frozenset().union(*(index.variables for index in self._indices))
        for position, guard in enumerate(self._guards):
            if self._facts.nonnegative(guard):
                del self._guards[position]
                return True
            for var, stride in self._linear_terms(guard).items():
                if stride.value is None or stride.value >= 0:
                    continue
                if var not in used and all(self._falls_with(g, var) for g in self._guards):
                    self._change({var: _ZERO})  # if any value passes the guards, the first does
                    return True
                rest = guard - stride * Poly.of(var)
                extent = self._facts.divide(rest, -stride)[0] + 1
                if not self._moves(rest) and self._shortens(var, extent):
                    del self._guards[position]
                    self._change({var: self._fresh(extent)})
                    return True
        return False

    def _shortens(self, var: Var, extent: Poly) -> bool:
        """A constant extent is worth more than a tight one that is not."""
        is_simple = extent.value is not None or self._extents[var].value is None
        return is_simple and self._facts.nonnegative(self._extents[var] - extent)

    def _falls_with(self, guard: Poly, var: Var) -> bool:
        stride = self._linear_terms(guard).get(var, _ZERO)
        return (
            var not in (guard - stride * Poly.of(var)).variables and self._facts.sign(-stride) > 0
        )

    def _unsplit(self) -> bool:
        """Join two variables that occur only as `outer * step + inner`, and leave no gaps."""
        tried = set()
        for poly in self._sums():
            strides = self._linear_terms(poly)
            for inner, outer in itertools.permutations(strides, 2):
                step, rest = divmod(strides[outer], strides[inner])
                if rest == 0 and (outer, inner) not in tried and self._tiles(outer, inner, step):
                    tried.add((outer, inner))
                    if self._join(outer, inner, step):
                        return True
        return False

    def _tiles(self, outer: Var, inner: Var, step: Poly) -> bool:
        width = self._extents[inner]
        slacks = (step - 1, width - step, self._extents[outer] - 1)
        return step == width or all(self._facts.interval(slack)[0] >= 0 for slack in slacks)

    def _join(self, outer: Var, inner: Var, step: Poly) -> bool:
        extent = (self._extents[outer] - 1) * step + self._extents[inner]
        joined = self._fresh(extent)
        values = {inner: joined - Poly.of(outer) * step}
        polys = (substituted(p, values, self._facts) for p in (*self._indices, *self._guards))
        if any(outer in poly.variables for poly in polys):
            return False
        self._change({outer: _ZERO, inner: joined})
        return True

    def _unfuse(self) -> bool:
        """Cut a variable that is divided into its quotient and its remainder."""
        for atom in (atom for poly in self._sums() for atom in poly.atoms):
            if atom.kind not in (tir.FloorDiv, tir.FloorMod):
                continue
            dividend, divisor = atom.args
            var = dividend.atom and dividend.atom.leaf
            if not isinstance(var, Var) or var not in self._extents or self._moves(divisor):
                continue
            extent = self._extents[var]
            count, rest = divmod(extent, divisor)
            if self._facts.sign(divisor) > 0 and (rest == 0 or divisor.value is not None):
                if rest != 0:
                    count = self._facts.divide(extent + divisor - 1, divisor)[0]
                    self._guards.append(extent - 1 - dividend)
                self._change({var: self._fresh(count) * divisor + self._fresh(divisor)})
                return True
        return False
