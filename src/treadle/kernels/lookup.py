"""A stage that picks from each line of a tensor by the same indices, as a resize does.

Neighbouring results mostly pick from a short part of the line. That is then loaded whole and
permuted in registers, which takes a fraction of a gather's time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from treadle import tir
from treadle.arith import Poly
from treadle.dtype import BOOL, INT32, INT64
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import rewrite
from treadle.kernels.boxes import Box, boxes, extents_of
from treadle.kernels.definition import Definition, can_load_early, known, stride_of
from treadle.kernels.shuffles import mask, run_of
from treadle.te.procedure import Procedure
from treadle.tir import BufferLoad, PrimExpr, Stmt, builtin, op
from treadle.tir.ir_builder import BufferVar

LOOKUP = "treadle.lookup"
"""A block's annotation: the lanes of its vectors."""
_STRETCHES = 1, 3
"""In vectors. Picks that lie farther apart are gathered."""
_SHORTEST = 4
_STEPS = 2
"""What a result costs."""


@dataclass(frozen=True)
class Lookup:
    """The `picks` read one line, at places that depend on the result's last axis alone."""

    stage: Definition
    picks: Sequence[BufferLoad]

    @classmethod
    def of(cls, stage: Definition) -> Lookup | None:
        if stage.is_reduction or stage.is_empty or len(stage.spatial) < 2:
            return None
        (*outer, last), value = stage.spatial, stage.store.value
        strides = {load: stride_of(load, last) for load in stage.loads}
        picks = [x for x in stage.loads if strides[x] not in (Poly.of(0), Poly.of(1))]
        if not picks or (known(stage.extents[last]) or _SHORTEST) < _SHORTEST:
            return None
        if not can_load_early(value, stage.store.buffer):
            return None
        source, row = picks[0].buffer, list(picks[0].indices[:-1])
        if source.dtype.bits > 32 or last in set(tir.variables(*row)):
            return None
        for pick in picks:
            *line, place = pick.indices
            if pick.buffer is not source or not structural_equal(line, row):
                return None
            if not set(tir.variables(place)).isdisjoint(outer):
                return None
            if (stride := strides[pick]) is not None and abs(stride.value or 0) > _STRETCHES[-1]:
                return None
        return cls(stage, picks)

    def loops(self, lanes: int) -> Stmt:
        code, (*_, row, last) = Procedure("lookup"), self.stage.spatial
        with (
            boxes(code, extents_of(self.stage), _STEPS, {last: lanes}, band=row) as box,
            code.steps(box.count[last], lanes) as done,
        ):
            first, count = code.named("first", box.first[last] + done), box.count[last] - done
            _Strip(self, box, first, mask(code, lanes, tir.index(0), count), lanes).write(count)
        return code.get()


@dataclass(frozen=True)
class _Strip:
    """One vector of results, from `first` on, in each line of a box."""

    lookup: Lookup
    box: Box
    first: PrimExpr
    exists: BufferVar
    lanes: int

    def write(self, count: PrimExpr) -> None:
        code, picks, lanes = self.box.code, self.lookup.picks, self.lanes
        # If the places rise or fall, the least is at an end. Others are found not to fit.
        ends = (self._place(x, k) for x in picks for k in (0, op.minimum(count, lanes) - 1))
        start = code.let("start", op.maximum(reduce(op.minimum, ends), 0))
        length = code.named("length", picks[0].buffer.shape[-1].astype(INT64) - start)
        offsets = code.scratch("offsets", INT64, len(picks), lanes)
        for k, pick in enumerate(picks):
            with code.loop(lanes, "vectorize") as lane:
                offset = self._place(pick, lane) - start
                offsets[k, lane] = op.if_then_else(self.exists[lane], offset, tir.index(0))
        vectors: list[PrimExpr] = [offsets[k, run_of(0, lanes)] for k in range(len(picks))]
        least, most = reduce(op.minimum, vectors), reduce(op.maximum, vectors)

        def fits(cells: int) -> PrimExpr:
            is_outside = op.any(least < 0, most >= op.minimum(length, cells * lanes))
            return tir.Not(tir.Call(BOOL, builtin.ANY_LANE, [is_outside]))

        permuted = partial(self._permuted, start, length, vectors)
        code.cases(*((fits(n), partial(permuted, n)) for n in _STRETCHES), (True, self._gathered))

    def _place(self, pick: BufferLoad, lane: PrimExpr | int) -> PrimExpr:
        stage = self.lookup.stage
        return stage.at({stage.spatial[-1]: self.first + lane}, pick.indices[-1]).astype(INT64)

    def _permuted(
        self, start: PrimExpr, length: PrimExpr, offsets: Sequence[PrimExpr], count: int
    ) -> None:
        code, stage, picks, lanes = self.box.code, self.lookup.stage, self.lookup.picks, self.lanes
        source, dtype = picks[0].buffer, picks[0].dtype
        places = [code.let("places", x.astype(INT32.with_lanes(lanes))) for x in offsets]
        masks = [mask(code, lanes, tir.index(0), length - k * lanes) for k in range(count)]
        with self.box.points(stage.spatial[:-1]) as point:
            row = [stage.at(point, index) for index in picks[0].indices[:-1]]
            cells = code.scratch("cells", dtype, count, lanes)
            for k, is_inside in enumerate(masks):
                with code.loop(lanes, "vectorize") as lane:
                    element = source[*row, start + k * lanes + lane]
                    cells[k, lane] = op.if_then_else(is_inside[lane], element, tir.const(0, dtype))
            picked = {id(pick): code.scratch("picked", dtype, lanes) for pick in picks}
            for pick, place in zip(picks, places, strict=True):
                vectors = [cells[k, run_of(0, lanes)] for k in range(count)]
                picked[id(pick)][run_of(0, lanes)] = _looked_up(vectors, place)
            self._store(point, picked)

    def _gathered(self) -> None:
        with self.box.points(self.lookup.stage.spatial[:-1]) as point:
            self._store(point, {})

    def _store(self, point: dict[tir.Var, PrimExpr], picked: dict[int, BufferVar]) -> None:
        code, stage = self.box.code, self.lookup.stage
        with code.loop(self.lanes, "vectorize") as lane, code.if_scope(self.exists[lane]):
            store = rewrite(
                stage.store, before=lambda x: picked[id(x)][lane] if id(x) in picked else None
            )
            code.emit(stage.at(point | {stage.spatial[-1]: self.first + lane}, store))


def _looked_up(vectors: Sequence[PrimExpr], places: PrimExpr) -> PrimExpr:
    """The elements at some places of the vectors, which lie end to end."""
    *earlier, last = vectors
    picked = tir.Call(last.dtype, builtin.PERMUTE, [last, places])
    if not earlier:
        return picked
    return tir.Select(places < len(earlier) * last.dtype.lanes, _looked_up(earlier, places), picked)
