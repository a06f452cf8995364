"""Flash attention that reads its keys and values where a cache holds them, with no copy.

A prompt takes the tiles of `TiledAttention`. A step of decoding has too few queries to fill their
lanes, so each query then has a task of its own, which `lone_query.py` writes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle import te, tir
from treadle.algorithms.attention import VECTORS, Operands, TiledAttention, TileTask
from treadle.algorithms.lone_query import LoneQueryTask, heads_together
from treadle.dtype import FLOAT32
from treadle.ir.node import node
from treadle.passes.peephole import Graph, dtype_of, extents
from treadle.passes.views import viewed
from treadle.relax.expr import Expr, Tuple
from treadle.relax.op import astype
from treadle.relax.op.definition import define
from treadle.relax.op.inference import tensor
from treadle.relax.sections import ReadSection, Section
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te.procedure import Procedure
from treadle.te.topi.shapes import ZERO, Shape, replaced
from treadle.tir import PrimExpr, op

_WRITES = "treadle.write_section", "treadle.overwrite_section"
_BY_POSITION = [0, 2, 1, 3]


@dataclass(frozen=True)
class Cached:
    """Keys or values, as a section of a tensor. `alignment` has the rest of an `aligned_cache`."""

    data: Expr
    section: Section
    alignment: Sequence[Expr] = ()

    @classmethod
    def behind(cls, graph: Graph, operand: Expr) -> Cached | None:
        """The cache that an operand of attention is a copy of, if there is one."""
        section, alignment = Section.whole(extents(operand)), []
        if aligned := graph.producer(operand, "treadle.aligned_cache"):
            operand, *alignment = aligned.args
            section = Section.transposed(extents(operand), _BY_POSITION)
        while True:
            operand, outer = viewed(graph.definition, operand)
            section, cast = outer.then(section), graph.producer(operand, "astype")
            if not (cast and dtype_of(cast) == FLOAT32 and dtype_of(cast.args[0]).is_float):
                break
            operand = cast.args[0]
        is_cache = alignment or graph.producer(operand, *_WRITES)
        return cls(operand, section, alignment) if is_cache else None


def over_cache(
    tiled: TiledAttention, query: Expr, caches: Sequence[Cached], bias: Sequence[Expr]
) -> Expr | None:
    """`caches` has the keys and the values. Short floats are widened as they are read."""
    key, value = caches
    if key.alignment[:2] != value.alignment[:2]:
        return None
    readers = [ReadSection(x.section.steps, list(x.section.axes)) for x in caches]
    operands = [*(Tuple([x.data, x.section.bounds]) for x in caches), Tuple(key.alignment)]
    attention = CachedAttention(**dict(tiled.items()), readers=readers)
    result = attention(query, *operands, *bias)
    return result if dtype_of(query) == FLOAT32 else astype(result, dtype_of(query))


@node("relax.treadle.cached_attention")
class CachedAttention(TiledAttention):
    """`key` and `value` each hold the operands of one of the `readers`.

    `alignment` is empty, or has the shifts, the lengths and the span of an `aligned_cache`.
    """

    readers: Sequence[ReadSection] = ()

    def infer(  # type: ignore[override]
        self,
        query: TensorStructInfo,
        key: TupleStructInfo,
        value: TupleStructInfo,
        alignment: TupleStructInfo,
        bias: TensorStructInfo | None = None,
    ) -> StructInfo:
        features = self.readers[1].section(value.fields[1]).shape[3]
        return tensor([*(query.extents or ())[:3], features], FLOAT32, query)

    def lower(  # type: ignore[override]
        self,
        query: te.Tensor,
        key: Sequence[Any],
        value: Sequence[Any],
        alignment: Sequence[Any],
        bias: te.Tensor | None = None,
    ) -> te.Tensor:
        (batch, queries, heads, depth), code = query.shape, Procedure("attention")
        readers: list[Any] = [
            _Reader(data, reader.section(bounds), *alignment[2:])
            for reader, (data, bounds) in zip(self.readers, (key, value), strict=True)
        ]
        k, v = readers
        result = code.output([batch, queries, heads, v.shape[3]], FLOAT32)

        def operands(sequence: PrimExpr) -> Operands:
            if not alignment:
                return Operands(query, k, v, bias)
            shift = code.let("shift", alignment[0](sequence))
            end = shift + op.minimum(alignment[1](sequence), k.section.shape[1])
            return Operands(
                query, replace(k, shift=shift), replace(v, shift=shift), bias, (shift, end)
            )

        def lone_queries() -> None:
            together = heads_together(heads, k.shape[2])
            with code.grid([batch, heads // together, queries], k.shape[1] * depth) as at:
                LoneQueryTask(self, code, operands(at[0]), at, together).write(result)

        def tiles() -> None:
            tile = math.lcm(VECTORS * self.lanes, self.rows)
            tasks = [batch, heads, op.ceildiv(queries, tile)]
            with code.grid(tasks, k.shape[1] * depth * self.rows) as at:
                TileTask(self, code, operands(at[0]), at, tile).write(result)

        code.cases((queries < self.lanes // 2, lone_queries), (True, tiles))
        return code.tensors()[0]


define(CachedAttention)


@dataclass(frozen=True)
class _Reader:
    """Stands for a float32 tensor of (batch, position, head, feature)."""

    data: te.Tensor
    section: Section
    span: Shape = ()
    shift: PrimExpr = ZERO

    @property
    def shape(self) -> Shape:
        return replaced(self.section.shape, 1, *self.span) if self.span else self.section.shape

    def __getitem__(self, at: Sequence[PrimExpr]) -> tir.ProducerLoad:
        return self.data(*self.section.source(replaced(at, 1, at[1] - self.shift)))  # type: ignore[return-value]

    def __call__(self, *at: PrimExpr) -> PrimExpr:
        return self[at].astype(FLOAT32)
