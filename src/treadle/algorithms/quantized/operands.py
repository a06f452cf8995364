"""Traces an operand of a product back to its integers, zero points and scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import tir
from treadle.dtype import INT32
from treadle.kernels.definition import known
from treadle.passes.peephole import VIEW, Graph, dtype_of, extents
from treadle.passes.rules.identities import permutation, reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr
from treadle.relax.op.definition import operator_of
from treadle.relax.op.qdq import Dequantize, DequantizeBlocks
from treadle.te.topi.shapes import ONE, Shape

Array = NDArray[Any]


@dataclass(frozen=True)
class Part:
    """A tensor under another shape, whose axes are then put in another order."""

    source: Expr
    shape: Shape
    order: Sequence[int]

    @classmethod
    def of(cls, source: Expr, rank: int, axis: int = -1) -> Part:
        """With so many axes, of which its own last is `axis`."""
        own = [] if all(known(n) == 1 for n in extents(source)) else extents(source)
        after = rank - 1 - axis % rank if own else 0
        return cls(source, [*[ONE] * (rank - len(own) - after), *own, *[ONE] * after], range(rank))

    def permuted(self, order: Sequence[int]) -> Part:
        return replace(self, order=[self.order[axis] for axis in order])

    @property
    def varies(self) -> set[int]:
        """The axes along which it has more than one element."""
        return {k for k, axis in enumerate(self.order) if known(self.shape[axis]) != 1}

    @property
    def expr(self) -> Expr:
        value: Expr = self.source
        if len(extents(value)) != len(self.shape) or extents(value) != list(self.shape):
            value = reshaped(value, self.shape)
        is_plain = list(self.order) == sorted(self.order)
        return value if is_plain else op.permute_dims(value, self.order)

    @property
    def array(self) -> Array | None:
        if not isinstance(self.source, Constant):
            return None
        return self.source.data.array.reshape(list(map(known, self.shape))).transpose(self.order)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Quantized:
    """`(steps - zero) * scale`. The three have one rank, and broadcast but for `blocks`."""

    steps: Part
    zero: Part
    scale: Part | None = None
    blocks: DequantizeBlocks | None = None

    @classmethod
    def of(cls, graph: Graph, operand: Expr) -> Quantized | None:
        """None unless its integers have at most 8 bits."""
        if call := graph.producer(operand, "permute_dims"):
            inner = cls.of(graph, call.args[0])
            return inner and inner.permuted(permutation(call))
        if (call := graph.producer(operand, VIEW)) and dtype_of(call).bits > 8:
            inner = cls.of(graph, call.args[0])
            return inner and inner._reshaped(graph, extents(call))
        widenings = "dequantize", "treadle.dequantize_blocks", "treadle.center", "astype"
        call = graph.producer(operand, *widenings) if dtype_of(operand).bits > 8 else None
        steps, rank = call.args[0] if call else operand, len(extents(operand))
        if not (rank and dtype_of(steps).is_int and dtype_of(steps).bits <= 8):
            return None
        if extents(steps) != extents(operand):
            return None  # the zero point broadcasts it
        whole = Part(steps, extents(steps), range(rank))
        if call and isinstance(operator := operator_of(call), Dequantize):
            return cls._dequantized(whole, call, operator)
        if call and dtype_of(call) is not INT32:
            return None
        zero = call.args[1] if call and call.args[1:] else const(np.int32(0))
        return cls(whole, Part.of(zero, rank))

    @classmethod
    def _dequantized(cls, steps: Part, call: Call, operator: Dequantize) -> Quantized:
        rank, axis, blocks = len(steps.shape), operator.axis, None
        if isinstance(operator, DequantizeBlocks):
            axis, blocks = -1, operator.replace(axis=axis % rank)
        scale, zero = (Part.of(x, rank, axis) for x in call.args[1:])
        return cls(steps, zero, scale, blocks)

    def permuted(self, order: Sequence[int]) -> Quantized:
        blocks = self.blocks and self.blocks.replace(axis=list(order).index(self.blocks.axis))
        scale = self.scale and self.scale.permuted(order)
        return Quantized(self.steps.permuted(order), self.zero.permuted(order), scale, blocks)

    @property
    def varies(self) -> set[int]:
        """The axes along which the zero point or the scale changes."""
        return self.zero.varies | (self.scale.varies if self.scale else set())

    def _reshaped(self, graph: Graph, shape: Sequence[tir.PrimExpr]) -> Quantized | None:
        if self.varies or not shape:
            return None
        scale = self.scale and Part.of(self.scale.source, len(shape))
        steps = Part(graph.bound(self.steps.expr), shape, range(len(shape)))
        return Quantized(steps, Part.of(self.zero.source, len(shape)), scale)


@dataclass(frozen=True)
class Weights:
    """A constant, with the axes (column, taps..., depth).

    `zero` and `scale` broadcast to its columns, or to its blocks of the depth if it has a `block`.
    """

    steps: Array
    zero: Array
    scale: Array | None
    block: int | None
    allows_rounding: bool

    @classmethod
    def of(cls, operand: Quantized) -> Weights | None:
        steps, zero, blocks = operand.steps.array, operand.zero.array, operand.blocks
        scale = operand.scale.array if operand.scale else None
        if steps is None or zero is None or (operand.scale and scale is None) or not steps.size:
            return None
        if blocks.axis != steps.ndim - 1 if blocks else operand.varies - {0}:
            return None
        is_whole = dtype_of(operand.zero.source).is_int
        return cls(
            steps.astype(np.int8 if dtype_of(operand.steps.source).is_signed else np.uint8),
            zero.astype(np.int64 if is_whole else np.float32),
            scale,
            blocks.block_size if blocks else None,
            bool(blocks and blocks.allows_rounding and is_whole),
        )

    @property
    def has_zero_in_range(self) -> bool:
        limits, zero = np.iinfo(self.steps.dtype), self.zero
        return zero.dtype.kind == "i" and limits.min <= zero.min() and zero.max() <= limits.max

    def in_bytes(self, dtype: type[np.integer[Any]]) -> Weights:
        """The same numbers, from signed or unsigned bytes."""
        if self.steps.dtype == dtype:
            return self
        steps = (self.steps.view(np.uint8) ^ 0x80).view(dtype)
        return replace(self, steps=steps, zero=self.zero + (128 if dtype is np.uint8 else -128))

    def in_nibbles(self) -> Weights | None:
        """The same numbers, from unsigned bytes under 16, if that can be."""
        least = -8 if self.steps.dtype == np.int8 else 0
        if self.steps.min() < least or self.steps.max() > least + 15:
            return None
        return replace(self, steps=(self.steps - least).view(np.uint8), zero=self.zero - least)
