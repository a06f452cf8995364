"""`Facts`: the simplifier and prover for index arithmetic that the compiler itself uses.

It takes int32 and int64 expressions to be unbounded integers, and puts them in canonical form:
two that are equal as polynomials simplify to the same expression.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from treadle import tir
from treadle.arith.polynomial import Atom, Monomial, Poly, constant, variable
from treadle.arith.prover import Interval, Prover
from treadle.dtype import INT32, INT64, DataType
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite, walk
from treadle.tir import ExprLike, IntImm, PrimExpr, Range, Var, builtin, op

_DIVISIONS = {tir.FloorDiv: 0, tir.Div: 0, tir.FloorMod: 1, tir.Mod: 1}
"""Which half of `divide` each node is."""
_ARITHMETIC = {tir.Add, tir.Sub, tir.Mul, tir.Min, tir.Max, *_DIVISIONS}
_LEAVES = Var, IntImm
_SUMS = tir.Add, tir.Sub
_READERS: Any = tir.BufferLoad, tir.ProducerLoad, tir.Call
_OPPOSITES: dict[type, type[tir.CmpExpr]] = {tir.LT: tir.GE, tir.LE: tir.GT, tir.EQ: tir.NE}
_OPPOSITES |= {tir.GE: tir.LT, tir.GT: tir.LE, tir.NE: tir.EQ}


def is_index(expr: PrimExpr) -> bool:
    return expr.dtype is INT64 or expr.dtype is INT32


def reads_state(expr: PrimExpr) -> bool:
    """Whether the value can differ between two places where its variables are the same."""
    return not expr.is_atom and any(
        not (isinstance(part, tir.Call) and builtin.is_pure(part)) for part in find(_READERS, expr)
    )


class Facts(Prover):
    """What holds at one place in a program. `copy` it before entering a narrower scope."""

    def _forget(self) -> None:
        super()._forget()
        self._polys: dict[int, tuple[PrimExpr, Poly]] = {}

    def bind(self, var: Var, domain: Range) -> Self:
        """Enter the scope of a variable that lies in `domain`."""
        if isinstance(domain.min, IntImm) and isinstance(domain.extent, IntImm):
            first = domain.min.value
            self.limit(var, constant(first), constant(first + domain.extent.value - 1))
            return self
        low, extent = self.poly(domain.min), self.poly(domain.extent)
        if not (reads_state(domain.min) or reads_state(domain.extent)):
            self.limit(var, low, low + extent - 1)
            if extent.value is None and self.sign(extent) <= 0:
                self.suppose(extent)
        return self

    def within_loops(self, domains: Iterable[tuple[Var, Range]]) -> Self:
        """A copy, in the scope of these variables."""
        inner = self.copy()
        for var, domain in domains:
            inner.bind(var, domain)
        return inner

    def assume(self, condition: PrimExpr) -> Self:
        """Enter a scope where `condition` holds. What cannot be used of it is ignored."""
        for part in op.conjuncts(condition):
            if not reads_state(part):
                for slack in self.slacks(part) or ():
                    self.suppose(slack)
        return self

    def slacks(self, condition: PrimExpr) -> list[Poly] | None:
        """Polynomials that are all non-negative exactly when a comparison holds."""
        if isinstance(condition, tir.Not) and type(condition.a) in _OPPOSITES:
            condition = _opposite(condition.a)
        if not (isinstance(condition, tir.CmpExpr) and is_index(condition.a)):
            return None
        gap = self.recombined(self.poly(condition.b) - self.poly(condition.a))
        match condition:
            case tir.LT() | tir.LE():
                return [gap - isinstance(condition, tir.LT)]
            case tir.GT() | tir.GE():
                return [-gap - isinstance(condition, tir.GT)]
        return [gap, -gap] if isinstance(condition, tir.EQ) else None

    # Questions

    def prove(self, condition: PrimExpr | bool) -> bool:
        """Whether the condition is sure to hold. False means only that no proof was found."""
        return all(map(self._prove_one, op.conjuncts(tir.convert(condition))))

    def _prove_one(self, condition: PrimExpr) -> bool:
        match condition:
            case tir.Or(a=a, b=b):
                return self.prove(a) or self.prove(b)
            case tir.Not(a=a) if type(a) in _OPPOSITES:
                return self.prove(_opposite(a))
            case tir.NE(a=a, b=b):
                return is_index(a) and (self.prove(tir.LT(a, b)) or self.prove(tir.GT(a, b)))
        slacks = self.slacks(condition)
        return slacks is not None and all(map(self.nonnegative, slacks))

    def equal(self, a: ExprLike, b: ExprLike) -> bool:
        """Whether two integers are sure to be equal."""
        if a is b:
            return True
        if isinstance(a, IntImm) and isinstance(b, IntImm):
            return a.value == b.value
        gap = self.recombined(self.poly(a) - self.poly(b))
        return gap == 0 or (self.nonnegative(gap) and self.nonnegative(-gap))

    def bounds(self, expr: ExprLike) -> Interval:
        """Inclusive constant bounds, which may be infinite."""
        return self.interval(self.poly(expr))

    def relax(
        self, expr: PrimExpr, domains: Mapping[Var, Range]
    ) -> tuple[PrimExpr, PrimExpr] | None:
        """Inclusive bounds, free of the given variables, as those run over their domains."""
        span = self.relaxed(self.poly(expr), domains)
        return span and (self.expr(span[0], expr.dtype), self.expr(span[1], expr.dtype))

    def relaxed(self, poly: Poly, domains: Mapping[Var, Range]) -> tuple[Poly, Poly] | None:
        """`relax`, on polynomials."""
        if poly.variables.isdisjoint(domains):
            return poly, poly
        low = high = constant(0)
        for monomial, coefficient in poly.terms.items():
            term, least, most = Poly({monomial: coefficient}), constant(1), constant(1)
            moving = [atom for atom in monomial if not atom.variables.isdisjoint(domains)]
            if not moving:
                low, high = low + term, high + term
                continue
            for atom in moving:
                span = self._relaxed_atom(atom, domains)
                if span is None or (len(moving) > 1 and not self.nonnegative(span[0])):
                    return None
                term, least, most = term.split(atom)[0], least * span[0], most * span[1]
            sign = self.sign(term)
            if sign == 0:
                return None
            low += term * (least if sign > 0 else most)
            high += term * (most if sign > 0 else least)
        return low, high

    def _relaxed_atom(self, atom: Atom, domains: Mapping[Var, Range]) -> tuple[Poly, Poly] | None:
        if atom.leaf is not None:
            if not isinstance(atom.leaf, Var):
                return None
            first = self.poly(domains[atom.leaf].min)
            last = first + self.poly(domains[atom.leaf].extent) - 1
            a, b = self.relaxed(first, domains), self.relaxed(last, domains)
            return a and b and (a[0], b[1])
        a, b = (self.relaxed(arg, domains) for arg in atom.args)
        if atom.kind in (tir.Min, tir.Max):
            pick = self.minimum if atom.kind is tir.Min else self.maximum
            return a and b and (pick(a[0], b[0]), pick(a[1], b[1]))
        if b is None or b[0] != b[1] or self.sign(b[0]) <= 0:
            return None
        ends = a and (self.divide(a[0], b[0]), self.divide(a[1], b[0]))
        if atom.kind is tir.FloorDiv:
            return ends and (ends[0][0], ends[1][0])
        in_one_period = ends is not None and ends[0][0] == ends[1][0]
        return (ends[0][1], ends[1][1]) if ends and in_one_period else (Poly.of(0), b[0] - 1)

    # From expressions to polynomials, and back

    def poly(self, expr: ExprLike) -> Poly:
        """The canonical form of an integer expression."""
        if isinstance(expr, IntImm):
            return constant(expr.value)
        if isinstance(expr, Var):
            ends = self._ranges.get(expr)
            return ends[0] if ends and ends[0].terms == ends[1].terms else variable(expr)
        if not isinstance(expr, PrimExpr):
            return constant(expr) if isinstance(expr, int) else self.poly(tir.convert(expr))
        known = self._polys.get(id(expr))
        if known is None:
            known = self._polys[id(expr)] = expr, self._convert(expr)
        return known[1]

    def _convert(self, expr: PrimExpr) -> Poly:
        if isinstance(expr, tir.Cast) and expr.dtype is INT64 and expr.value.dtype is INT32:
            if not reads_state(expr):
                return self.poly(expr.value)
        elif type(expr) in _ARITHMETIC and is_index(expr):
            assert isinstance(expr, tir.BinaryOpExpr)
            if isinstance(expr, _SUMS):
                return self._sum(expr)
            a, b = self.poly(expr.a), self.poly(expr.b)
            if isinstance(expr, tir.Mul):
                return a * b
            if isinstance(expr, tir.Min | tir.Max):
                return self.minimum(a, b) if isinstance(expr, tir.Min) else self.maximum(a, b)
            floors = isinstance(expr, tir.FloorDiv | tir.FloorMod)
            if floors or (self.nonnegative(a) and self.nonnegative(b)):
                return self.divide(a, b)[_DIVISIONS[type(expr)]]
        leaf = expr.map_children(self.simplify)
        pure = all(builtin.is_pure(part) for part in walk(leaf) if isinstance(part, tir.Call))
        return Poly.of(Atom.of(leaf, mergeable=pure))

    def _sum(self, expr: PrimExpr) -> Poly:
        terms: list[tuple[Monomial, int]] = []
        stack = [(expr, 1)]
        while stack:
            part, sign = stack.pop()
            if isinstance(part, _SUMS) and id(part) not in self._polys:
                stack += [(part.b, sign if isinstance(part, tir.Add) else -sign), (part.a, sign)]
            else:
                terms += [(m, c * sign) for m, c in self.poly(part).terms.items()]
        return self.recombined(Poly.total(terms))

    def expr(self, poly: Poly, dtype: DataType = INT64) -> PrimExpr:
        """Write a polynomial out, outer loops' terms first, so that their sum can be hoisted."""

        def rank(term: tuple[Monomial, int]) -> tuple[Any, ...]:
            monomial, coefficient = term
            names = sorted(atom.order for atom in monomial)
            return not monomial, self.depth(monomial), -len(monomial), -abs(coefficient), names

        terms = (
            sorted(poly.terms.items(), key=rank)
            if len(poly.terms) > 1
            else list(poly.terms.items())
        )
        if not terms:
            return op.wrapped(0, dtype)
        first = next((term for term in terms if term[1] > 0), terms[0])
        total = self._product(*first, dtype)
        for monomial, coefficient in terms:
            if monomial is not first[0]:
                term = self._product(monomial, abs(coefficient), dtype)
                total = tir.Add(total, term) if coefficient > 0 else tir.Sub(total, term)
        return total

    def _product(self, monomial: Monomial, coefficient: int, dtype: DataType) -> PrimExpr:
        factors, atoms = [], list(monomial)
        if len(atoms) > 1:  # As in `i * n + j`, a size follows the variable whose stride it is.
            atoms.sort(key=lambda a: (self.depth((a,)) or math.inf, a.order))
        for atom in atoms:
            if atom.kind is None:
                assert atom.leaf is not None
                factors.append(op.cast(atom.leaf, dtype))
            else:
                factors.append(atom.kind(*(self.expr(arg, dtype) for arg in atom.args)))
        if coefficient != 1 or not factors:
            factors.append(op.wrapped(coefficient, dtype))
        return functools.reduce(tir.Mul, factors)

    # Simplification

    def simplify(self, node: Any) -> Any:
        """Simplify the index arithmetic, and the conditions on it, anywhere in a node.

        Arithmetic on loaded values may wrap around, so it keeps its form. The facts are the same
        throughout: a loop or a branch inside `node` adds none.
        """
        if not isinstance(node, Node):
            return tir.index(node)
        return rewrite(node, self._decided, before=self._canonical)

    def _canonical(self, node: Node) -> Node | None:
        if type(node) in _ARITHMETIC or isinstance(node, tir.Cast):
            assert isinstance(node, PrimExpr)
            if is_index(node) and on_indices(node):
                return self.expr(self.poly(node), node.dtype)
        elif isinstance(node, Var) and node in self._ranges and is_index(node):
            poly = self.poly(node)
            return node if poly is variable(node) else self.expr(poly, node.dtype)
        elif isinstance(node, tir.For | tir.IterVar):  # the variable that these bind must stay
            return node.map_children(lambda c: c if isinstance(c, Var) else self.simplify(c))
        return None

    def _decided(self, node: Node) -> Node | None:
        if isinstance(node, tir.CmpExpr):
            if is_index(node.a) and on_indices(node.a) and on_indices(node.b):
                if self.prove(node):
                    return tir.const(True)
                return tir.const(False) if self.prove(_opposite(node)) else None
        elif isinstance(node, tir.And | tir.Or):
            if isinstance(node.a, IntImm) or isinstance(node.b, IntImm):
                connect = op.logical_and if isinstance(node, tir.And) else op.logical_or
                return connect(node.a, node.b)
        elif isinstance(node, tir.Not) and isinstance(node.a, IntImm):
            return op.logical_not(node.a)
        elif isinstance(node, tir.Select) and isinstance(node.condition, IntImm):
            return node.true_value if node.condition else node.false_value
        elif isinstance(node, tir.Call) and node.op is builtin.IF_THEN_ELSE:
            condition, if_true, if_false = node.args
            return (if_true if condition else if_false) if isinstance(condition, IntImm) else None
        return None


def simplify(node: Any) -> Any:
    """`Facts.simplify`, where nothing is known."""
    return Facts().simplify(node)


def same_extents(a: Sequence[ExprLike], b: Sequence[ExprLike]) -> bool:
    return len(a) == len(b) and all(map(Facts().equal, a, b))


def on_indices(expr: PrimExpr) -> bool:
    """Whether integer arithmetic is on variables, constants and checked indices alone."""
    stack = [expr]
    while stack:
        part = stack.pop()
        if isinstance(part, _LEAVES):
            continue
        if type(part) in _ARITHMETIC or (isinstance(part, tir.Cast) and is_index(part.value)):
            stack += part.children()  # type: ignore[arg-type]
        elif not builtin.is_call(part, builtin.CHECKED_INDEX):
            return False
    return True


def negated(condition: PrimExpr) -> PrimExpr:
    """`not condition`, as a comparison where that is one of integers."""
    if isinstance(condition, tir.CmpExpr) and condition.a.dtype.is_int:
        return _opposite(condition)
    return condition.a if isinstance(condition, tir.Not) else op.logical_not(condition)


def _opposite(comparison: Any) -> PrimExpr:
    """The negation of a comparison. It is right for integers only: NaN fails both."""
    return _OPPOSITES[type(comparison)](comparison.a, comparison.b)
