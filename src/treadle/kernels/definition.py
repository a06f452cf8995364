"""A block read as the definition of a tensor: one store, at each point of a box."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.arith.facts import same_extents
from treadle.dtype import INT64
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite, walk
from treadle.lowering.addresses import flat_offset
from treadle.lowering.elementary import FLOAT32_FORMULAS
from treadle.tir import BufferLoad, IntImm, IterVar, PrimExpr, Var

Point = Mapping[Var, PrimExpr]
"""It counts from the start of each axis. An axis that it leaves out is at its start."""
N = TypeVar("N", bound=Node)


def known(extent: PrimExpr) -> int | None:
    return extent.value if isinstance(extent, IntImm) else None


@dataclass(frozen=True, eq=False)
class Definition:
    block: tir.Block

    @classmethod
    def of_nest(cls, nest: tir.Stmt) -> Definition | None:
        """None unless these are plain loops, which visit each point of a regular block once."""
        loops = {}
        while isinstance(nest, tir.For) and nest.kind == tir.ForKind.SERIAL and nest.step is None:
            loops[nest.loop_var], nest = nest.domain, nest.body
        if not isinstance(nest, tir.BlockRealize) or tir.op.conjuncts(nest.predicate):
            return None
        for axis, value in zip(nest.block.iter_vars, nest.iter_values, strict=True):
            span = loops.pop(value, None) if isinstance(value, Var) else None
            first, count = (value, tir.index(1)) if span is None else (span.min, span.extent)
            if not same_extents([first, count], [axis.domain.min, axis.domain.extent]):
                return None
        found = cls(nest.block)
        return found if found.is_regular and not loops else None

    def at(self, point: Point, part: N) -> N:
        """A part of the block, at a point."""
        values = {
            axis.var: (axis.domain.min + point.get(axis.var, 0)).astype(axis.var.dtype)
            for axis in self.block.iter_vars
        }
        return tir.substitute(part, values)  # type: ignore[no-any-return]

    @property
    def is_regular(self) -> bool:
        """Whether this is one store of scalars, to the element that its spatial variables name."""
        store, block = self.block.body, self.block
        if not isinstance(store, tir.BufferStore) or block.match_buffers or block.alloc_buffers:
            return False
        kinds = {axis.iter_type for axis in block.iter_vars}
        moving = [i for i in store.indices if i in self.extents]
        return (
            kinds <= {IterVar.DataPar, IterVar.CommReduce}
            and store.value.dtype.lanes == 1
            and (block.init is not None) == (IterVar.CommReduce in kinds)
            and all(isinstance(i, Var | IntImm) for i in store.indices)
            and set(moving) == set(self.spatial)
            and len(moving) == len(self.spatial)
        )

    @property
    def store(self) -> tir.BufferStore:
        assert isinstance(self.block.body, tir.BufferStore)
        return self.block.body

    @cached_property
    def loads(self) -> list[BufferLoad]:
        """What it reads, apart from its own result."""
        return [x for x in find(BufferLoad, self.block.body) if x.buffer is not self.store.buffer]

    @property
    def accesses(self) -> list[BufferLoad | tir.BufferStore]:
        return [self.store, *self.loads]

    def loads_of(self, producer: Definition) -> list[BufferLoad]:
        return [load for load in self.loads if load.buffer is producer.store.buffer]

    def finishes(self, product: Definition) -> bool:
        """Whether each element of this stage needs only the same element of a product."""
        own = self.spatial
        for load in self.loads_of(product):
            read = [
                i
                for i in load.indices
                if not isinstance(i, IntImm) and (i in self.extents or not isinstance(i, Var))
            ]
            if len(read) != len(own) or any(a is not b for a, b in zip(read, own, strict=True)):
                return False
        return not self.is_reduction and same_extents(self._box, product._box)

    @property
    def _box(self) -> list[PrimExpr]:
        domains = {axis.var: axis.domain for axis in self.block.iter_vars}
        return [end for var in self.spatial for end in (domains[var].min, domains[var].extent)]

    def stored(self, point: Point, total: PrimExpr, epilogue: Definition | None) -> tir.BufferStore:
        """The store of a reduction's total at a point, or of what an epilogue makes of it."""
        result = self.store.buffer
        total = total.astype(result.dtype)
        if epilogue is None:
            return self.at(point, self.store).replace(value=total)
        pairs = zip(epilogue.spatial, self.spatial, strict=True)
        store = epilogue.at({own: point[theirs] for own, theirs in pairs}, epilogue.store)

        def summed(node: Node) -> PrimExpr | None:
            return total if isinstance(node, BufferLoad) and node.buffer is result else None

        return rewrite(store, before=summed)  # type: ignore[no-any-return]

    @cached_property
    def extents(self) -> dict[Var, PrimExpr]:
        """The extent of each variable that takes more than one value."""
        axes = self.block.iter_vars
        return {a.var: a.domain.extent for a in axes if known(a.domain.extent) != 1}

    def means(self, index: PrimExpr, var: Var) -> bool:
        """Whether an index is this variable, but for others that are only ever zero."""
        idle = {a.var: a.domain.min for a in self.block.iter_vars if a.var not in self.extents}
        return Facts().poly(tir.substitute(index, idle)) == Poly.of(var)

    def _of_kind(self, kind: int) -> list[Var]:
        return [
            a.var for a in self.block.iter_vars if a.iter_type == kind and a.var in self.extents
        ]

    @cached_property
    def spatial(self) -> list[Var]:
        """In the order of the result's axes, so that the last is the contiguous one."""
        order = {index: axis for axis, index in enumerate(self.store.indices)}
        return sorted(self._of_kind(IterVar.DataPar), key=lambda var: order.get(var, -1))

    @cached_property
    def reduced(self) -> list[Var]:
        return self._of_kind(IterVar.CommReduce)

    @property
    def is_reduction(self) -> bool:
        return self.block.init is not None

    @property
    def has_long_formula(self) -> bool:
        """Whether it calls an elementary function."""
        return any(call.op in FLOAT32_FORMULAS for call in find(tir.Call, self.store))

    @property
    def is_empty(self) -> bool:
        return any(known(extent) == 0 for extent in self.extents.values())

    @property
    def work(self) -> float:
        """The number of points in the block's domain; infinite if it is not known."""
        return math.prod(known(extent) or math.inf for extent in self.extents.values())


@dataclass(frozen=True, eq=False)
class Axes:
    """Some variables of a definition, numbered through as one index."""

    stage: Definition
    variables: Sequence[Var]

    @cached_property
    def extents(self) -> list[PrimExpr]:
        return [self.stage.extents[var].astype(INT64) for var in self.variables]

    @cached_property
    def count(self) -> PrimExpr:
        return math.prod(self.extents, start=tir.index(1))

    def lanes(self, most: int) -> int:
        """How long a vector can be, if it is never to straddle two lines of the last axis."""
        return math.gcd(known(self.extents[-1]) or 1, most)

    def at(self, vector: PrimExpr, lanes: int = 1, lane: PrimExpr | int = 0) -> dict[Var, PrimExpr]:
        """The variables at the index `vector * lanes + lane`."""
        if not self.variables:
            return {}
        point = tir.op.unravel(vector, [*self.extents[:-1], self.extents[-1] // lanes])
        point[-1] = point[-1] * lanes + lane
        return dict(zip(self.variables, point, strict=True))


def joined(stage: Definition, axes: Sequence[Var], values: Sequence[PrimExpr]) -> list[Axes]:
    """The axes in runs: neighbours are in one if the values step through them as through one."""
    loads = find(BufferLoad, *values)
    tested = walk(*values, enter=lambda node: not isinstance(node, BufferLoad))
    apart = {node for node in tested if isinstance(node, Var)}

    def follows(outer: Var, inner: Var) -> bool:
        extent = Facts().poly(stage.extents[inner])
        strides = ((stride_of(load, outer), stride_of(load, inner)) for load in loads)
        is_even = all(x is not None and y is not None and x == y * extent for x, y in strides)
        return is_even and apart.isdisjoint([outer, inner])

    runs: list[list[Var]] = []
    for var in axes:
        if runs and follows(runs[-1][-1], var):
            runs[-1].append(var)
        else:
            runs.append([var])
    return [Axes(stage, run) for run in runs]


def stride_of(access: BufferLoad | tir.BufferStore, var: Var) -> Poly | None:
    """How many elements lie between two steps of a variable, if that is the same for all."""
    [atom] = Poly.of(var).atoms
    if var in set(tir.variables(*find(BufferLoad, *access.indices))):
        return None
    stride, rest = Facts().poly(flat_offset(access.buffer, access.indices)).split(atom)
    return None if var in stride.variables | rest.variables else stride


def is_dense(value: PrimExpr, var: Var) -> bool:
    """Whether each load of a vector along a variable is contiguous, or the same in every lane."""
    strides = [stride_of(load, var) for load in find(BufferLoad, value)]
    return Poly.of(1) in strides and all(x in (Poly.of(0), Poly.of(1)) for x in strides)


def can_load_early(value: PrimExpr, result: tir.Buffer) -> bool:
    """Whether none of its loads needs a condition, a name, or an earlier store of the result."""
    return not any(
        isinstance(x, tir.Let)
        or tir.builtin.is_call(x, tir.builtin.IF_THEN_ELSE)
        or (isinstance(x, BufferLoad) and x.buffer is result)
        for x in walk(value)
    )
