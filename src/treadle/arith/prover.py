"""Inequalities, quotients and remainders of polynomials, given the ranges of their variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from treadle.arith.polynomial import Atom, Monomial, Poly
from treadle.tir import Call, FloorDiv, FloorMod, Max, Min, SizeVar, Var
from treadle.tir.builtin import CHECKED_INDEX, VSCALE

R = TypeVar("R")
Interval = tuple[float, float]
"""Inclusive bounds. Each is an integer or an infinity."""

_ZERO = Poly.of(0)
_STEPS = 40
"""How many eliminations one proof may try. A proof that runs out fails, which is always safe."""


class Prover:
    """Holds what is known, and reasons on unbounded integers. A divisor is never zero."""

    def __init__(self) -> None:
        self._ranges: dict[Var, tuple[Poly, Poly]] = {}
        self._depths: dict[Var, int] = {}
        self._limits: dict[Atom, Interval] = {}
        self._assumed: list[Poly] = []
        self._forget()

    def _forget(self) -> None:
        """Drop what was derived, since more may be derivable now."""
        self._intervals: dict[Atom, Interval] = {}
        self._proofs: dict[Poly, bool] = {}
        self._divisions: dict[tuple[Poly, Poly], tuple[Poly, Poly]] = {}
        self._steps = 0

    def copy(self) -> Self:
        """The two share what has been derived, until one of them learns more."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._ranges, other._depths = self._ranges.copy(), self._depths.copy()
        other._limits, other._assumed = self._limits.copy(), self._assumed.copy()
        return other

    def limit(self, var: Var, low: Poly, high: Poly) -> None:
        """Record that `low <= var <= high`, where the bounds use only earlier variables."""
        self._ranges[var] = low, high
        self._depths.setdefault(var, len(self._depths) + 1)
        self._forget()

    def suppose(self, nonnegative: Poly) -> None:
        """Record that a polynomial is not negative."""
        offset = nonnegative.offset
        [(monomial, scale), *more] = (nonnegative - offset).terms.items() or [((), 1)]
        if len(monomial) == 1 and not more:
            low, high = self._limits.get(monomial[0], (-math.inf, math.inf))
            self._limits[monomial[0]] = (
                (max(low, -(offset // scale)), high)
                if scale > 0
                else (low, min(high, offset // -scale))
            )
        elif monomial:
            self._assumed.append(nonnegative)
        self._forget()

    def depth(self, monomial: Monomial) -> int:
        """How late the latest variable of a product was given its range; 0 if none was."""
        depths = self._depths
        return max([0, *[depths.get(v, 0) for atom in monomial for v in atom.variables]])

    # Constant bounds

    def interval(self, poly: Poly) -> Interval:
        low: float = 0
        high: float = 0
        for monomial, coefficient in poly.terms.items():
            term: Interval = coefficient, coefficient
            for atom in monomial:
                term = _times(term, self._intervals.get(atom) or self._bound_atom(atom))
            low, high = low + term[0], high + term[1]
        return low, high

    def _bound_atom(self, atom: Atom) -> Interval:
        low, high = self._limits.get(atom, (-math.inf, math.inf))
        own_low, own_high = self._interval_by_kind(atom)
        self._intervals[atom] = max(low, own_low), min(high, own_high)
        return self._intervals[atom]

    def _interval_by_kind(self, atom: Atom) -> Interval:
        leaf = atom.leaf
        if leaf is not None:
            low: float = -math.inf
            high: float = math.inf
            if isinstance(leaf, Var) and leaf in self._ranges:
                first, last = self._ranges[leaf]
                low, high = self.interval(first)[0], self.interval(last)[1]
            if isinstance(leaf, Call) and leaf.op is VSCALE:
                return 1, high
            is_index = isinstance(leaf, Call) and leaf.op is CHECKED_INDEX
            return (max(low, 0) if is_index or isinstance(leaf, SizeVar) else low), high
        (a_low, a_high), (b_low, b_high) = map(self.interval, atom.args)
        if atom.kind in (Min, Max):
            pick = min if atom.kind is Min else max
            return pick(a_low, b_low), pick(a_high, b_high)
        if b_low < 0:
            return -math.inf, math.inf
        b_low, b_high = max(b_low, 1), max(b_high, 1)
        if atom.kind is FloorDiv:
            return (
                min(_over(a_low, b_low), _over(a_low, b_high)),
                max(_over(a_high, b_low), _over(a_high, b_high)),
            )
        return 0, min(b_high - 1, a_high if a_low >= 0 else math.inf)

    # Proofs

    def nonnegative(self, poly: Poly) -> bool:
        """Whether `poly >= 0` can be proved."""
        known = self._proofs.get(poly)
        if known is None:
            known = self._proofs[poly] = self._prove(poly)
        return known

    def _prove(self, poly: Poly) -> bool:
        low, high = self.interval(poly)
        if low >= 0 or high < 0:
            return low >= 0
        return self._answer(Prover._search, poly)

    def _search(self, poly: Poly) -> bool:
        self._steps = _STEPS
        return self._eliminate(poly, self._assumed)

    def _answer(self, question: Callable[..., R], *polys: Poly) -> R:
        """Every loop of a nest, and every layer of a model, asks the same about its sizes."""
        ranges = self._ranges
        if ranges and not all(p.variables.isdisjoint(ranges) for p in (*polys, *self._assumed)):
            return question(self, *polys)
        limits = frozenset(x for x in self._limits.items() if x[0].variables.isdisjoint(ranges))
        return _of_sizes(question, polys, limits, tuple(self._assumed))  # type: ignore[no-any-return]

    def _eliminate(self, poly: Poly, assumed: list[Poly]) -> bool:
        """Replace the innermost atom by its worst case, until the constant bounds decide."""
        low, high = self.interval(poly)
        if low >= 0 or high < 0 or self._steps <= 0:
            return low >= 0
        self._steps -= 1
        innermost = max(poly.terms, key=lambda m: (self.depth(m), len(m)))
        for fact in assumed:
            ours, theirs = poly.terms[innermost], fact.terms.get(innermost, 0)
            if ours * theirs > 0:
                # Over the integers, k * poly > -k is the same as poly >= 0.
                reduced = poly * abs(theirs) + (abs(theirs) - 1) - fact * abs(ours)
                if self._eliminate(reduced, [other for other in assumed if other is not fact]):
                    return True
        atoms = sorted(poly.atoms, key=lambda a: (self.depth((a,)), a.leaf is None, a.order))
        for atom in reversed(atoms):
            cases = list(self._worst_cases(poly, atom))
            if cases:
                return any(all(self._eliminate(p, assumed) for p in case) for case in cases)
        return False

    def _worst_cases(self, poly: Poly, atom: Atom) -> Iterator[list[Poly]]:
        """Ways to be rid of an atom: if all of one list are not negative, neither is `poly`."""
        factor, rest = poly.split(atom)
        sign = self.sign(factor)
        if sign == 0:  # if it is linear in the atom, it is least at one end
            ends = self.interval(Poly.of(atom))
            if all(map(math.isfinite, ends)) and atom not in factor.atoms:
                yield [factor * int(end) + rest for end in ends]
            return
        if atom.kind in (Min, Max):
            each = [factor * arg + rest for arg in atom.args]
            yield from [each] if (atom.kind is Min) == (sign > 0) else ([one] for one in each)
        elif atom.kind is not None and self.interval(atom.args[1])[0] >= 0:
            a, b = atom.args
            if atom.kind is FloorMod:
                yield [rest if sign > 0 else factor * (b - 1) + rest]
                if sign < 0 and self.interval(a)[0] >= 0:
                    yield [factor * a + rest]
            else:  # b * (a // b) lies in [a - b + 1, a]
                yield [factor * (a - b + 1 if sign > 0 else a) + rest * b + b - 1]
        elif isinstance(atom.leaf, Var) and atom.leaf in self._ranges:
            yield [factor * self._ranges[atom.leaf][sign < 0] + rest]
        bound = self.interval(Poly.of(atom))[sign < 0]
        if math.isfinite(bound) and (atom in self._limits or atom.leaf not in self._ranges):
            yield [factor * int(bound) + rest]

    def sign(self, poly: Poly) -> int:
        """1 if the polynomial is never negative, -1 if it is never positive, else 0."""
        low, high = self.interval(poly)
        return 1 if low >= 0 else -1 if high <= 0 else 0

    def within(self, poly: Poly, extent: Poly) -> bool:
        """Whether `0 <= poly < extent` can be proved."""
        return self.nonnegative(extent - poly - 1) and self.nonnegative(poly)

    # Operations

    def minimum(self, a: Poly, b: Poly) -> Poly:
        return a if self.nonnegative(b - a) else b if self.nonnegative(a - b) else _apply(Min, a, b)

    def maximum(self, a: Poly, b: Poly) -> Poly:
        return a if self.nonnegative(a - b) else b if self.nonnegative(b - a) else _apply(Max, a, b)

    def divide(self, a: Poly, b: Poly) -> tuple[Poly, Poly]:
        """`a // b` and `a % b`, each as simple as the facts allow."""
        known = self._divisions.get((a, b))
        if known is None:
            known = self._divisions[a, b] = self._answer(Prover._divide, a, b)
        return known

    def _divide(self, a: Poly, b: Poly) -> tuple[Poly, Poly]:
        if b == 0:
            return _apply(FloorDiv, a, b), _apply(FloorMod, a, b)
        whole, rest = divmod(a, b)
        if rest == 0:
            return whole, _ZERO
        if b.value is not None and b.value < 0:
            quotient, remainder = self.divide(-a, -b)
            return quotient, -remainder
        if self.interval(b)[0] < 0:
            return _apply(FloorDiv, a, b), _apply(FloorMod, a, b)
        low = self.interval(rest)[0]
        periods = int(low // b.value) if b.value and math.isfinite(low) else -(rest.offset < 0)
        near = rest - b * periods
        if near in (0, b - 1) or self.within(near, b):
            return whole + periods, near
        if b.value is not None:
            whole, rest = whole + rest.offset // b.value, rest - rest.offset // b.value * b.value
            if any(c > b.value for c in rest.terms.values()):  # what is left of each may be small
                high = Poly.total((m, c // b.value) for m, c in rest.terms.items())
                if (
                    self.sign(low_part := rest - high * b) > 0
                    and self.interval(low_part)[1] < b.value
                ):
                    return whole + high, low_part
        if len(b.terms) > 1:
            return _apply(FloorDiv, a, b), _apply(FloorMod, a, b)
        quotient, remainder = self._divide_remainder(rest, b)
        return whole + quotient, remainder

    def _divide_remainder(self, a: Poly, b: Poly) -> tuple[Poly, Poly]:
        """Divide where `b` is one term, and divides no term of `a`."""
        for factor in a.common_factors(b):
            high, low = divmod(a, factor)
            if factor.value is not None:
                carry = low.offset // factor.value
                high, low = high + carry, low - factor * carry
            if self.sign(factor) > 0 and self.within(low, factor):
                quotient, remainder = self.divide(high, divmod(b, factor)[0])
                return quotient, remainder * factor + low
        quotients = [atom for atom in a.atoms if atom.kind is FloorDiv]
        if len(quotients) == 1 and self.sign(quotients[0].args[1]) > 0:
            (x, m), (scale, rest) = quotients[0].args, a.split(quotients[0])
            if scale == 1:  # (x // m + rest) // b is (x + rest * m) // (m * b)
                return self.divide(x + rest * m, m * b)[0], _apply(FloorMod, a, b)
        inner = a.atom
        if inner is not None and inner.kind is FloorMod and self.sign(inner.args[1]) > 0:
            x, m = inner.args
            digits, left = divmod(m, b)
            if left == 0:
                quotient, remainder = self.divide(x, b)
                return self.divide(quotient, digits)[1], remainder
        return _apply(FloorDiv, a, b), _apply(FloorMod, a, b)

    def recombined(self, poly: Poly) -> Poly:
        """Join the digits of a number again: `x // d * d + x % d` is `x`."""
        while len(poly.terms) > 1 and (joined := self._join_digits(poly)) is not None:
            poly = joined
        return poly

    def _join_digits(self, poly: Poly) -> Poly | None:
        remainders = [atom for atom in poly.atoms if atom.kind is FloorMod]
        for atom in remainders:
            factor, rest = poly.split(atom)
            x, d = atom.args
            quotient = self.divide(x, d)[0]
            upper = factor * d * quotient
            if quotient.value is None and rest.contains(upper):
                return rest - upper + factor * x
            for other in poly.atoms:  # the quotient of any number with the same remainder will do
                if other.kind is FloorDiv and other.args[1] == d and self._congruent(other, x):
                    upper = factor * d * Poly.of(other)
                    if rest.contains(upper):
                        return rest - upper + factor * other.args[0]
            for digit in remainders:  # (x // d % k) * d + x % d is x % (d * k)
                upper, k = factor * d * Poly.of(digit), digit.args[1]
                if (
                    quotient.value is None
                    and digit.args[0].contains(quotient)
                    and rest.contains(upper)
                    and self.sign(k) > 0
                ):
                    carried = (digit.args[0] - quotient) * d
                    return rest - upper + factor * self.divide(x + carried, d * k)[1]
        return None

    def _congruent(self, quotient: Atom, x: Poly) -> bool:
        """Whether `x` differs from the quotient's dividend by a multiple of its divisor."""
        gap = quotient.args[0] - x
        for atom in gap.atoms:
            if atom.kind is FloorMod:
                (factor, rest), (a, b) = gap.split(atom), atom.args
                gap = rest + factor * (a - b * _apply(FloorDiv, a, b))
        return quotient.args[1] != 0 and divmod(gap, quotient.args[1])[1] == 0


@functools.lru_cache(maxsize=4096)
def _of_sizes(
    question: Callable[..., Any],
    polys: tuple[Poly, ...],
    limits: frozenset[tuple[Atom, Interval]],
    assumed: tuple[Poly, ...],
) -> Any:
    """The answer to a question in which no variable has a range."""
    prover = Prover()
    prover._limits, prover._assumed = dict(limits), list(assumed)
    return question(prover, *polys)


def _apply(kind: type[FloorDiv | FloorMod | Min | Max], a: Poly, b: Poly) -> Poly:
    if kind in (Min, Max):  # these commute, so the operands have an order: a constant is last
        a, b = sorted((a, b), key=lambda poly: (poly.value is not None, repr(poly)))
    return Poly.of(Atom.applying(kind, a, b))


def _times(a: Interval, b: Interval) -> Interval:
    if a[0] > 0 and b[0] >= 0 and b[1] > 0:
        return a[0] * b[0], a[1] * b[1]
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _over(a: float, b: float) -> float:
    """`a // b` for a positive `b`, where either may be infinite."""
    return a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // b
