"""Index expressions as a map from loop variables: is it one-to-one, onto, and what is its inverse?

The map is solved as a set of equations `index == output`. A sum whose low terms stay under the
scale of its high ones comes apart by division, and a remainder with its quotient gives back their
dividend. Each step is proved, so a map is called injective only when its inverse is in hand.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from operator import mul

from treadle import tir
from treadle.arith.facts import Facts, reads_state
from treadle.arith.polynomial import Atom, Poly
from treadle.errors import BadValueError
from treadle.tir import FloorDiv, FloorMod, PrimExpr, Range, Var, op

_Equation = tuple[Poly, Poly]
"""A polynomial in the loop variables, and its value as a polynomial in the outputs."""


class AffineMap:
    """The map from the points of `domains` where `predicate` holds, to the values of `indices`.

    Any other variable is a fixed parameter. `facts` is what holds outside the loops. Wherever an
    answer is False or None, it may be that no proof was found.
    """

    def __init__(
        self,
        indices: Sequence[PrimExpr],
        domains: Mapping[Var, Range],
        predicate: PrimExpr | bool = True,
        facts: Facts | None = None,
    ) -> None:
        self.indices, self.domains, self.predicate = indices, domains, tir.convert(predicate)
        self._outside = facts or Facts()
        self._inside = self._outside.within_loops(domains.items()).assume(self.predicate)
        self.outputs = [Var(f"axis{i}", index.dtype) for i, index in enumerate(indices)]
        self._known: dict[Atom, Poly] = {}

    # Questions

    @property
    def is_injective(self) -> bool:
        """Whether different points always give different indices."""
        return len(self.solution) == len(self.domains)

    def determines(self, var: Var) -> bool:
        """Whether two points that differ in `var` always give different indices."""
        return var in self.solution

    def stays_within(self, box: Sequence[Range]) -> bool:
        poly = self._inside.poly
        return all(
            self._inside.within(poly(index) - poly(side.min), poly(side.extent))
            for index, side in zip(self.indices, box, strict=True)
        )

    def is_bijective(self, box: Sequence[Range]) -> bool:
        """Whether the indices take each value in `box` exactly once, and no other."""
        return (
            self.is_injective and self.stays_within(box) and not self.conditions(self.outputs, box)
        )

    def inverse(
        self, outputs: Sequence[PrimExpr], facts: Facts | None = None
    ) -> dict[Var, PrimExpr]:
        """Each variable that the indices determine, at the point where they equal `outputs`.

        The values are simplified with `facts`, which should know the ranges of `outputs`.
        """
        given = {
            own: op.cast(output, own.dtype)
            for own, output in zip(self.outputs, outputs, strict=True)
        }
        facts = facts or self._outside
        return {
            var: facts.simplify(tir.substitute(facts.expr(value, var.dtype), given))
            for var, value in self.solution.items()
        }

    def conditions(self, outputs: Sequence[Var], box: Sequence[Range]) -> list[PrimExpr]:
        """What `outputs`, somewhere in `box`, must all satisfy to be the image of some point."""
        if not self.is_injective:
            raise BadValueError(f"the indices {list(self.indices)} are not known to be one-to-one")
        is_as_large = self._volume(box) == self._volume(self.domains.values())
        if is_as_large and not op.conjuncts(self.predicate) and self.stays_within(box):
            return []
        facts = self._outside.within_loops(zip(outputs, box, strict=True))
        point = self.inverse(outputs, facts)
        needs = [c for v, r in self.domains.items() for c in (r.min <= v, v < r.min + r.extent)]
        needs += op.conjuncts(self.predicate)
        needs += [op.equal(a, b) for a, b in zip(self.indices, outputs, strict=True)]
        unproved = []
        for need in (tir.substitute(need, point) for need in needs):
            if not facts.prove(need):
                unproved.append(facts.simplify(need))
                facts.assume(need)
        return unproved

    def _volume(self, box: Iterable[Range]) -> Poly:
        return math.prod((self._outside.poly(side.extent) for side in box), start=Poly.of(1))

    # Solving

    @cached_property
    def solution(self) -> dict[Var, Poly]:
        """Each variable that the indices determine, in terms of `outputs`."""
        waiting = [
            (self._inside.poly(index), Poly.of(output))
            for index, output in zip(self.indices, self.outputs, strict=True)
            if not reads_state(index)
        ]
        learned = -1
        while waiting and len(self._known) > learned:
            learned = len(self._known)
            waiting = [stuck for equation in waiting for stuck in self._solve(*equation)]
        values = {var: self._reduced(self._inside.poly(var), Poly.of(0)) for var in self.domains}
        return {var: -value for var, (unknown, value) in values.items() if unknown == 0}

    def _moves(self, atom: Atom) -> bool:
        return not atom.variables.isdisjoint(self.domains)

    def _reduced(self, poly: Poly, value: Poly) -> _Equation:
        """The same equation, with every term that is known moved to the right."""
        unknown = {}
        for monomial, coefficient in poly.terms.items():
            factors = [self._known.get(a) if self._moves(a) else Poly.of(a) for a in monomial]
            known = [factor for factor in factors if factor is not None]
            if len(known) < len(factors):
                unknown[monomial] = coefficient
            else:
                value -= reduce(mul, known) * coefficient if known else coefficient
        return Poly(unknown), value

    def _solve(self, poly: Poly, value: Poly) -> list[_Equation]:
        """Learn what follows from an equation, and return what is left to try again later."""
        poly, value = self._reduced(poly, value)
        atoms = [atom for atom in poly.atoms if self._moves(atom)]
        scales = [poly.split(atom)[0] for atom in atoms]
        if any(self._moves(atom) for scale in scales for atom in scale.atoms):
            return [(poly, value)]
        if len(atoms) != 1:
            return self._split(poly, value, scales) if atoms else []
        [atom], [scale] = atoms, scales
        if not (scale.value or self._inside.nonnegative(scale - 1)):
            return []
        self._known[atom] = value = _divided(value, scale)[0]
        if atom.kind is FloorMod:
            return [(self._less_quotient(atom), value)]
        return [(x, value) for x in self._respelled(atom)] if atom.kind is FloorDiv else []

    def _less_quotient(self, remainder: Atom) -> Poly:
        dividend, divisor = remainder.args
        return dividend - divisor * self._inside.divide(dividend, divisor)[0]

    def _respelled(self, quotient: Atom) -> Iterator[Poly]:
        """A middle digit `x % (m * d) // d` is also `x // d - m * (x // (m * d))`."""
        dividend, divisor = quotient.args
        for inner in dividend.atoms:
            if inner.kind is FloorMod:
                scale, rest = dividend.split(inner)
                yield self._inside.divide(scale * self._less_quotient(inner) + rest, divisor)[0]

    def _split(self, poly: Poly, value: Poly, scales: list[Poly]) -> list[_Equation]:
        """Take a sum apart into high and low digits."""
        radices = dict.fromkeys(s * (self._inside.sign(s) or 1) for s in scales)
        for radix in sorted(radices, key=lambda radix: radix.magnitude, reverse=True):
            for high, low in self._digits(poly, radix):
                if high == 0 or low == 0 or any(map(self._moves, {*high.atoms} & {*low.atoms})):
                    continue
                for base in self._lower_bounds(low):
                    if self._inside.within(low - base, radix):
                        quotient, remainder = _divided(value - base, radix)
                        return self._solve(high, quotient) + self._solve(low, remainder + base)
        return [(poly, value)]

    def _digits(self, poly: Poly, radix: Poly) -> Iterable[tuple[Poly, Poly]]:
        """Ways to write `poly` as `high * radix + low`.

        A sum that the predicate keeps small may be low, however large the strides in it.
        """
        bounded = (-(slack - slack.offset) for slack in self._slacks)
        parts = [*filter(poly.contains, bounded), Poly.of(0)]
        highs = dict.fromkeys(divmod(poly - part, radix)[0] for part in parts)
        return ((high, poly - high * radix) for high in highs)

    @cached_property
    def _slacks(self) -> list[Poly]:
        guards = map(self._inside.slacks, op.conjuncts(self.predicate))
        return [slack for slacks in guards for slack in slacks or ()]

    def _lower_bounds(self, poly: Poly) -> Iterator[Poly]:
        """Fixed values that may well be the least that `poly` takes."""
        yield Poly.of(0)
        guesses = [poly - slack for slack in self._slacks]
        least = self._inside.interval(poly)[0]
        guesses += [Poly.of(int(least))] if math.isfinite(least) else []
        guesses += (self._inside.relaxed(poly, self.domains) or ())[:1]
        yield from (
            g for g in dict.fromkeys(guesses) if g != 0 and not any(map(self._moves, g.atoms))
        )


def _divided(a: Poly, b: Poly) -> tuple[Poly, Poly]:
    """`a // b` and `a % b`, left for whoever knows the ranges of the outputs to simplify."""
    if b.value in (1, -1):
        return a * b, Poly.of(0)
    return Poly.of(Atom.applying(FloorDiv, a, b)), Poly.of(Atom.applying(FloorMod, a, b))
