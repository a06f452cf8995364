"""Layers that only move elements."""

from __future__ import annotations

from functools import partial

from treadle import te
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, Precision, define
from treadle.relax.op.inference import extents, tensor
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi.nn.dense import flattened_shape
from treadle.te.topi.nn.upsampling import shuffled_shape


@node("relax.nn.pixel_shuffle")
class PixelShuffle(Operator):
    """From (..., channels × r², height, width) to (..., channels, height × r, width × r)."""

    upscale_factor: int

    fusion = OpPatternKind.INJECTIVE
    precision = Precision.FOLLOW

    def infer(self, data: TensorStructInfo) -> StructInfo:
        shape = extents(data)
        result = data.ndim if shape is None else shuffled_shape(shape, self.upscale_factor)[0]
        return tensor(result, data.dtype, data)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.pixel_shuffle(data, self.upscale_factor)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return g.routed_back(data, partial(call, self))


@node("relax.nn.batch_flatten")
class BatchFlatten(Operator):
    """Merges every axis but the first."""

    fusion = OpPatternKind.INJECTIVE
    is_view = True
    precision = Precision.FOLLOW

    def infer(self, data: TensorStructInfo) -> StructInfo:
        shape = extents(data)
        return tensor(2 if shape is None else flattened_shape(shape), data.dtype, data)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return topi.nn.flatten(data)

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return g.reshape(data.shape)


pixel_shuffle = define(PixelShuffle)
batch_flatten = define(BatchFlatten)
