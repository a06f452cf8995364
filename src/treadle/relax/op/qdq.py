"""Linear quantisation, and its inverse.

A quantised product or convolution is the plain operator on the results of `Widening` operators.
Those keep the integers, scales and zero points until an algorithm is chosen, so every pass that
knows the plain operator knows the quantised one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle import te, tir
from treadle.dtype import FLOAT32, INT32, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.node import node
from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged, elementwise
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.factors import Label, Labels, Leading, aligned, broadcasting, reducing
from treadle.relax.op.inference import broadcast, extents, require_float, tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import broadcast as broadcast_formula
from treadle.te.topi.nn import quantization
from treadle.te.topi.shapes import Shape

if TYPE_CHECKING:
    from treadle.relax.block_builder import BlockBuilder


def _require_quantized(dtype: DataType, name: str) -> None:
    if not (dtype.is_void or dtype.is_int or (dtype.is_float and dtype.bits <= 8)):
        raise BadTypeError(f"`{name}` must be of integers, or floats of up to 8 bits, not {dtype}")


@node()
class Widening(Operator):
    """Gives the numbers that its first operand's integers stand for.

    It is not folded, so weights stay narrow.
    """

    fusion = OpPatternKind.BROADCAST


@node()
class Scaling(Operator):
    """`scale` and `zero_point` have one element, or one for each position on `axis`."""

    axis: int = -1
    out_dtype: DataType = DataType("int8")

    fusion = OpPatternKind.BROADCAST

    def require_dtypes(self, data: TensorStructInfo) -> None:
        raise NotImplementedError

    def require_shape(self, data: Shape, name: str, parameter: Shape) -> None:
        quantization.parameter_checks(data, self.axis, name, parameter)

    def infer(
        self, data: TensorStructInfo, scale: TensorStructInfo, zero_point: TensorStructInfo
    ) -> StructInfo:
        self.require_dtypes(data)
        require_float(scale, "scale")
        for name, parameter in ("scale", scale), ("zero_point", zero_point):
            shape, own = extents(data), extents(parameter)
            if shape is not None and own is not None:
                self.require_shape(shape, name, own)
        result = data.ndim if data.shape is None else data.shape
        return tensor(result, self.out_dtype, data, scale, zero_point)

    def rearranged(self, stored: Arrangement, data: Expr, *parameters: Expr) -> Rearranged | None:
        if stored.blocks or stored.rank != getattr(data.struct_info, "ndim", None):
            return None
        if not -stored.rank <= self.axis < stored.rank:  # so it is not used
            return Rearranged(self, [stored], stored)
        return Rearranged(self.replace(axis=stored.position(self.axis)), [stored], stored)

    def factors(self, result: Shape, data: Shape, *parameters: Shape) -> Labels:
        axis = [self.axis % max(len(data), 1)]
        return [range(len(data)), *(aligned(shape, axis) for shape in parameters)]


@node("relax.quantize")
class Quantize(Scaling):
    """`round(data / scale) + zero_point`, saturated. A tie rounds to even."""

    def require_dtypes(self, data: TensorStructInfo) -> None:
        require_float(data, "data")
        _require_quantized(self.out_dtype, "out_dtype")

    def lower(self, data: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
        return topi.nn.quantize(data, scale, zero_point, self.axis, self.out_dtype)


@node("relax.dequantize")
class Dequantize(Scaling, Widening):
    """`(data - zero_point) * scale`."""

    out_dtype: DataType = FLOAT32

    def require_dtypes(self, data: TensorStructInfo) -> None:
        _require_quantized(data.dtype, "data")
        if not self.out_dtype.is_float:
            raise BadTypeError(f"`out_dtype` must be of floats, not {self.out_dtype}")

    def lower(self, data: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
        return topi.nn.dequantize(data, scale, zero_point, self.axis, self.out_dtype)


@node("relax.treadle.dequantize_blocks")
class DequantizeBlocks(Dequantize):
    """`scale` has the shape of `data`, with one position for each `block_size` on `axis`.

    So has `zero_point`, unless it is a scalar. With `allows_rounding`, a product that sums over the
    axis may quantise its other operand to 8 bits, in blocks that are no longer.
    """

    block_size: int = 32
    allows_rounding: bool = False

    def require_shape(self, data: Shape, name: str, parameter: Shape) -> None:
        if self.block_size < 1:
            raise BadValueError(f"`block_size` must be positive, not {self.block_size}")
        axis = shapes.normalize_axis(self.axis, len(data))
        if parameter or name == "scale":
            quantization.block_checks(data, axis, self.block_size, name, parameter)

    def lower(self, data: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
        blocks = self.axis % data.ndim, self.block_size
        return quantization.dequantize_blocks(data, scale, zero_point, *blocks, self.out_dtype)

    def rearranged(self, stored: Arrangement, data: Expr, *parameters: Expr) -> Rearranged | None:
        return None

    def factors(self, result: Shape, data: Shape, *parameters: Shape) -> Labels:
        labels: list[Label] = list(range(len(data)))
        is_whole = shapes.equal(data[self.axis] % self.block_size, shapes.ZERO)
        labels[self.axis] = Leading(self.axis % len(data)) if is_whole else None
        return [labels[: len(shape)] for shape in (data, *parameters)]


@node("relax.treadle.center")
class Center(Widening):
    """`data - zero_point` of integers of up to 16 bits, as int32. The operands broadcast."""

    rearranged = elementwise
    factors = broadcasting

    def infer(self, data: TensorStructInfo, zero_point: TensorStructInfo) -> StructInfo:
        for name, operand in ("data", data), ("zero_point", zero_point):
            if not operand.dtype.is_int or operand.dtype.bits > 16:
                raise BadTypeError(f"`{name}` must be of short integers, not {operand.dtype}")
        return broadcast(INT32, data, zero_point)

    def lower(self, data: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
        return broadcast_formula(quantization.centered, "centered", data, zero_point)  # type: ignore[no-any-return]


@node("relax.treadle.quantization_range")
class QuantizationRange(Operator):
    """How far the data reach below 0 and above it over some axes, in float32, on a last axis of 2.

    Neither is negative, so the ranges of parts combine by their maximum. A NaN spoils one of them.
    """

    axis: Sequence[int]

    fusion = OpPatternKind.COMM_REDUCE
    combiner = "max"

    def infer(self, data: TensorStructInfo) -> StructInfo:
        require_float(data, "data")
        if (shape := extents(data)) is None:
            raise BadValueError(f"the extents of `data` must be known, but it has {data}")
        kept = shapes.without(shape, shapes.normalize_axes(self.axis, len(shape)))
        return tensor([*kept, tir.index(2)], FLOAT32, data)

    def expand(self, builder: BlockBuilder, data: Expr) -> Expr:
        axes = shapes.normalize_axes(self.axis, getattr(data.struct_info, "ndim", 0))
        words = builder.emit_te(quantization.packed_range, data, axes)
        return builder.call_te(quantization.unpacked_range, words)

    def rearranged(self, stored: Arrangement, data: Expr) -> Rearranged | None:
        is_whole = len(self.axis) == stored.rank and not stored.blocks
        return Rearranged(self, [stored], Arrangement.permuted([0])) if is_whole else None

    def factors(self, result: Shape, data: Shape) -> Labels:
        return reducing(len(data), self.axis, keepdims=False)


quantize = define(Quantize)
dequantize = define(Dequantize)
dequantize_blocks = define(DequantizeBlocks)
center = define(Center)
quantization_range = define(QuantizationRange)
