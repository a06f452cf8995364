"""A transposed convolution, channels last: one pointwise convolution, and then col2im.

The pointwise one gives what each input pixel contributes through each tap. Col2im adds those that
land on each output pixel. A depthwise one has no sum over channels, so it needs only that step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from treadle import te, tir
from treadle.dtype import FLOAT32
from treadle.ir.node import node
from treadle.lowering.statements import finished
from treadle.lowering.summation import GEMM_TERMS, SLACK
from treadle.passes.peephole import Graph, dtype_of, extents
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, ShapeExpr
from treadle.relax.op.definition import Operator, define, operator_of
from treadle.relax.op.inference import tensor
from treadle.relax.op.nn.convolution import ConvTranspose
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.te.procedure import Procedure
from treadle.te.topi import shapes
from treadle.te.topi.nn.window import SPATIAL
from treadle.te.topi.shapes import Index, Shape
from treadle.tir import PrimExpr
from treadle.tir.ir_builder import BufferVar
from treadle.tir.op import ceildiv, maximum, minimum

_SEGMENT_BYTES = 16 << 10
"""Of a line of the result, which is summed in the first-level cache."""
MOST_TERMS = int(SLACK * GEMM_TERMS)
"""The parts are added plainly, so no more than the numeric contract allows may meet."""


@node("relax.treadle.col2im")
class Col2Im(Operator):
    """The image of this `shape`. The last axis of `parts` has each group's taps' channels.

    With a `weight`, which is (taps, channel), `parts` is an image, and each tap scales it.
    """

    plain: ConvTranspose
    taps: Sequence[int]
    lanes: int

    def infer(
        self,
        parts: TensorStructInfo,
        shape: ShapeStructInfo,
        weight: TensorStructInfo | None = None,
    ) -> StructInfo:
        return tensor(shape.values or (), parts.dtype, parts)

    def lower(self, parts: te.Tensor, shape: Shape, weight: te.Tensor | None = None) -> te.Tensor:
        """A task sums a segment of a line, in whole strides from the start of the padding."""
        conv, code = self.plain, Procedure("col2im")
        code.emit(finished)
        *lines, length, channels = shape
        stride, before = conv.strides[-1], conv.padding[conv.rank - 1]
        result, pitch = code.output(shape, FLOAT32), stride * _number(channels)
        room = max(_SEGMENT_BYTES // (pitch * FLOAT32.itemsize), 1)
        strides = ceildiv(length + before, stride)
        with code.grid([*lines, ceildiv(strides, room)], room * pitch) as (*line, segment):
            first = segment * room
            count = code.named("count", minimum(strides - first, room))
            sums = code.scratch("sums", FLOAT32, room * pitch)
            with code.vectors(count * pitch, self.lanes) as k:
                sums[k] = tir.const(0, FLOAT32)
            with lines_landing(code, conv, self.taps, line[1:], parts.shape[1:-2]) as (tap, source):
                self._add(code, sums, first, count, parts, [line[0], *source], tap, weight)
            left = code.named("left", maximum(first * stride - before, 0))
            width = minimum((first + count) * stride - before, length) - left
            skipped = (left + before - first * stride) * channels
            with code.vectors(width * channels, self.lanes) as k:
                result[*line, left + k // channels, k % channels] = sums[skipped + k]
        return code.tensors()[0]

    def _add(
        self,
        code: Procedure,
        sums: BufferVar,
        first: PrimExpr,
        count: PrimExpr,
        parts: te.Tensor,
        line: Index,
        first_tap: PrimExpr,
        weight: te.Tensor | None,
    ) -> None:
        """Add what one line of the input gives to `count` strides from the `first`."""
        conv, taps, is_scaled = self.plain, math.prod(self.taps), weight is not None
        stride, gap, groups = conv.strides[-1], conv.dilation[-1], 1 if is_scaled else conv.groups
        channels = _number(parts.shape[-1]) // (1 if is_scaled else taps)
        # The taps of one stride lie side by side, in the parts as in the result.
        is_dense = not is_scaled and groups == gap == 1 and self.taps[-1] % stride == 0
        together, own = stride if is_dense else 1, channels // groups
        with code.steps(self.taps[-1], together) as tap:
            shift = code.named("shift", tap * gap // stride - first)
            low = code.named("low", maximum(-shift, 0))
            with (
                code.loop(minimum(count - shift, parts.shape[-2]) - low) as step,
                code.loop(groups) as group,
            ):
                x, number = low + step, first_tap + tap
                place = ((x + shift) * stride + tap * gap % stride) * channels + group * own
                for k in _exactly(code, together * own, self.lanes):
                    if weight is None:
                        sums[place + k] += parts(*line, x, (group * taps + number) * own + k)
                    else:
                        sums[place + k] += parts(*line, x, k) * weight(number, k)


define(Col2Im)


@contextmanager
def lines_landing(
    code: Procedure, conv: ConvTranspose, taps: Sequence[int], line: Index, given: Shape
) -> Iterator[tuple[PrimExpr, Index]]:
    """Over the lines of the input that reach one of the result, each with its first tap."""
    tap, source = tir.index(0), []
    with ExitStack() as scopes:
        for axis, (position, extent) in enumerate(zip(line, given, strict=True)):
            own, stride = scopes.enter_context(code.loop(taps[axis])), conv.strides[axis]
            start = position + conv.padding[axis] - own * conv.dilation[axis]
            lands = tir.op.all(start % stride == 0, start >= 0, start < extent * stride)
            scopes.enter_context(code.if_scope(lands))
            source.append(start // stride)
            tap = (tap + own) * taps[axis + 1]
        yield tap, source


def taps_landing(conv: ConvTranspose, taps: Sequence[int]) -> int:
    """The most that reach one result."""
    steps = (s // math.gcd(s, gap) for s, gap in zip(conv.strides, conv.dilation, strict=True))
    return math.prod(math.ceil(n / step) for n, step in zip(taps, steps, strict=True))


def _exactly(code: Procedure, count: int, lanes: int) -> Iterator[PrimExpr]:
    """Opens loops over so many elements. A masked store would stall the next load of its line."""
    with code.steps(count - count % lanes, lanes) as first, code.loop(lanes, "vectorize") as lane:
        yield first + lane
    if count % lanes:
        with code.loop(count % lanes, "vectorize") as lane:
            yield count - count % lanes + lane


def _number(extent: PrimExpr) -> int:
    assert isinstance(extent, tir.IntImm)
    return extent.value


def as_convolution(graph: Graph, call: Call) -> Expr | None:
    """With no stride it is a convolution with flipped taps, which stores no contributions.

    That multiplies the weights by a padding of zeros, so they must be known to be finite.
    """
    conv, (data, weight) = operator_of(call), call.args
    assert isinstance(conv, ConvTranspose)
    rank, order = conv.rank, f"IO{SPATIAL[conv.rank]}"
    if not isinstance(weight, Constant) or {*conv.strides} != {1}:
        return None
    if len(conv.kernel_layout) != len(order):
        return None
    filters = weight.data.array.transpose([conv.kernel_layout.index(name) for name in order])
    _, outputs, *taps = filters.shape
    reach = np.multiply(np.subtract(taps, 1), conv.dilation)
    padding = np.r_[reach, reach + conv.output_padding] - conv.padding
    if padding.min() < 0 or not filters.size or not np.isfinite(filters).all():
        return None
    filters = filters.reshape(conv.groups, -1, outputs, *taps).swapaxes(1, 2)
    flipped = np.flip(filters.reshape(conv.groups * outputs, -1, *taps), (*range(-rank, 0),))
    kept = "dilation", "groups", "data_layout", "out_layout", "out_dtype"
    options = {name: conv[name] for name in kept} | {"padding": padding.tolist()}
    return getattr(op.nn, f"conv{rank}d")(data, const(np.ascontiguousarray(flipped)), **options)  # type: ignore[no-any-return]


def as_col2im(call: Call, plain: ConvTranspose, axes: list[int], lanes: int) -> Expr | None:
    """`plain` takes the weight in the order of `axes`: the taps, the input, the output."""
    data, result, groups = call.args[0], extents(call), plain.groups
    shape = [extents(call.args[1])[axis] for axis in axes]
    dtypes = {dtype_of(x) for x in (call, *call.args)}
    if (sizes := shapes.constants(shape)) is None or not all(sizes) or dtypes != {FLOAT32}:
        return None
    if shapes.constants(extents(data)[-1:]) != sizes[-2:-1] or sizes[-2] % groups:
        return None  # the plain lowering checks the channels
    weight = op.permute_dims(call.args[1], axes)
    *taps, inputs, outputs = sizes
    if taps_landing(plain, taps) > MOST_TERMS:
        return None
    col2im, depth = Col2Im(plain, taps, lanes), inputs // groups
    if depth == outputs == 1:
        return col2im(data, ShapeExpr(result), op.reshape(weight, [math.prod(taps), groups]))
    apart = op.reshape(weight, [math.prod(taps), groups, depth, outputs])
    columns = groups * math.prod(taps) * outputs
    matrix = op.reshape(op.permute_dims(apart, [2, 1, 0, 3]), [*[1] * plain.rank, depth, columns])
    layouts = {name: plain[name] for name in plain.layout_attributes}
    parts = getattr(op.nn, f"conv{plain.rank}d")(data, matrix, groups=groups, **layouts)
    return col2im(parts, ShapeExpr(result))
