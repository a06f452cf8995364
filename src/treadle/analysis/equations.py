"""Recovering variables from the values of indices, as digits are recovered from a number."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from treadle import tir
from treadle.arith import Atom, Facts, Poly
from treadle.arith.facts import reads_state
from treadle.tir import Var

Equation = tuple[Poly, Poly]
"""An index, which uses unknowns, and its value, which does not."""

_ZERO = Poly.of(0)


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


def solve(equations: Iterable[Equation], unknowns: Collection[Var], facts: Facts) -> dict[Var, Poly]:
    """The unknowns that the equations determine, given that these have a solution.

    `facts` must hold the unknowns' ranges. One of a single value is found only if an equation has
    it, which `Facts.poly` prevents.
    """
    solver = _Solver(frozenset(unknowns), facts)
    pending = [equation for equation in equations if not is_data_dependent(equation[0])]
    while pending:
        known = len(solver.values)
        pending = [left for equation in pending for left in solver.reduce(*equation)]
        joined = solver.joined_digits()
        pending += joined
        if len(solver.values) == known and not joined:
            break
    found = solver.values.items()
    return {atom.leaf: value for atom, value in found if isinstance(atom.leaf, Var)}


def determined(indices: Iterable[Poly], unknowns: Collection[Var], facts: Facts) -> set[Var]:
    """The unknowns that are equal at any two points where all the indices are."""
    fixed = {var for var in unknowns if facts.poly(var) != Poly.of(var)}
    return fixed | set(solve(((index, _ZERO) for index in indices), unknowns, facts))


class _Solver:
    def __init__(self, unknowns: frozenset[Var], facts: Facts) -> None:
        self.unknowns, self.facts = unknowns, facts
        self.values: dict[Atom, Poly] = {}
        self._joined: set[Atom] = set()

    def _value(self, atom: Atom) -> Poly | None:
        if atom.variables.isdisjoint(self.unknowns):
            return Poly.of(atom)
        if atom in self.values or atom.kind not in (tir.FloorDiv, tir.FloorMod):
            return self.values.get(atom)
        (a, a_value), (b, b_value) = map(self._separate, atom.args)
        if a != 0 or b != 0:
            return None
        return self.facts.divide(a_value, b_value)[atom.kind is tir.FloorMod]

    def _separate(self, poly: Poly) -> tuple[Poly, Poly]:
        """The terms that are still unknown, and the value of the others."""
        unknown, known = _ZERO, _ZERO
        for term in poly.summands():
            [(monomial, coefficient)] = term.terms.items()
            product = Poly.of(coefficient)
            for atom in monomial:
                value = self._value(atom)
                if value is None:
                    unknown += term
                    break
                product *= value
            else:
                known += product
        return unknown, known

    def reduce(self, index: Poly, value: Poly) -> list[Equation]:
        """Take an equation apart as far as is possible now, and return what is left of it."""
        index, known = self._separate(index)
        value -= known
        moving = [atom for atom in index.atoms if not atom.variables.isdisjoint(self.unknowns)]
        for atom in moving:
            stride = index.split(atom)[0]
            sign = self.facts.sign(stride)
            stride *= sign
            if not (stride.variables.isdisjoint(self.unknowns) and self._positive(stride)):
                continue
            high, low = divmod(index * sign, stride)
            if low == 0 and high.atom is atom:
                self.values[atom] = self.facts.divide(value * sign, stride)[0]
                return []
            bound = self.facts.interval(low)[0]
            if low == 0 or high == 0 or bound == -math.inf:
                continue
            least = int(bound)
            if self._positive(stride - low + least):
                quotient, remainder = self.facts.divide(value * sign - least, stride)
                return self.reduce(high, quotient) + self.reduce(low, remainder + least)
        return [(index, value)] if moving else []

    def _positive(self, poly: Poly) -> bool:
        return self.facts.nonnegative(poly - 1)

    def joined_digits(self) -> list[Equation]:
        """Equations for each `x` of which both `x // d` and `x % d` are known."""
        equations = []
        for atom, remainder in self.values.items():
            if atom.kind is tir.FloorMod and atom not in self._joined:
                x, d = atom.args
                unknown, quotient = self._separate(self.facts.divide(x, d)[0])
                if unknown == 0 and d.variables.isdisjoint(self.unknowns):
                    self._joined.add(atom)
                    equations.append((x, self.facts.recombined(quotient * d + remainder)))
        return equations
