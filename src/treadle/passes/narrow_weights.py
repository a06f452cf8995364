"""Finds quantised operands that are spelled out as casts and arithmetic, before they are folded.

`(astype(w) - zero_point) * scale` becomes a `dequantize`, and a cast to int32 becomes a `center`.
The rules start from a product, a convolution or a `take`, so a mask that is cast still folds.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32, INT32, DataType
from treadle.ir.transform import Pass
from treadle.passes.peephole import (
    VIEW,
    Graph,
    Rule,
    dtype_of,
    extents,
    name_of,
    peephole_pass,
)
from treadle.passes.rules.algebra import either_order
from treadle.passes.rules.identities import reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, ShapeExpr
from treadle.relax.op.qdq import center, dequantize_blocks
from treadle.relax.usage import uses
from treadle.te.topi import shapes

_PRODUCTS = "matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d"
_MAX_DEPTH = 8
"""Enough for a weight that is unpacked from nibbles. A rule must not walk a whole model."""


def KeepWeightsNarrow() -> Pass:
    rules = [(name, rule) for name in _PRODUCTS for rule in (_integer_product, _float_product)]
    return peephole_pass("KeepWeightsNarrow", rules, [("take", _table)])


@dataclass(frozen=True)
class _Steps:
    """Integers of up to 8 bits, less a zero point that broadcasts to them."""

    integers: Expr
    zero: Expr | None = None


def _is_narrow(value: Expr) -> bool:
    return dtype_of(value).is_int and dtype_of(value).bits <= 8


def _is_constant(graph: Graph, value: Expr, depth: int = _MAX_DEPTH) -> bool:
    if isinstance(value, Constant):
        return True
    made = graph.definition(value) if depth else None
    return made is not None and all(_is_constant(graph, x, depth - 1) for x in uses(made))


def _steps(graph: Graph, value: Expr, depth: int = _MAX_DEPTH) -> _Steps | None:
    """What a value is, if its casts and its subtraction lose nothing."""
    if _is_narrow(value):
        return _Steps(value)
    dtype, call = dtype_of(value), graph.producer(value, "astype", "subtract")
    if call is None or not (dtype.is_float or dtype.is_signed) or dtype.bits < 16:
        return None
    if not (depth and (source := _steps(graph, call.args[0], depth - 1))):
        return None
    if name_of(call) == "astype":
        return source if dtype.is_float or dtype_of(call.args[0]).is_int else None
    if source.zero is not None or not same_extents(extents(call), extents(source.integers)):
        return None
    return _Steps(source.integers, _narrowest(graph, call.args[1], source.integers))


def _narrowest(graph: Graph, zero: Expr, integers: Expr) -> Expr:
    """A zero point as narrow integers, if it is known to hold nothing else."""
    if (cast := _steps(graph, zero)) and cast.zero is None:
        return cast.integers
    if isinstance(zero, Constant):
        array, (low, high) = zero.data.array, dtype_of(integers).limits
        if ((low <= array) & (array <= high)).all() and not (array % 1).any():
            return const(array, dtype_of(integers))
    return zero


def _under_permutation(graph: Graph, value: Expr, rewrite: Rule) -> Expr | None:
    permute = graph.producer(value, "permute_dims")
    source = permute and rewrite(graph, permute.args[0])
    return permute.replace(args=[source]) if permute and source else rewrite(graph, value)


def _integer_product(graph: Graph, call: Call) -> Expr | None:
    if dtype_of(call) != INT32:
        return None
    operands = [_under_permutation(graph, x, _centered) for x in call.args]
    return call.replace(args=operands) if all(operands) else None


def _centered(graph: Graph, value: Expr) -> Expr | None:
    if not (steps := _steps(graph, value)):
        return None
    zero = steps.zero or const(0, dtype_of(steps.integers))
    return center(steps.integers, zero) if _is_narrow(zero) else None


def _float_product(graph: Graph, call: Call) -> Expr | None:
    operands = [_under_permutation(graph, x, _dequantized) for x in call.args]
    pairs = zip(operands, call.args, strict=True)
    return call.replace(args=[new or old for new, old in pairs]) if any(operands) else None


def _table(graph: Graph, call: Call) -> Expr | None:
    table = _dequantized(graph, call.args[0])
    return table and call.replace(args=[table, call.args[1]])


def _dequantized(graph: Graph, weight: Expr) -> Expr | None:
    dtype, shape = dtype_of(weight), extents(weight)
    if not dtype.is_float or dtype.bits not in (16, 32) or len(shape) < 2:
        return None
    while (call := graph.producer(weight, VIEW, "astype")) is not None:
        kept = (dtype_of(call), FLOAT32) if name_of(call) == "astype" else (dtype_of(call),)
        if dtype_of(call.args[0]) not in kept:
            break
        weight = call.args[0]
    product = graph.producer(weight, "multiply")
    for cast, scale in either_order(product) if product else [(weight, const(1, dtype))]:
        steps = _steps(graph, cast)
        if not steps or not same_extents(extents(cast), extents(weight)):
            continue
        if _is_constant(graph, steps.integers):
            return _scaled(steps, scale, shape, dtype)
    return None


def _scaled(steps: _Steps, scale: Expr, shape: shapes.Shape, dtype: DataType) -> Expr | None:
    """The steps times a scale that broadcasts to them, viewed in this shape."""
    whole, zero = extents(steps.integers), steps.zero or const(0, dtype_of(steps.integers))
    varying = {*_varying(scale, len(whole)), *_varying(zero, len(whole))}
    counts = [n if axis in varying else shapes.ONE for axis, n in enumerate(whole)]
    shared = [axis for axis in _varying(steps.integers, len(whole)) if axis not in varying]

    def spread(parameter: Expr, table: shapes.Shape) -> Expr:
        return reshaped(op.broadcast_to(parameter, ShapeExpr(counts)), table)

    def compact(parameter: Expr, table: shapes.Shape) -> Expr:
        is_single = not _varying(parameter, len(whole))
        return reshaped(parameter, []) if is_single else spread(parameter, table)

    integers = reshaped(steps.integers, shape)
    if not varying or (len(varying) == 1 and same_extents(whole, shape)):
        vectors = (compact(x, [shapes.size(counts)]) for x in (scale, zero))
        return op.dequantize(integers, *vectors, min(varying, default=0), dtype)
    if len(shared) != 1 or not (sizes := shapes.constants(whole)) or 0 in sizes:
        return None
    [axis] = shared
    block = sizes[axis]
    table = counts
    if not same_extents(whole, shape):  # then the view must join the blocks to their axis
        joined = [*whole[: axis - 1], whole[axis - 1] * block, *whole[axis + 1 :]]
        if not axis or not same_extents(joined, shape):
            return None
        table, axis = shapes.without(counts, [axis]), axis - 1
    parameters = spread(scale, table), compact(zero, table)
    return dequantize_blocks(integers, *parameters, axis, dtype, block)


def _varying(tensor: Expr, rank: int) -> list[int]:
    """The axes, among so many, along which a tensor is not broadcast."""
    own = extents(tensor)
    return [axis for axis, n in enumerate(own, rank - len(own)) if not shapes.is_constant(n, 1)]
