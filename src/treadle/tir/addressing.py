"""The methods of `Buffer` that turn indices into offsets, loads, stores and pointers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from treadle.dtype import DataType
from treadle.errors import BadValueError
from treadle.ir.late import late
from treadle.tir import op
from treadle.tir.buffer import Buffer, BufferLoad, check_rank
from treadle.tir.expr import ExprLike, PrimExpr, Ramp, const, convert
from treadle.tir.intrinsics import INTRINSICS
from treadle.tir.stmt import BufferStore

_simplify = late("treadle.arith.facts:simplify")


def _groups(buffer: Buffer) -> list[range]:
    """The axes of each physical dimension."""
    cuts = [0, *buffer.axis_separators, len(buffer.shape)]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def _physical_extent(buffer: Buffer, axes: range) -> PrimExpr:
    if buffer.strides and axes:
        return buffer.strides[axes[0]] * buffer.shape[axes[0]]
    extents = [buffer.shape[axis] for axis in axes]
    return functools.reduce(op.multiply, extents) if extents else const(1)


def get_flattened_buffer(buffer: Buffer) -> Buffer:
    """The same memory, with one axis for each physical dimension."""
    groups = _groups(buffer)
    if not buffer.strides and all(len(axes) == 1 for axes in groups):
        return buffer
    shape = [_physical_extent(buffer, axes) for axes in groups]
    return buffer.replace(shape=shape, strides=(), axis_separators=range(1, len(groups)))


def offset_of(buffer: Buffer, indices: Sequence[ExprLike]) -> list[PrimExpr]:
    """The position of an element along each physical dimension, counted in elements."""
    check_rank(buffer, indices)
    offsets = []
    for axes in _groups(buffer):
        offset = const(0, buffer.elem_offset.dtype)
        for axis in axes:
            if buffer.strides:
                offset += buffer.strides[axis] * indices[axis]
            else:
                offset = offset * buffer.shape[axis] + indices[axis]
        offsets.append(offset)
    offsets[-1] += buffer.elem_offset
    return list(map(_simplify, offsets))


def _vector_indices(buffer: Buffer, begin: Any, dtype: DataType) -> list[PrimExpr]:
    """`begin`, with the last index widened to reach a value of `dtype`."""
    indices = list(map(convert, begin if isinstance(begin, Sequence) else [begin]))
    lanes = dtype.lanes // buffer.dtype.lanes
    if lanes > 1 and indices and indices[-1].dtype.lanes == 1:
        indices[-1] = Ramp(indices[-1], const(1), const(lanes))
    return indices


def vload(
    buffer: Buffer, begin: Any, dtype: str | None = None, predicate: PrimExpr | None = None
) -> PrimExpr:
    """Load a value of `dtype`, which may be a vector of elements, starting at `begin`."""
    wanted = DataType(dtype or buffer.dtype)
    if wanted.scalar is not buffer.dtype.scalar or wanted.lanes % buffer.dtype.lanes:
        raise BadValueError(
            f"cannot load a {wanted} from {buffer.name}, which holds {buffer.dtype}"
        )
    return BufferLoad(buffer, _vector_indices(buffer, begin, wanted), predicate)


def vstore(
    buffer: Buffer, begin: Any, value: ExprLike, predicate: PrimExpr | None = None
) -> BufferStore:
    stored = convert(value)
    return BufferStore(buffer, stored, _vector_indices(buffer, begin, stored.dtype), predicate)


def access_ptr(
    buffer: Buffer,
    access_mask: int | str,
    ptr_type: str = "handle",
    content_lanes: int = 1,
    offset: ExprLike = 0,
    extent: ExprLike | None = None,
) -> PrimExpr:
    """A pointer into the buffer, which declares how much is read ("r") or written ("w") there."""
    if isinstance(access_mask, str):
        if not set(access_mask) <= {"r", "w"}:
            raise BadValueError(f"an access is 'r', 'w' or 'rw', not {access_mask!r}")
        access_mask = Buffer.READ * ("r" in access_mask) + Buffer.WRITE * ("w" in access_mask)
    if extent is None:
        extent = _physical_extent(buffer, range(len(buffer.shape))) - offset
    element = buffer.dtype.with_lanes(buffer.dtype.lanes * content_lanes)
    pointer = INTRINSICS["tvm_access_ptr"](
        INTRINSICS["type_annotation"](element),
        buffer.data,
        (buffer.elem_offset + offset) // content_lanes,
        convert(extent) // content_lanes,
        access_mask,
    )
    return pointer.replace(dtype=ptr_type)
