"""Moves integers, and not the floats that they stand for, so that a QDQ network stays in 8 bits.

A `dequantize` sinks below whatever only picks among its elements, and cancels with a `quantize`
that undoes it. It passes a view, a permutation or a padding only on its way to one of those, since
products and convolutions read through them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from treadle.arith.facts import same_extents
from treadle.passes.narrowing import operand_axes
from treadle.passes.peephole import (
    VIEW,
    Graph,
    Rules,
    dtype_of,
    extents,
    name_of,
    scalar,
)
from treadle.passes.rules.identities import reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, Tuple
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.op.qdq import Dequantize, DequantizeBlocks
from treadle.te.topi import shapes

_MAX_POOLS = [f"nn.max_pool{rank}d" for rank in (1, 2, 3)]
_PICKS = [*_MAX_POOLS, "strided_slice", "image.resize2d", "take"]
_READ_THROUGH = [VIEW, "permute_dims", "nn.pad"]
_MAX_DEPTH = 6
_MOST_TRIALS = 1 << 21
"""A round trip is tried on every integer with every scale, if that makes no more pairs."""
_SMALL_TABLE = 4096


@dataclass(frozen=True)
class _Quantized:
    """A `dequantize` that is yet to be called. With no `axis`, it has one scale and zero point."""

    operator: Dequantize
    steps: Expr
    scale: Expr
    zero: Expr
    axis: int | None
    source: Expr
    """The integers as they were found, before `steps` moved them."""

    def floats(self) -> Call:
        return self.operator.replace(axis=self.axis or 0)(self.steps, self.scale, self.zero)

    def has_parameters_of(self, other: _Quantized) -> bool:
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        kinds = [(x.axis, dtype_of(x.source)) for x in (self, other)]
        return kinds[0] == kinds[1] and all(_are_equal(*pair) for pair in pairs)


def _operator(call: Call) -> Operator:
    operator = operator_of(call)
    assert operator is not None
    return operator


def _are_equal(a: Expr, b: Expr) -> bool:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return np.array_equal(a.data.array.ravel(), b.data.array.ravel())
    return a is b


def _is_single(parameter: Expr) -> bool:
    return all(shapes.is_constant(n, 1) for n in extents(parameter))


def _axis(call: Call) -> int | None:
    """That along which the parameters of a `quantize` or a `dequantize` vary."""
    is_per_tensor = all(map(_is_single, call.args[1:]))
    return None if is_per_tensor else _operator(call)["axis"] % len(extents(call))


def _quantized(graph: Graph, value: Expr, depth: int = _MAX_DEPTH) -> _Quantized | None:
    if (call := graph.producer(value, "dequantize")) is not None:
        operator, (steps, scale, zero) = operator_of(call), call.args
        assert isinstance(operator, Dequantize)
        found = _Quantized(operator, steps, scale, zero, _axis(call), steps)
        return found if dtype_of(steps).is_int else None
    call = graph.producer(value, *_READ_THROUGH) if depth else None
    source = call and _quantized(graph, call.args[0], depth - 1)
    return _moved(call, source) if call and source else None


def _moved(call: Call, source: _Quantized) -> _Quantized | None:
    """The result of a call whose first operand is `source`, if the integers can be given to it."""
    steps = _on_integers(call, source) if dtype_of(call) == dtype_of(call.args[0]) else None
    if steps is None or source.axis is None:
        return replace(source, steps=steps) if steps else None
    axis = _axis_after(call, source.axis)
    return None if axis is None else replace(source, steps=steps, axis=axis)


def _axis_after(call: Call, axis: int) -> int | None:
    """The axis of the result that has the positions of this axis of the first operand."""
    followed = (operand_axes(call, own) or [None] for own in range(len(extents(call))))
    return next((own for own, axes in enumerate(followed) if axes[0] == axis), None)


def _on_integers(call: Call, source: _Quantized) -> Call | None:
    operator, name = _operator(call), name_of(call)
    if name == VIEW:
        return reshaped(source.steps, extents(call))
    if name in _MAX_POOLS:
        keeps_order = isinstance(source.scale, Constant) and (source.scale.data.array > 0).all()
        if not keeps_order or _may_see_only_padding(operator):
            return None
    elif name == "image.resize2d":
        extrapolates = operator["coordinate_transformation_mode"] == "tf_crop_and_resize"
        if operator["method"] != "nearest_neighbor" or extrapolates or operator["out_dtype"]:
            return None
    elif name == "take" and operator["mode"] == "nan":
        return None
    elif name == "nn.pad" and operator["pad_mode"] == "constant":
        zero, (low, high) = scalar(source.zero), dtype_of(source.source).limits
        is_step = zero is not None and zero.is_integer() and low <= zero <= high
        if operator["pad_value"] != 0 or not is_step or scalar(source.scale) is None:
            return None
        operator = operator.replace(pad_value=zero)
    return operator(source.steps, *call.args[1:])


def _may_see_only_padding(pool: Operator) -> bool:
    """Such a window gives minus infinity, which no integer stands for."""
    widest = [
        max(pool["padding"][n :: len(pool["pool_size"])]) for n in range(len(pool["strides"]))
    ]
    sides = zip(widest, pool["pool_size"], pool["dilation"], strict=True)
    return any(width >= size or (width and gap > 1) for width, size, gap in sides)


def _pick(graph: Graph, call: Call) -> Expr | None:
    source = _quantized(graph, call.args[0])
    result = source and _moved(call, source)
    return result.floats() if result else None


def _concat(graph: Graph, call: Call) -> Expr | None:
    fields = call.args[0].fields if isinstance(call.args[0], Tuple) else []
    parts = [part for field in fields if (part := _quantized(graph, field))]
    if not parts or len(parts) < len(fields) or not all(map(parts[0].has_parameters_of, parts)):
        return None
    if parts[0].axis == (_operator(call)["axis"] or 0) % len(extents(call)):
        return None
    steps = call.replace(args=[Tuple([graph.bound(part.steps) for part in parts])])
    return replace(parts[0], steps=steps).floats()


def _round_trip(graph: Graph, call: Call) -> Expr | None:
    """PyTorch multiplies by the reciprocal of the scale, and then quantises in steps of 1."""
    real, scale, zero = call.args
    product = graph.producer(real, "multiply")
    real, factor = product.args if product else (real, const(1, dtype_of(real)))
    source, dtype = _quantized(graph, real), dtype_of(call)
    if source is None or dtype_of(source.source) != dtype or scalar(factor) is None:
        return None
    given = source.scale, source.zero, factor, scale, zero
    arrays = [x.data.array.reshape(-1) for x in given if isinstance(x, Constant)]
    if len(arrays) < len(given) or _axis(call) != source.axis:
        return None
    if max(x.size for x in arrays) << dtype.bits > _MOST_TRIALS:
        return None
    if any(dtype_of(x).bits > 32 for x in (real, source.scale, scale)):
        return None
    old_scale, old_zero, times, new_scale, new_zero = (x.astype("float32") for x in arrays)
    steps = np.arange(dtype.limits[0], dtype.limits[1] + 1, dtype="float32")[:, None]
    with np.errstate(all="ignore"):
        floats = ((steps - old_zero) * old_scale).astype(dtype_of(real).numpy)
        floats = (floats * times).astype(floats.dtype).astype("float32")
        is_identity = (np.rint(floats / new_scale) + new_zero == steps).all()
    return source.steps if is_identity else None


def _take_with_scales(graph: Graph, call: Call) -> Expr | None:
    """Each of the table's entries has a scale of its own, which is taken with it."""
    take, (table, indices) = _operator(call), call.args
    source, axis = _quantized(graph, table), (take["axis"] or 0) % len(extents(table))
    if source is None or source.axis != axis or take["mode"] == "nan":
        return None
    listed = (x for x in (source.scale, source.zero) if not _is_single(x))
    if not all(same_extents(extents(x), [extents(table)[axis]]) for x in listed):
        return None  # it may yet have one element
    flat = graph.bound(reshaped(indices, [shapes.size(extents(indices))]))
    scale, zero = (
        x if _is_single(x) else take.replace(axis=0)(x, flat) for x in (source.scale, source.zero)
    )
    entries = replace(source, steps=take(source.steps, flat), scale=scale, zero=zero)
    return reshaped(entries.floats(), extents(call))


def _take_of_blocks(graph: Graph, call: Call) -> Expr | None:
    take, (table, indices) = _operator(call), call.args
    blocks = graph.producer(table, "treadle.dequantize_blocks")
    operator = blocks and operator_of(blocks)
    if not (blocks and isinstance(operator, DequantizeBlocks)) or take["mode"] == "nan":
        return None
    rank = len(extents(table))
    along, axis = (take["axis"] or 0) % rank, operator.axis % rank
    if along == axis:
        return None
    taken = (take(x, indices) if extents(x) else x for x in blocks.args)
    return operator.replace(axis=axis if axis < along else axis - rank)(*taken)


def _take_of_nibbles(graph: Graph, call: Call) -> Expr | None:
    """A table whose values span less than 16 is stored with each row's two halves overlaid."""
    take, (table, indices) = _operator(call), call.args
    if not isinstance(table, Constant) or table.data.array.size < _SMALL_TABLE:
        return None
    dtype, (*rows, width) = table.data.dtype, table.data.shape
    is_along_rows = (take["axis"] or 0) % (len(rows) + 1) < len(rows)
    if not (dtype.is_int and dtype.bits <= 8 and is_along_rows and width > 1):
        return None
    values = table.data.array.astype("int8" if dtype.is_signed else "uint8", copy=False)
    if int(values.max()) - int(least := values.min()) > 15 or take["mode"] == "nan":
        return None
    nibbles, half = (values - least).view("uint8"), -(-width // 2)
    packed = nibbles[..., :half].copy()
    packed[..., : width - half] |= nibbles[..., half:] << 4
    both = graph.bound(take(const(packed).replace(span=table.span), indices))
    halves = op.bitwise_and(both, const(15, "uint8")), op.right_shift(both, const(4, "uint8"))
    joined = op.concat(Tuple(list(map(graph.bound, halves))), -1)
    whole = op.strided_slice(joined, [len(extents(call)) - 1], [0], [width])
    return op.astype(op.add(whole, const(least.view("uint8"))) if least else whole, dtype)


RULES: Rules = [
    *((name, _pick) for name in _PICKS),
    ("concat", _concat),
    ("quantize", _round_trip),
    ("take", _take_with_scales),
    ("take", _take_of_blocks),
    ("take", _take_of_nibbles),
]
