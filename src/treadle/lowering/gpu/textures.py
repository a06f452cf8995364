"""A buffer in texture scope, with one axis separator, becomes a 2-D image of OpenCL's.

The axes before the separator are its rows, and the others its columns. Tensors are linear, so an
argument is copied into an image, and back if it is written to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.dtype import VOID
from treadle.errors import UnsupportedError
from treadle.ir.node import Node
from treadle.ir.traversal import rewrite, walk
from treadle.lowering.addresses import offset_in
from treadle.lowering.checking import split_checks
from treadle.lowering.gpu.intrinsics import IMAGE_READ, IMAGE_WRITE
from treadle.lowering.gpu.requests import holding, request
from treadle.lowering.gpu.threads import scope_of
from treadle.runtime.gpu.program import ALLOCATE_IMAGE, COPY
from treadle.tir import Buffer, PrimExpr, Stmt, Var

_Access = tir.BufferLoad | tir.BufferStore


def lower_textures(body: Stmt) -> Stmt:
    accesses = [x for x in walk(body) if isinstance(x, _Access) and _is_texture(x.buffer)]
    buffers = {access.buffer.data: access.buffer for access in accesses}
    images = {pointer: pointer.renamed() for pointer in buffers}
    for access in accesses:
        _require_plain(access, buffers[access.buffer.data])

    def with_image(pointer: Var, body: Stmt) -> Stmt:
        buffer = buffers.pop(pointer)
        sides = (math.prod(axes, start=tir.index(1)) for axes in _groups(buffer, buffer.shape))
        return holding(images[pointer], body, ALLOCATE_IMAGE, buffer.dtype, *sides)

    def change(node: Node) -> Node | None:
        if isinstance(node, tir.Allocate) and node.buffer_var in images:
            return with_image(node.buffer_var, node.body)
        if not (isinstance(node, _Access) and node.buffer.data in images):
            return None
        buffer, indices = node.buffer, [split_checks(i)[0] for i in node.indices]
        groups = zip(_groups(buffer, buffer.shape), _groups(buffer, indices), strict=True)
        at = [images[buffer.data], *(offset_in(shape, (), own) for shape, own in groups)]
        if isinstance(node, tir.BufferLoad):
            return tir.Call(node.dtype, IMAGE_READ, at)
        return tir.Evaluate(tir.Call(VOID, IMAGE_WRITE, [*at, node.value]))

    body = rewrite(body, change) if accesses else body
    written = {access.buffer.data for access in accesses if isinstance(access, tir.BufferStore)}
    for pointer, buffer in list(buffers.items()):
        size = math.prod(buffer.shape, start=tir.index(buffer.dtype.itemsize))
        back = [request(COPY, pointer, images[pointer], size)] if pointer in written else []
        steps = [request(COPY, images[pointer], pointer, size), body, *back]
        body = with_image(pointer, tir.sequence(steps))
    return body


def _is_texture(buffer: Buffer) -> bool:
    return "texture" in scope_of(buffer.data) and bool(buffer.axis_separators)


def _groups(buffer: Buffer, axes: Sequence[PrimExpr]) -> list[Sequence[PrimExpr]]:
    [cut] = buffer.axis_separators
    return [axes[:cut], axes[cut:]]


def _require_plain(access: _Access, first: Buffer) -> None:
    buffer = access.buffer
    is_dense = buffer is first and not buffer.strides and buffer.elem_offset == 0
    is_scalar = access.predicate is None and all(i.dtype.lanes == 1 for i in access.indices)
    is_matrix = len(buffer.axis_separators) == 1 and buffer.dtype in ("float16", "float32")
    if not (is_dense and is_scalar and is_matrix):
        raise UnsupportedError(
            f"the texture {buffer.name} must be one dense buffer of float32 or float16 with one "
            "axis separator, used an element at a time"
        )
