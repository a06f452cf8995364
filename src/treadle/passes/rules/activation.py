"""GELU, its tanh approximation, and SiLU: each is `x` times a gate that depends on `x` alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from treadle.passes.peephole import Graph, Rules, dtype_of
from treadle.passes.rules.algebra import Product, is_close, plus_scalar, polynomial
from treadle.relax import op
from treadle.relax.expr import Call, Expr


@dataclass(frozen=True)
class _Gated:
    """`coefficient * x * (offset + gate(argument(x)))`, where `argument` is a polynomial."""

    build: Callable[[Expr], Call]
    coefficient: float
    offset: float
    gate: str
    argument: dict[int, float]


_SLOPE = math.sqrt(2 / math.pi)
_ACTIVATIONS = [
    _Gated(op.nn.gelu, 0.5, 1, "erf", {1: math.sqrt(0.5)}),
    _Gated(op.nn.gelu_tanh, 0.5, 1, "tanh", {1: _SLOPE, 3: _SLOPE * 0.044715}),
    _Gated(op.nn.silu, 1, 0, "sigmoid", {1: 1}),
]


def _activation(graph: Graph, call: Call) -> Expr | None:
    dtype = dtype_of(call)
    product = Product.of(graph, call)
    factors = product.plain_factors()
    if not dtype.is_float or len(factors) != 2:
        return None
    for x, other in (factors, factors[::-1]):
        gated, offset = plus_scalar(graph, other) or (other, 0)
        for form in _ACTIVATIONS:
            gate = graph.producer(gated, form.gate)
            if gate is None or (product.coefficient, offset) != (form.coefficient, form.offset):
                continue
            argument = polynomial(graph, gate.args[0], x) or {}
            if (
                argument.keys() == form.argument.keys()
                and all(is_close(argument[n], c, dtype) for n, c in form.argument.items())
                and graph.encloses(call, [x])
            ):
                return form.build(x)
    return None


RULES: Rules = [("multiply", _activation), ("divide", _activation)]
