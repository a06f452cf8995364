"""Floats times quantised weights: exactly, or with the floats quantised too if they may be."""

from __future__ import annotations

import numpy as np

from treadle.algorithms.quantized.layer import Layer, in_blocks
from treadle.algorithms.quantized.operands import Array, Weights
from treadle.algorithms.quantized.products import BlockProduct, DequantizingProduct
from treadle.algorithms.quantized.rows import QuantizeRows
from treadle.arith.facts import same_extents
from treadle.dtype import FLOAT32
from treadle.kernels.microkernels import STEPS_IN_HALVES, microkernels_of
from treadle.passes.peephole import dtype_of, extents
from treadle.passes.rules.identities import lengthened, reshaped
from treadle.relax.expr import Call, Expr
from treadle.relax.op.definition import operator_of
from treadle.tir.dots import Dot

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128
"""Of activations. The sum of a longer one's bytes would not fit 16 bits."""


def rounding_layer(layer: Layer) -> Expr | None:
    """The weights are the unsigned operand, so the correction for that is one number a row."""
    weights, block, data = layer.weights, layer.weights.block or 0, layer.call.args[0]
    if not weights.allows_rounding or block < _SHORTEST_BLOCK or block.bit_count() > 1:
        return None
    dot, nibbles = microkernels_of(layer.cpu, of_words=True).bytes_dot, weights.in_nibbles()
    assert dot is not None
    weights = nibbles or weights.in_bytes(np.int8 if dot is Dot.S8_S8 else np.uint8)
    steps = in_blocks(weights.steps, block).reshape(*weights.steps.shape[:-1], -1)
    block = min(block, 4 * STEPS_IN_HALVES if nibbles and dot is Dot.PAIRS else _LONGEST_BLOCK)
    dot = Dot.NIBBLES if nibbles and dot is not Dot.S8_S8 else dot

    rotation = layer.graph.producer(data, "treadle.hadamard")
    rotates = bool(rotation and (operator := operator_of(rotation)) and operator["size"] == block)
    data = rotation.args[0] if rotation and rotates else data
    units: list[Expr] = []
    if short := steps.shape[-1] - layer.depth:
        data = lengthened(data, len(extents(data)), short)
    elif (product := layer.graph.producer(data, "multiply")) and _scales_channels(product):
        data, *units = product.args
    zero, tables = _parameters(weights)
    options = block, layer.cpu.lanes(FLOAT32), int(zero) if len(tables) == 1 else 1
    records = layer.padded(QuantizeRows(*options, rotates, dot is Dot.PAIRS)(data, *units), [0, 0])
    words = (_two_in_a_byte(steps, 4) if nibbles else steps).view(np.int32)
    packing = 2 if nibbles else 1
    elements = in_blocks(words, block // 4 // packing)
    return layer.product(BlockProduct, records, elements, *tables, dot=dot.value, packing=packing)


def _scales_channels(product: Call) -> bool:
    (data, units), shape = product.args, extents(product)
    fits = same_extents(extents(data), shape) and same_extents(extents(units), shape[-1:])
    return fits and dtype_of(product) is FLOAT32


def dequantizing_layer(layer: Layer) -> Expr:
    block, data = layer.weights.block or layer.depth, layer.call.args[0]
    nibbles = None if block % 2 else layer.weights.in_nibbles()
    weights = nibbles or layer.weights
    steps, (zero, tables) = in_blocks(weights.steps, block), _parameters(weights)
    image = layer.graph.bound(layer.padded(data, [-layer.depth % block]))
    blocks = reshaped(image, [*extents(image)[:-1], layer.groups * steps.shape[-2], block])
    elements, packing = (_two_in_a_byte(steps, 1), 2) if nibbles else (steps, 1)
    return layer.product(DequantizingProduct, blocks, elements, *tables, zero=zero, packing=packing)


def _parameters(weights: Weights) -> tuple[float, list[Array]]:
    """The first zero point; and the scales, and the zero points if they differ, for each block."""
    assert weights.scale is not None
    *outer, depth = weights.steps.shape
    shape, zeros = [*outer, -(-depth // (weights.block or depth))], weights.zero
    tables = [np.broadcast_to(weights.scale, shape)]
    if zeros.min() != zeros.max():
        narrowest = np.result_type(*map(np.min_scalar_type, (zeros.min(), zeros.max())))
        tables.append(
            np.broadcast_to(zeros.astype(narrowest) if zeros.dtype.kind == "i" else zeros, shape)
        )
    return float(zeros.flat[0]), tables


def _two_in_a_byte(steps: Array, run: int) -> Array:
    """Runs of so many nibbles take the low and the high halves of their bytes in turn."""
    runs = steps.reshape(*steps.shape[:-1], -1, 2, run)
    return (runs[..., 0, :] | runs[..., 1, :] << 4).reshape(*steps.shape[:-1], -1)  # type: ignore[no-any-return]
