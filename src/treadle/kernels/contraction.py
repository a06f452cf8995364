"""Reads a definition as a batch of matrix products, as a convolution is one of patches and filters.

This is the one recogniser, for a graph's kernels and for a user's own, on every target.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from treadle import tir
from treadle.arith import Poly
from treadle.dtype import FLOAT32, INT32, DataType
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import find, rewrite
from treadle.kernels.definition import Axes, Definition, Point, is_dense, joined, stride_of
from treadle.tir import BufferLoad, PrimExpr, Var
from treadle.tir.dots import Dot


@dataclass(frozen=True, eq=False)
class Factor:
    """An operand: `value` at a point of the batch, its own `side` and the depth.

    Whatever `value` does beyond loading, such as widening or dequantising, is its prologue.
    """

    value: PrimExpr
    side: Axes

    def at(self, point: Point) -> PrimExpr:
        return self.side.stage.at(point, self.value)

    @property
    def narrow(self) -> PrimExpr | None:
        """The 16-bit float of which this is the float32, if it is one."""
        match self.value:
            case tir.Cast(value=x) if self.value.dtype is FLOAT32 and x.dtype.is_float:
                return x if x.dtype.bits == 16 else None
        return None

    @cached_property
    def load(self) -> BufferLoad:
        """The one that most variables index. Of those, it has the most elements."""

        def size(load: BufferLoad) -> tuple[int, int]:
            return len(self._moving(*load.indices)), -math.prod(map(self.terms_in, load.indices))

        return max(find(BufferLoad, self.value), key=size)

    @cached_property
    def runs_deep(self) -> bool:
        """Whether neighbours in memory differ in depth, and not along the side."""
        axes = filter(None, map(self._moving, reversed(self.load.indices)))
        last: set[Var] = next(axes, set())
        return bool(last) and last <= set(self.side.stage.reduced)

    @property
    def is_dense_in_depth(self) -> bool:
        """Whether a vector along the depth takes neighbouring elements of each buffer."""
        last = self.side.stage.reduced[-1]

        def by_elements(node: Node) -> Node | None:
            if not (isinstance(node, BufferLoad) and node.indices):
                return None
            *outer, index = node.indices
            return node.replace(indices=[*outer, last]) if self.terms_in(index) > 1 else None

        return is_dense(rewrite(self.value, by_elements), last)

    @cached_property
    def packing(self) -> int:
        """How many terms an element of `load` holds, as a byte holds two of four bits."""
        return math.prod(map(self.terms_in, self.load.indices))

    @cached_property
    def group(self) -> int:
        """How many neighbours in the depth share an element of some buffer, such as a scale."""
        return math.lcm(*map(self.terms_in, find(tir.FloorDiv, self.value)))

    def terms_in(self, index: PrimExpr) -> int:
        """How many neighbours in the depth have the same value of `k // count`; or else one."""
        match index:
            case tir.FloorDiv(a=Var() as var, b=tir.IntImm(value=count)):
                return count if var is self.side.stage.reduced[-1] else 1
        return 1

    def stride(self, var: Var) -> Poly | None:
        """How many elements of `load` lie between two steps of a variable, if always as many."""
        stride = stride_of(self.load, var)
        is_even = stride is not None and stride.variables.isdisjoint(self.side.stage.extents)
        return stride if is_even else None

    def _moving(self, *indices: PrimExpr) -> set[Var]:
        return self.side.stage.extents.keys() & tir.variables(*indices)


@dataclass(frozen=True, eq=False)
class Term:
    """What a contraction adds up: a product of numbers, or a dot product of words."""

    first: PrimExpr
    second: PrimExpr
    dot: Dot | None = None
    scale: PrimExpr | None = None
    """It makes floats of the dot products, and is the same along the depth's last axis."""
    offset: PrimExpr | None = None
    """What the dot products that share a scale are added to."""

    @classmethod
    def of(cls, stage: Definition) -> Term | None:
        store = stage.store
        if not isinstance(total := store.value, tir.Add) or total.dtype.is_bool:
            return None
        for earlier, term in (total.a, total.b), (total.b, total.a):
            is_fresh = all(load.buffer is not store.buffer for load in find(BufferLoad, term))
            if is_fresh and structural_equal(earlier, store.buffer[store.indices]):
                return cls._read(term, stage.reduced[-1])
        return None

    @classmethod
    def _read(cls, term: PrimExpr, last: Var) -> Term | None:
        match term:
            case tir.Call(args=[tir.IntImm(value=0), a, b]) if dot := Dot.of(term):
                return cls(a, b, dot)
            case tir.Mul(a=tir.Cast(value=tir.Call(args=[start, a, b]) as call), b=scale) if (
                dot := Dot.of(call)
            ):
                match start:
                    case tir.Select(
                        condition=tir.EQ(a=var, b=tir.IntImm(value=0)),
                        false_value=tir.IntImm(value=0),
                    ) if var is last and last not in set(tir.variables(scale)):
                        return cls(a, b, dot, scale, start)
            case tir.Mul():
                return cls(term.a, term.b)
        return None

    @property
    def parts(self) -> list[PrimExpr]:
        return [x for x in (self.first, self.second, self.scale, self.offset) if x is not None]


@dataclass(frozen=True, eq=False)
class Contraction:
    """`result[batch, row, column] += a[batch, row, depth] * b[batch, column, depth]`.

    The result's last axis is among the columns, unless it is an axis of the batch.
    """

    stage: Definition
    batch: Axes
    depth: Axes
    a: Factor
    b: Factor
    term: Term
    epilogue: Definition | None = None
    """What takes each result as it is made, so that none is ever stored."""

    @classmethod
    def of(cls, stage: Definition) -> Contraction | None:
        if not (stage.reduced and isinstance(stage.block.init, tir.BufferStore)):
            return None
        if (term := Term.of(stage)) is None:
            return None
        values = term.first, term.second
        if not all(find(BufferLoad, value) for value in values):
            return None
        used = [set(tir.variables(value)) for value in values]
        sides = [[x for x in stage.spatial if x in used[k] - used[1 - k]] for k in (0, 1)]
        a, b = (Factor(x, Axes(stage, side)) for x, side in zip(values, sides, strict=True))
        if not set(stage.spatial[-1:]).isdisjoint(a.side.variables):
            a, b = b, a
        batch = [var for var in stage.spatial if var not in {*sides[0], *sides[1]}]
        return cls(stage, Axes(stage, batch), Axes(stage, stage.reduced), a, b, term)

    def along_last_axis(self) -> Contraction | None:
        """With only the result's last axes as the columns, so that vectors of them are dense."""
        stage, side = self.stage, self.b.side.variables
        if not side or side[-1] is not stage.spatial[-1]:
            return None
        columns = joined(stage, side, [stage.store.buffer[stage.store.indices], self.b.value])[-1]
        shared = {*self.batch.variables, *side} - {*columns.variables}
        batch = Axes(stage, [var for var in stage.spatial if var in shared])
        return replace(self, batch=batch, b=Factor(self.b.value, columns))

    @property
    def dtype(self) -> DataType:
        """Of the sums."""
        result = self.stage.store.buffer.dtype
        return FLOAT32 if result.is_float and result.bits < FLOAT32.bits else result

    @property
    def factor_dtype(self) -> DataType:
        """In which the microkernel takes the factors, and keeps its own sums."""
        return INT32 if self.term.dot else self.dtype

    def add(self, total: PrimExpr, a: PrimExpr, b: PrimExpr, dot: Dot | None = None) -> PrimExpr:
        """One more term, by its own dot product unless another is given."""
        if (dot := dot or self.term.dot) is None:
            return total + a * b
        return dot(total, a, b) if self.a.value is self.term.first else dot(total, b, a)

    @cached_property
    def runs(self) -> list[Axes]:
        """The depth, with neighbouring axes joined where both factors step through them as one."""
        return joined(self.stage, self.depth.variables, self.term.parts)

    def finished(self, point: Point, total: PrimExpr) -> tir.BufferStore:
        """What becomes of the sum of all the terms at a point."""
        stage, init = self.stage, self.stage.block.init
        assert isinstance(init, tir.BufferStore)
        if not (isinstance(init.value, tir.IntImm | tir.FloatImm) and init.value.value == 0):
            total += stage.at(point, init.value).astype(total.dtype)
        return stage.stored(point, total, self.epilogue)
