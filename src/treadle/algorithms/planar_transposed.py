"""A short transposed convolution with its channels first, computed directly in register tiles.

The results of a line that lie a stride apart, a phase, read neighbouring pixels through the same
taps. So a tile keeps one vector for each phase of each of its filters, and interleaves the phases
when it stores them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from treadle import te, tir
from treadle.algorithms.transposed import MOST_TERMS, lines_landing, taps_landing
from treadle.dtype import FLOAT32, INT64
from treadle.ir.node import node
from treadle.kernels.boxes import Box, boxes
from treadle.kernels.definition import known
from treadle.kernels.shuffles import interleaved, mask, run_of
from treadle.kernels.sliding import FILTERS_IN_A_STEP, LEAST_STEPS
from treadle.kernels.window import LONGEST_WINDOW
from treadle.lowering.statements import finished
from treadle.passes.peephole import dtype_of, extents
from treadle.relax import op
from treadle.relax.expr import Call, Expr, ShapeExpr
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import tensor
from treadle.relax.op.nn.convolution import ConvTranspose
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo
from treadle.te.procedure import Procedure
from treadle.te.topi import shapes
from treadle.te.topi.nn.window import SPATIAL
from treadle.te.topi.shapes import Index, Shape
from treadle.tir import PrimExpr, Var
from treadle.tir.ir_builder import BufferVar

_SUMS = 12
"""The vectors of a tile, which leave some of even sixteen registers for its operands."""
_LONGEST_STRIDE = 4
"""Along a line. With more phases, a tile has too few filters to share its pixels."""


@node("relax.treadle.planar_conv_transpose")
class PlanarConvTranspose(Operator):
    """`plain`, whose result has this `shape`. The weight is (input, output, taps)."""

    plain: ConvTranspose
    taps: Sequence[int]
    lanes: int

    def infer(
        self, data: TensorStructInfo, weight: TensorStructInfo, shape: ShapeStructInfo
    ) -> StructInfo:
        return tensor(shape.values or (), data.dtype, data)

    def lower(self, data: te.Tensor, weight: te.Tensor, shape: Shape) -> te.Tensor:
        conv, code = self.plain, Procedure("conv_transpose")
        code.emit(finished)
        batch, _, *lines, length = shape
        inputs, outputs, _ = (known(extent) or 0 for extent in weight.shape)
        stride, before, depth = conv.strides[-1], conv.padding[conv.rank - 1], inputs // conv.groups
        tiles = tiles_for(conv, outputs)
        filters = math.ceil(outputs / tiles)
        strides = tir.op.ceildiv(length + before % stride, stride)
        sides = [batch, tir.index(conv.groups), tir.index(tiles), *lines, strides]
        axes = {Var("axis", INT64): side.astype(INT64) for side in sides}
        *_, along = axes
        steps = max(depth * taps_landing(conv, self.taps), LEAST_STEPS) * stride
        steps *= math.ceil(filters / FILTERS_IN_A_STEP)
        result = code.output(shape, FLOAT32)
        with (
            boxes(code, axes, steps, {along: self.lanes}) as box,
            code.steps(box.count[along], self.lanes) as done,
        ):
            first = code.named("first", box.first[along] + done + before // stride)
            _Strip(self, box, data, weight, result, first, depth, filters).write()
        return code.tensors()[0]


define(PlanarConvTranspose)


@dataclass(frozen=True)
class _Strip:
    """One tile in each line of a box. It starts `first` strides from the start of the padding."""

    operator: PlanarConvTranspose
    box: Box
    data: te.Tensor
    weight: te.Tensor
    result: BufferVar
    first: PrimExpr
    depth: int
    filters: int

    @property
    def _reaches(self) -> list[tuple[int, int]]:
        """For each tap of a line, how many pixels back it reads, and the phase that it adds to."""
        conv, count = self.operator.plain, self.operator.taps[-1]
        return [divmod(tap * conv.dilation[-1], conv.strides[-1]) for tap in range(count)]

    @property
    def _left(self) -> PrimExpr:
        """Where the tile starts in a line of the result."""
        conv = self.operator.plain
        return self.first * conv.strides[-1] - conv.padding[conv.rank - 1]

    def write(self) -> None:
        code, lanes, stride = self.box.code, self.operator.lanes, self.operator.plain.strides[-1]
        given, length = self.data.shape[-1], self.result.buffer.shape[-1]
        backs, first, left = sorted({back for back, _ in self._reaches}), self.first, self._left

        def border() -> None:
            reads = {x: mask(code, lanes, x - first, given + x - first) for x in backs}
            starts = (left + k * lanes for k in range(stride))
            self._lines(reads, [mask(code, lanes, -start, length - start) for start in starts])

        is_read_whole = tir.op.all(first >= backs[-1], first + lanes <= given)
        is_inside = tir.op.all(is_read_whole, left >= 0, left + stride * lanes <= length)
        code.cases((is_inside, partial(self._lines, {}, [])), (True, border))

    def _lines(self, reads: Mapping[int, BufferVar], writes: Sequence[BufferVar]) -> None:
        """With the masks of the pixels so far back, and of the results, if the tile needs any."""
        code, conv, lanes = self.box.code, self.operator.plain, self.operator.lanes
        stride, outputs = conv.strides[-1], self.weight.shape[1]
        with self.box.points([*self.box.count][:-1]) as point:
            n, group, tile, *line = point.values()
            # The last tile of a group moves back, and stores some of the same values again.
            top = code.named("top", tir.op.minimum(tile * self.filters, outputs - self.filters))
            sums = code.scratch("sums", FLOAT32, self.filters, stride, lanes)
            with code.loop(self.filters, "unroll") as row, code.loop(stride, "unroll") as phase:
                sums[row, phase, run_of(0, lanes)] = tir.const(0, FLOAT32.with_lanes(lanes))
            landing = lines_landing(code, conv, self.operator.taps, line, self.data.shape[2:-1])
            with landing as (tap, source), code.loop(self.depth) as channel:
                self._add(sums, reads, [n, group * self.depth + channel, *source], top, tap)
            with code.loop(self.filters, "unroll") as row:
                phases = [sums[row, phase, run_of(0, lanes)] for phase in range(stride)]
                self._store(phases, writes, [n, group * outputs + top + row, *line])

    def _add(
        self,
        sums: BufferVar,
        masks: Mapping[int, BufferVar],
        line: Index,
        top: PrimExpr,
        first_tap: PrimExpr,
    ) -> None:
        """A lane past the line's end takes no term, since zero times a weight may be NaN."""
        code, lanes, zero = self.box.code, self.operator.lanes, tir.const(0, FLOAT32)
        for tap, (back, phase) in enumerate(self._reaches):
            pixels = code.scratch("pixels", FLOAT32, lanes)
            with code.loop(lanes, "vectorize") as lane:
                pixel = self.data(*line, self.first - back + lane)
                exists = masks[back][lane] if masks else tir.op.all()
                pixels[lane] = tir.op.if_then_else(exists, pixel, zero)
            with code.loop(self.filters, "unroll") as row, code.loop(lanes, "vectorize") as lane:
                old = sums[row, phase, lane]
                new = old + pixels[lane] * self.weight(line[1], top + row, first_tap + tap)
                sums[row, phase, lane] = tir.Select(masks[back][lane], new, old) if masks else new

    def _store(self, phases: Sequence[PrimExpr], masks: Sequence[BufferVar], line: Index) -> None:
        code, lanes = self.box.code, self.operator.lanes
        for number, vector in enumerate(interleaved(code, phases)):
            values = code.scratch("values", FLOAT32, lanes)
            values[run_of(0, lanes)] = vector
            with (
                code.loop(lanes, "vectorize") as lane,
                code.if_scope(masks[number][lane] if masks else tir.op.all()),
            ):
                self.result[*line, self._left + number * lanes + lane] = values[lane]


def tiles_for(conv: ConvTranspose, filters: int) -> int:
    """How many tiles hold the filters of a group."""
    return math.ceil(filters / (_SUMS // conv.strides[-1]))


def planar_sizes(conv: ConvTranspose, call: Call) -> list[int] | None:
    """The weight's, if the tiles can take this call."""
    spatial, (data, weight) = SPATIAL[conv.rank], call.args
    if [conv[name] for name in conv.layout_attributes] != [x + spatial for x in ("NC", "IO", "NC")]:
        return None
    sizes, dtypes = shapes.constants(extents(weight)), {dtype_of(x) for x in (call, data, weight)}
    if sizes is None or not all(sizes) or dtypes != {FLOAT32}:
        return None
    inputs, _, *taps = sizes
    if known(extents(data)[1]) != inputs or inputs % conv.groups:
        return None  # the plain lowering checks the channels
    is_short = conv.strides[-1] <= _LONGEST_STRIDE and taps[-1] <= LONGEST_WINDOW
    is_shallow = inputs // conv.groups * taps_landing(conv, taps) <= MOST_TERMS
    return sizes if is_short and is_shallow else None


def as_planar_tiles(conv: ConvTranspose, call: Call, lanes: int) -> Expr | None:
    if (sizes := planar_sizes(conv, call)) is None:
        return None
    (data, weight), (inputs, outputs, *taps) = call.args, sizes
    matrix = op.reshape(weight, [inputs, outputs, math.prod(taps)])
    return PlanarConvTranspose(conv, taps, lanes)(data, matrix, ShapeExpr(extents(call)))
