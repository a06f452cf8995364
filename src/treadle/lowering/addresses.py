"""Where the elements of a buffer lie. A vector index that is a ramp stays one, and so dense."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.dtype import INT64, DataType
from treadle.tir import Buffer, PrimExpr, op


def offset_in(
    shape: Sequence[PrimExpr],
    strides: Sequence[PrimExpr],
    indices: Sequence[PrimExpr],
    dtype: DataType = INT64,
) -> PrimExpr:
    """The position of an element, by these strides or else row-major, in `dtype` or a wider one."""
    if indices and isinstance(last := indices[-1], tir.Ramp):
        base = offset_in(shape, strides, [*indices[:-1], last.base], dtype)
        step = last.stride.astype(base.dtype)
        return tir.Ramp(base, step * strides[-1] if strides else step, last.lanes)
    offset = tir.index(0, dtype)
    for axis, position in enumerate(indices):
        if strides:
            offset += position * (tir.index(0, dtype) + strides[axis])
        else:
            offset = offset * shape[axis] + position
    return offset


def shifted(position: PrimExpr, start: PrimExpr) -> PrimExpr:
    if isinstance(position, tir.Ramp):
        return tir.Ramp(start + position.base, position.stride, position.lanes)
    return position if start == 0 else start + position


def flat_offset(buffer: Buffer, indices: Sequence[PrimExpr]) -> PrimExpr:
    """Where an element lies, counted in elements from the buffer's data pointer."""
    return shifted(offset_in(buffer.shape, buffer.strides, indices), buffer.elem_offset)


def span_of(buffer: Buffer) -> PrimExpr:
    """How many elements lie between the data pointer and the buffer's end."""
    if buffer.strides:
        return op.maximum(flat_offset(buffer, [extent - 1 for extent in buffer.shape]) + 1, 0)
    return math.prod(buffer.shape, start=tir.index(1)) + buffer.elem_offset
