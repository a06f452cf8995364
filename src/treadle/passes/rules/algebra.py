"""Reads floating-point arithmetic as products and sums, so that operand order does not matter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from treadle.dtype import DataType
from treadle.passes.peephole import Graph, name_of, scalar
from treadle.relax.expr import Call, Expr

_MAX_DEPTH = 6
"""No composite nests deeper, and a rule must not cost time in proportion to a long chain."""
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}
_PRODUCTS = ("multiply", "divide", "square", "power", *_ROOTS)


def is_close(found: float, exact: float, dtype: DataType) -> bool:
    """Whether a constant of this dtype is `exact`, as nearly as rounding it twice allows."""
    one = np.ones((), dtype.numpy)
    return math.isclose(found, exact, rel_tol=float(np.spacing(one)))


def either_order(call: Call) -> Iterator[tuple[Expr, Expr]]:
    a, b = call.args
    return iter([(a, b), (b, a)])


def plus_scalar(graph: Graph, expr: Expr) -> tuple[Expr, float] | None:
    """The two sides of a sum of a tensor and a constant number."""
    call = graph.producer(expr, "add")
    for tensor, other in either_order(call) if call else ():
        if (number := scalar(other)) is not None:
            return tensor, number
    return None


@dataclass
class Product:
    """`coefficient` times each factor to its power. Only values with no other use are opened."""

    coefficient: float = 1.0
    factors: list[tuple[Expr, float]] = field(default_factory=list)

    @classmethod
    def of(cls, graph: Graph, expr: Expr) -> Product:
        product = cls()
        product._include(graph, expr, 1, _MAX_DEPTH)
        return product

    def plain_factors(self) -> list[Expr]:
        """The factors, if none is raised to a power; otherwise none."""
        is_plain = all(power == 1 for _, power in self.factors)
        return [factor for factor, _ in self.factors] if is_plain else []

    def _include(self, graph: Graph, expr: Expr, power: int, depth: int) -> None:
        number = scalar(expr)
        if number and math.isfinite(number):
            self.coefficient *= number if power > 0 else 1 / number
            return
        call = expr if isinstance(expr, Call) else graph.sole_producer(expr, *_PRODUCTS)
        name = name_of(call) if call and depth else ""
        if call is None or name not in _PRODUCTS:
            self.factors.append((expr, power))
        elif name in ("multiply", "divide", "square"):
            self._include(graph, call.args[0], power, depth - 1)
            self._include(graph, call.args[-1], -power if name == "divide" else power, depth - 1)
        elif (exponent := _ROOTS.get(name) or scalar(call.args[1])) in _ROOTS.values():
            self.factors.append((call.args[0], power * (exponent or 0)))
        else:
            self.factors.append((expr, power))


def polynomial(
    graph: Graph, expr: Expr, x: Expr, depth: int = _MAX_DEPTH
) -> dict[int, float] | None:
    """The coefficient of each power of `x` in `expr`, if that is all that it depends on."""
    if expr is x:
        return {1: 1.0}
    if (number := scalar(expr)) is not None:
        return {0: number}
    call = graph.producer(expr, "add", "multiply", "divide", "square") if depth else None
    a = call and polynomial(graph, call.args[0], x, depth - 1)
    b = call and a and polynomial(graph, call.args[-1], x, depth - 1)
    if call is None or not a or not b:
        return None
    if name_of(call) == "add":
        return {power: a.get(power, 0) + b.get(power, 0) for power in a | b}
    if name_of(call) == "divide":
        return {power: c / b[0] for power, c in a.items()} if len(b) == 1 and b.get(0) else None
    product: dict[int, float] = {}
    for i, left in a.items():
        for j, right in b.items():
            product[i + j] = product.get(i + j, 0) + left * right
    return product
