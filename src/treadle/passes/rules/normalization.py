"""Layer and RMS normalisation over trailing axes.

The division by the root of the mean square is found first, and becomes a call with a scale of ones
and a shift of zeros. The multiplication and the addition that follow then take their places.
"""

from __future__ import annotations

import numpy as np

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.passes.peephole import Graph, Rules, dtype_of, extents, name_of
from treadle.passes.rules.algebra import Product, either_order, plus_scalar
from treadle.passes.rules.identities import reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr
from treadle.runtime.tensor import Tensor


def _normalization(graph: Graph, call: Call) -> Expr | None:
    product = Product.of(graph, call)
    roots = [factor for factor, power in product.factors if power == -0.5]
    rest = [factor for factor, power in product.factors if power == 1]
    if len(roots) != 1 or len(rest) != len(product.factors) - 1 or len(rest) not in (1, 2):
        return None
    shifted = plus_scalar(graph, roots[0])
    spread = shifted and graph.producer(shifted[0], "mean", "variance")
    if not (shifted and spread and product.coefficient == 1 and dtype_of(call).is_float):
        return None
    axes, epsilon = _trailing_axes(spread), shifted[1]
    if not axes or not epsilon >= 0:
        return None
    for numerator, *scales in (rest, rest[::-1]):
        source = _centered_source(graph, numerator, axes)
        if not _is_spread_of(graph, spread, numerator, source):
            continue
        x = source or numerator
        shape = [n.value for n in extents(x)[axes[0] :] if isinstance(n, tir.IntImm)]
        if len(shape) < len(axes) or not graph.encloses(call, [x, *scales]):
            continue
        ones, zeros = (const(np.full(shape, n), dtype_of(call)) for n in (1, 0))
        if (scale := _parameter(scales[0], ones) if scales else ones) is None:
            continue
        if source is None:
            return op.nn.rms_norm(x, scale, axes=axes, epsilon=epsilon)
        return op.nn.layer_norm(x, scale, zeros, axes=axes, epsilon=epsilon)
    return None


def _trailing_axes(reduction: Call) -> list[int]:
    """The axes, counted from the end, of a reduction that keeps the last few. Otherwise none."""
    assert reduction.attrs is not None
    rank, given = len(extents(reduction.args[0])), reduction.attrs["axis"]
    axes = sorted(axis % rank - rank for axis in (range(rank) if given is None else given))
    return axes if reduction.attrs["keepdims"] and axes == list(range(-len(axes), 0)) else []


def _centered_source(graph: Graph, expr: Expr, axes: list[int]) -> Expr | None:
    """`x`, where `expr` is `x - mean(x)` over these axes."""
    difference = graph.producer(expr, "subtract")
    mean = difference and graph.producer(difference.args[1], "mean")
    if difference and mean and mean.args[0] is difference.args[0] and _trailing_axes(mean) == axes:
        return mean.args[0]
    return None


def _is_spread_of(graph: Graph, spread: Call, numerator: Expr, source: Expr | None) -> bool:
    """Whether `spread` is the mean square of `numerator`, which is `source` centred, if given."""
    measured = spread.args[0]
    if name_of(spread) == "variance":
        return measured is source
    square = graph.producer(measured, "multiply", "square")
    if square is None or square.args[0] is not square.args[-1]:
        return False
    if source is None:
        return square.args[0] is numerator
    return _centered_source(graph, square.args[0], _trailing_axes(spread)) is source


def _parameter(value: Expr, like: Expr) -> Expr | None:
    """`value` in the shape of `like`, if broadcasting it would give the same."""
    shape, given = extents(like), extents(value)
    if not same_extents(given, [*[1] * (len(given) - len(shape)), *shape]):
        return None
    if isinstance(value, Constant):
        return Constant(Tensor(value.data.array.reshape(value.data.shape[-len(shape) :])))
    return reshaped(value, shape)


def _is_filled_with(expr: Expr, number: float) -> bool:
    return isinstance(expr, Constant) and bool((expr.data.array == number).all())


def _scale_or_shift(graph: Graph, call: Call) -> Expr | None:
    position = 1 if name_of(call) == "multiply" else 2
    for normalized, value in either_order(call):
        norm = graph.sole_producer(normalized, "nn.layer_norm", "nn.rms_norm")
        if norm is None or norm.attrs is None or position >= len(norm.args):
            continue
        rank = len(extents(norm))
        axes = [axis % rank - rank for axis in norm.attrs["axes"]]
        # A scale can join only while there is no shift either.
        neutral = zip(norm.args[position:], (1, 0)[position - 1 :], strict=False)
        if (
            axes == list(range(-len(axes), 0))
            and all(norm.attrs.get(flag, True) for flag in ("center", "scale"))
            and all(_is_filled_with(operand, number) for operand, number in neutral)
            and (parameter := _parameter(value, norm.args[position])) is not None
        ):
            return norm.replace(args=[*norm.args[:position], parameter, *norm.args[position + 1 :]])
    return None


RULES: Rules = [
    ("multiply", _normalization),
    ("divide", _normalization),
    ("multiply", _scale_or_shift),
    ("add", _scale_or_shift),
]
