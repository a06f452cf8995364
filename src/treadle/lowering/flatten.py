"""Gives each buffer one dimension for each group of axes that its axis separators mark."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.arith.facts import simplify
from treadle.dtype import INT32, INT64, DataType
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite
from treadle.lowering.addresses import offset_in, shifted
from treadle.lowering.checking import split_checks, with_checks
from treadle.tir import Buffer, BufferRegion, IntImm, PrimExpr, Stmt, builtin, op


def flatten_buffers(body: Stmt, linear: bool = False) -> Stmt:
    """With `linear`, all of a buffer's axes are one group, indexed in int64: a CPU's view of it.

    A buffer of bools becomes one of the bytes that hold them.
    """
    layout = functools.cache(lambda buffer: _Layout.of(buffer, linear))

    def flattened(node: Node) -> Node | None:
        match node:
            case tir.BufferLoad():
                flat, indices = layout(node.buffer).flat, layout(node.buffer).indices(node.indices)
                return node.replace(buffer=flat, indices=indices).astype(node.dtype)
            case tir.BufferStore():
                flat, indices = layout(node.buffer).flat, layout(node.buffer).indices(node.indices)
                value = node.value.astype(_stored(node.value.dtype))
                return node.replace(buffer=flat, value=value, indices=indices)
            case tir.Call(op=builtin.ADDRESS_OF, args=[tir.Cast(value=element)]):
                return node.replace(args=[element])
            case BufferRegion():
                return layout(node.buffer).region(node)
            case tir.Block():
                return node.replace(alloc_buffers=[layout(b).flat for b in node.alloc_buffers])
            case tir.Allocate() if linear:  # the back end multiplies the extents, with a check
                return node.replace(dtype=_stored(node.dtype))
            case tir.Allocate():
                return _allocation(node, declared.get(node.buffer_var))
            case tir.DeclBuffer():
                declared[node.buffer.data] = layout(node.buffer).flat
                return node.body
        return None

    declared: dict[tir.Var, Buffer] = {}
    return rewrite(body, flattened)  # type: ignore[no-any-return]


def _stored(dtype: DataType) -> DataType:
    return DataType("int8").with_lanes(dtype.lanes) if dtype.is_bool else dtype


def _product(extents: Sequence[PrimExpr], dtype: DataType) -> PrimExpr:
    return simplify(math.prod(extents, start=tir.index(1, dtype)))  # type: ignore[no-any-return]


def _index_type(extents: Sequence[PrimExpr]) -> DataType:
    """int32 indices stay so, unless they are sure to be too narrow."""
    known = math.prod(extent.value for extent in extents if isinstance(extent, IntImm))
    return INT32 if known <= INT32.limits[1] else INT64


def _allocation(node: tir.Allocate, flat: Buffer | None) -> Stmt:
    size, node = _product(node.extents, INT64), node.replace(dtype=_stored(node.dtype))
    if flat is not None and simplify(op.equal(_product(flat.shape, INT64), size)) == 1:
        return node.replace(extents=flat.shape)
    is_known = isinstance(size, IntImm)
    return node.replace(
        extents=[_product(node.extents, _index_type([size]))] if is_known else [size]
    )


@dataclass(frozen=True)
class _Group:
    """Neighbouring axes that make one physical dimension."""

    axes: slice
    shape: Sequence[PrimExpr]
    strides: Sequence[PrimExpr]
    """In steps of `unit` elements; none, if the buffer is dense."""
    unit: PrimExpr

    @classmethod
    def of(cls, buffer: Buffer, axes: slice, is_alone: bool) -> _Group:
        strides, unit = buffer.strides[axes], tir.const(1)
        if strides and not is_alone and all(simplify(s % strides[-1]) == 0 for s in strides):
            strides, unit = [simplify(s // strides[-1]) for s in strides], strides[-1]
        return cls(axes, buffer.shape[axes], strides, unit)

    def extent(self, dtype: DataType) -> PrimExpr:
        if not self.strides:
            return _product(self.shape, dtype)
        last = offset_in(self.shape, self.strides, [extent - 1 for extent in self.shape], dtype)
        rows = _product([self.strides[0], self.shape[0]], dtype)
        return simplify(op.maximum(rows, last + 1))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Layout:
    flat: Buffer
    groups: Sequence[_Group]
    dtype: DataType
    offset: PrimExpr
    """What the flat index takes over of the buffer's `elem_offset`."""

    @classmethod
    def of(cls, buffer: Buffer, linear: bool) -> _Layout:
        cuts = [0, *(() if linear else buffer.axis_separators), len(buffer.shape)]
        is_alone = len(cuts) == 2
        groups = [_Group.of(buffer, slice(*ends), is_alone) for ends in itertools.pairwise(cuts)]
        dtype = INT64 if linear else _index_type([*buffer.shape, *buffer.strides[:1]])
        zero = tir.const(0, buffer.elem_offset.dtype)
        offset = buffer.elem_offset if is_alone else zero
        is_flat = all(len(group.shape) == 1 for group in groups) and not buffer.strides
        if is_flat and offset == 0 and not buffer.dtype.is_bool:
            return cls(buffer, groups, dtype, zero)
        flat = buffer.replace(
            dtype=_stored(buffer.dtype),
            shape=[shifted(group.extent(dtype), offset) for group in groups],
            strides=[group.unit for group in groups] if buffer.strides and not is_alone else (),
            elem_offset=zero if is_alone else buffer.elem_offset,
            axis_separators=list(range(1, len(groups))),
        )
        return cls(flat, groups, dtype, offset)

    def indices(self, given: Sequence[PrimExpr]) -> list[PrimExpr]:
        last, checks = split_checks(given[-1]) if given else (None, ())
        plain = [] if last is None else [*given[:-1], last]
        flat = [offset_in(g.shape, g.strides, plain[g.axes], self.dtype) for g in self.groups]
        return [*flat[:-1], with_checks(shifted(flat[-1], self.offset), checks)]

    def region(self, box: BufferRegion) -> BufferRegion:
        """From the box's first element to its last."""
        firsts = self.indices([span.min for span in box.region])
        lasts = self.indices([span.min + (span.extent - 1) for span in box.region])
        extents = [simplify(last - first + 1) for first, last in zip(firsts, lasts, strict=True)]
        return BufferRegion(self.flat, list(map(tir.Range.from_min_extent, firsts, extents)))
