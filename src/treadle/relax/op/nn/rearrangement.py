"""Layers that only move elements."""

from __future__ import annotations

from treadle import te
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import extents, tensor
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi.nn.dense import flattened_shape
from treadle.te.topi.nn.upsampling import shuffled_shape


@node("relax.nn.pixel_shuffle")
class PixelShuffle(Operator):
    """From (..., channels × r², height, width) to (..., channels, height × r, width × r)."""

    upscale_factor: int

    fusion = OpPatternKind.INJECTIVE

    def infer(self, data: TensorStructInfo) -> StructInfo:
        shape = extents(data)
        result = data.ndim if shape is None else shuffled_shape(shape, self.upscale_factor)[0]
        return tensor(result, data.dtype, data)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.pixel_shuffle(data, self.upscale_factor)


@node("relax.nn.batch_flatten")
class BatchFlatten(Operator):
    """Merges every axis but the first."""

    fusion = OpPatternKind.INJECTIVE
    is_view = True

    def infer(self, data: TensorStructInfo) -> StructInfo:
        shape = extents(data)
        return tensor(2 if shape is None else flattened_shape(shape), data.dtype, data)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.flatten(data)


pixel_shuffle = define(PixelShuffle)
batch_flatten = define(BatchFlatten)
