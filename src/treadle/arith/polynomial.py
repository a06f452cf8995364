"""Polynomials with integer coefficients: the canonical form of index arithmetic.

This is plain algebra on unbounded integers. What follows from the ranges of variables is in
`facts.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from treadle.ir.structural import StructuralKey
from treadle.tir import BinaryOpExpr, PrimExpr, Var, variables


class Atom:
    """A factor that a polynomial does not look into. Equal atoms are one object.

    It is a `leaf` (a variable, or any other expression), or else `kind` (`FloorDiv`, `FloorMod`,
    `Min` or `Max`) applied to two polynomials.
    """

    __slots__ = ("__weakref__", "args", "kind", "leaf", "order", "variables")
    kind: type[BinaryOpExpr] | None
    args: tuple[Poly, ...]
    leaf: PrimExpr | None
    variables: frozenset[Var]
    order: str
    """Sorts atoms in the same way in every process."""

    _interned: ClassVar[WeakValueDictionary[object, Atom]] = WeakValueDictionary()

    @classmethod
    def of(cls, leaf: PrimExpr, mergeable: bool = True) -> Atom:
        """A leaf that is not `mergeable`, having an effect, differs from its own copies."""
        key = StructuralKey(leaf) if mergeable and not isinstance(leaf, Var) else id(leaf)
        return cls._interned.get(key) or cls._intern(
            key, None, (), leaf, variables(leaf), leaf.name if isinstance(leaf, Var) else "~"
        )

    @classmethod
    def applying(cls, kind: type[BinaryOpExpr], a: Poly, b: Poly) -> Atom:
        return cls._interned.get((kind, a, b)) or cls._intern(
            (kind, a, b),
            kind,
            (a, b),
            None,
            a.variables | b.variables,
            f"|{kind.__name__}({a}, {b})",
        )

    @classmethod
    def _intern(cls, key: object, *fields: Any) -> Atom:
        atom = cls()
        atom.kind, atom.args, atom.leaf, used, atom.order = fields
        atom.variables = frozenset(used)
        return cls._interned.setdefault(key, atom)

    def __repr__(self) -> str:
        return self.order.lstrip("|")


Monomial = tuple[Atom, ...]
"""A product of atoms, sorted by identity. The empty one is 1."""


def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=id)) if a and b else a or b


def _quotient(a: Monomial, b: Monomial) -> Monomial | None:
    rest = list(a)
    for atom in b:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


class Poly:
    """A sum of monomials, each with a coefficient that is not zero. It is never changed."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None

    @staticmethod
    def of(value: Poly | Atom | Var | int) -> Poly:
        if isinstance(value, int):
            return constant(value)
        if isinstance(value, Atom):
            return Poly({(value,): 1})
        return value if isinstance(value, Poly) else variable(value)

    @staticmethod
    def total(terms: Iterable[tuple[Monomial, int]]) -> Poly:
        sums: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0) + coefficient
        return Poly({monomial: c for monomial, c in sums.items() if c})

    @property
    def value(self) -> int | None:
        """The polynomial's value, if it is a constant."""
        terms = self.terms
        return terms.get(()) if len(terms) == 1 else None if terms else 0

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom that this polynomial is, if it is just one."""
        if len(self.terms) == 1:
            [(monomial, coefficient)] = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def magnitude(self) -> tuple[int, int]:
        """The degree and the size of the leading term: a guess at which of two is larger."""
        return max(((len(m), abs(c)) for m, c in self.terms.items()), default=(0, 0))

    @property
    def atoms(self) -> list[Atom]:
        return list({atom: None for monomial in self.terms for atom in monomial})

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[atom.variables for monomial in self.terms for atom in monomial])

    def summands(self) -> Iterator[Poly]:
        return (Poly({monomial: coefficient}) for monomial, coefficient in self.terms.items())

    def split(self, atom: Atom) -> tuple[Poly, Poly]:
        """Return `(factor, rest)` with `self == factor * atom + rest`, and no `atom` in `rest`."""
        factor, rest = {}, {}
        for monomial, coefficient in self.terms.items():
            if atom in monomial:
                at = monomial.index(atom)
                factor[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest[monomial] = coefficient
        return Poly(factor), Poly(rest)

    def contains(self, part: Poly) -> bool:
        """Whether each term of `part`, its constant aside, is a term here."""
        return all(self.terms.get(m) == c for m, c in part.terms.items() if m)

    def __divmod__(self, divisor: Poly) -> tuple[Poly, Poly]:
        """Return `(q, r)` with `self == q * divisor + r`. Only exact multiples go into `q`."""
        lead = max(divisor.terms, key=lambda monomial: (len(monomial), _spelled(monomial)))
        scale = divisor.terms[lead]
        multiples = {}
        for monomial, coefficient in self.terms.items():
            if coefficient % scale == 0 and (rest := _quotient(monomial, lead)) is not None:
                multiples[rest] = coefficient // scale
        quotient = Poly(multiples)
        return quotient, self - quotient * divisor if multiples else self

    def common_factors(self, term: Poly) -> list[Poly]:
        """The greatest common factor of `term` with each term here, largest first, but for 1."""
        [(others, scale)] = term.terms.items()
        factors = {
            (tuple(a for a in dict.fromkeys(monomial) if a in others), math.gcd(coefficient, scale))
            for monomial, coefficient in self.terms.items()
            if monomial
        } - {((), 1)}
        ranked = sorted(factors, key=lambda f: (len(f[0]), f[1], _spelled(f[0])), reverse=True)
        return [Poly({monomial: coefficient}) for monomial, coefficient in ranked]

    def _plus(self, other: Poly | int, sign: int) -> Poly:
        added = other.terms if isinstance(other, Poly) else {(): int(other)} if other else {}
        if not added:
            return self
        terms = self.terms.copy()
        for monomial, coefficient in added.items():
            if total := terms.get(monomial, 0) + sign * coefficient:
                terms[monomial] = total
            else:
                del terms[monomial]
        return Poly(terms)

    def __add__(self, other: Poly | int) -> Poly:
        return self._plus(other, 1)

    def __sub__(self, other: Poly | int) -> Poly:
        return self._plus(other, -1)

    def __neg__(self) -> Poly:
        return self * -1

    def __mul__(self, other: Poly | int) -> Poly:
        scale = other if isinstance(other, int) else other.value
        if scale == 1:
            return self
        if scale is not None:
            return Poly({m: c * scale for m, c in self.terms.items()} if scale else {})
        assert isinstance(other, Poly)
        return Poly.total(
            (_product(m, n), c * d) for m, c in self.terms.items() for n, d in other.terms.items()
        )

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Poly) else self.value == other

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return " + ".join(sorted(f"{_spelled(m)}*{c}" for m, c in self.terms.items())) or "0"


@lru_cache(4096)
def constant(value: int) -> Poly:
    return Poly({(): int(value)} if value else {})


@lru_cache(4096)
def variable(var: Var) -> Poly:
    return Poly({(Atom.of(var),): 1})


def _spelled(monomial: Monomial) -> str:
    return "*".join(sorted(atom.order for atom in monomial))
