"""Quantises activations as they come: each block of a row by its own largest magnitude."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from treadle import te, tir
from treadle.dtype import FLOAT32, INT32
from treadle.ir.node import node
from treadle.kernels.shuffles import lane_sums, run_of, swapped
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.procedure import Procedure
from treadle.te.topi.nn.quantization import ROUNDER
from treadle.te.topi.shapes import Shape
from treadle.tir import PrimExpr, builtin, op

_LEAST_PEAK = 8 << 23
"""The bits of 2 to the -119. A smaller peak would have no finite inverse."""


@node("relax.treadle.quantize_rows")
class QuantizeRows(Operator):
    """For each `block` of the last axis, a record of words: its bytes, its scale and its offset.

    The bytes are signed, and the offset is their sum times `-zero`. A NaN or an infinity makes the
    scale one. With `in_pairs`, no two bytes of a pair sum to more than 128 in magnitude.
    The data are first multiplied by any `units`, one for each position on the axis.
    """

    block: int
    lanes: int
    zero: int
    rotates: bool
    """Whether each block first goes through `hadamard`."""
    in_pairs: bool

    def _shape(self, shape: Shape) -> list[PrimExpr]:
        return [*shape[:-1], shape[-1] // self.block, tir.index(self.block // 4 + 2)]

    def infer(self, data: TensorStructInfo, units: TensorStructInfo | None = None) -> StructInfo:
        return tensor(self._shape(data.extents or ()), INT32, data)

    def lower(self, data: te.Tensor, units: te.Tensor | None = None) -> te.Tensor:
        code, lanes = Procedure("quantize_rows"), min(self.lanes, self.block)
        records = code.output(self._shape(data.shape), INT32)
        blocks = int(data.shape[-1]) // self.block  # type: ignore[call-overload]
        with code.grid(data.shape[:-1], 2 * blocks * self.block) as row, code.loop(blocks) as block:
            values = code.scratch("values", FLOAT32, self.block)
            with code.across(self.block // lanes, lanes) as k:
                value = data(*row, at := block * self.block + k).astype(FLOAT32)
                values[k] = value if units is None else value * units(at)
            starts = range(0, self.block, lanes)
            vectors: Sequence[PrimExpr] = [code.let("x", values[run_of(k, lanes)]) for k in starts]
            vectors = _rotated(code, vectors) if self.rotates else vectors
            peak = code.let("peak", self._peak(code, vectors))
            inverse = code.let("inverse", 127 / peak)
            steps: list[PrimExpr] = [
                code.let("steps", _bits(x * inverse + ROUNDER)) for x in vectors
            ]
            for number, vector in enumerate(steps):
                narrow = vector.astype(f"int8x{lanes}")
                words = builtin.reinterpret(INT32.with_lanes(lanes // 4), narrow)
                records[(*row, block, run_of(number * lanes // 4, lanes // 4))] = words
            total = lane_sums(code, [code.let("sums", reduce(tir.Add, steps))])
            records[(*row, block, self.block // 4)] = _bits(peak * (1 / 127))
            # Only the low half of each of the steps is its integer.
            records[(*row, block, self.block // 4 + 1)] = (
                total.astype("int16").astype(INT32) * -self.zero
            )
        return code.tensors()[0]

    def _peak(self, code: Procedure, vectors: Sequence[PrimExpr]) -> PrimExpr:
        """Magnitudes are in the order of their bits, with NaN last."""
        pairs = [x + swapped(x, 1) for x in vectors] if self.in_pairs else []
        sizes = (_bits(x) & 0x7FFFFFFF for x in [*vectors, *pairs])
        peak = lane_sums(code, [code.let("sizes", reduce(tir.Max, sizes))], tir.Max)
        return builtin.reinterpret(FLOAT32, op.maximum(peak, _LEAST_PEAK))


def _bits(real: PrimExpr) -> PrimExpr:
    return builtin.reinterpret(INT32.with_lanes(real.dtype.lanes), real)


def _rotated(code: Procedure, vectors: Sequence[PrimExpr]) -> list[PrimExpr]:
    """The fast Walsh-Hadamard transform: butterflies within each vector, then between them."""
    lanes, rotated = vectors[0].dtype.lanes, list(vectors)
    for bit in (1 << k for k in range(int(math.log2(lanes)))):
        signs = [tir.const(-1 if lane & bit else 1, FLOAT32) for lane in range(lanes)]
        sign = tir.Shuffle(signs, list(map(tir.const, range(lanes))))
        rotated = [code.let("x", x * sign + swapped(x, bit)) for x in rotated]
    for bit in (1 << k for k in range(int(math.log2(len(vectors))))):
        pairs = [(rotated[k & ~bit], rotated[k | bit]) for k in range(len(vectors))]
        rotated = [code.let("x", a - b if k & bit else a + b) for k, (a, b) in enumerate(pairs)]
    return rotated


define(QuantizeRows)
