"""A stage that mixes whole lines of a tensor, which tables choose, as a resize does its rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from treadle import tir
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite
from treadle.kernels.boxes import Box, boxes, extents_of
from treadle.kernels.definition import Axes, Definition, can_load_early, is_dense, joined
from treadle.kernels.shuffles import mask
from treadle.te.procedure import Procedure
from treadle.tir import BufferLoad, PrimExpr, Stmt, op

BLEND = "treadle.blend"
"""A block's annotation: the lanes of its vectors."""
_STEPS = 4
"""What a result costs."""
_SHORT = 1, 2, 3
"""The lengths of a short line, in vectors."""


@dataclass(frozen=True)
class Blend:
    stage: Definition

    @classmethod
    def of(cls, stage: Definition) -> Blend | None:
        if stage.is_reduction or stage.is_empty or len(stage.spatial) < 2:
            return None
        chosen = [x for x in stage.loads if find(BufferLoad, *x.indices)]
        if len(chosen) < 2 or any(x.buffer is not chosen[0].buffer for x in chosen):
            return None
        value, last = stage.store.value, stage.spatial[-1]
        is_blend = can_load_early(value, stage.store.buffer) and is_dense(value, last)
        return cls(stage) if is_blend else None

    def loops(self, lanes: int) -> Stmt:
        """A line is a run of the last axes. A short one has no loop over its vectors."""
        code, stage, store = Procedure("blend"), self.stage, self.stage.store
        run = joined(stage, stage.spatial, [store.buffer[store.indices], store.value])[-1]
        last = stage.spatial[-1]
        with boxes(code, extents_of(stage, run), _STEPS, {last: lanes}) as box:
            vectors = code.named("vectors", op.ceildiv(box.count[last], lanes))
            lines = partial(self._lines, box, run, lanes)
            short = ((vectors == n, partial(lines, tir.index(n), "unroll")) for n in _SHORT)
            code.cases(*short, (vectors > 0, partial(lines, vectors, "serial")))
        return code.get()

    def _lines(self, box: Box, run: Axes, lanes: int, vectors: PrimExpr, kind: str) -> None:
        """A line reads its tables once, and its last vector has the same mask as every other's."""
        code, stage, (*outer, last) = box.code, self.stage, box.count
        exists = mask(code, lanes, tir.index(0), box.count[last] - (vectors - 1) * lanes)
        with box.points(outer) as point:

            def named(node: Node) -> PrimExpr | None:
                if isinstance(node, BufferLoad) and last not in set(tir.variables(node)):
                    return code.let("entry", stage.at(point, node))
                return None

            store = rewrite(stage.store, before=named)

            def write(vector: PrimExpr, is_whole: bool) -> None:
                with (
                    code.loop(lanes, "vectorize") as lane,
                    code.if_scope(op.all() if is_whole else exists[lane]),
                ):
                    at = run.at(box.first[last] + vector * lanes + lane)
                    code.emit(stage.at(point | at, store))

            with code.loop(vectors - 1, kind) as vector:
                write(vector, is_whole=True)
            write(vectors - 1, is_whole=False)
