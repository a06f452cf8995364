"""Reading and writing a section of a tensor: what slices, transposes and unit axes make of it.

Any chain of those is one section. So a write through a view of a model's state becomes one write
into the state itself, and a kernel can read a cache through its views. Whoever makes a section
has checked that it lies inside its tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle import te, tir
from treadle.arith import Facts
from treadle.ir.node import node
from treadle.relax.expr import Call, Expr, ShapeExpr, Tuple
from treadle.relax.op.core import call_tir_inplace
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.gathering import IndexPut, ScatterElements, ScatterND
from treadle.relax.op.inference import tensor
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.relax.te_call import TeCall
from treadle.te.procedure import Procedure
from treadle.te.topi import gathering, shapes
from treadle.te.topi.shapes import ONE, ZERO, Index, Shape
from treadle.tir import PrimExpr
from treadle.tir.ir_builder import BufferVar

if TYPE_CHECKING:
    from treadle.relax.block_builder import BlockBuilder

NO_AXIS = -1


@dataclass(frozen=True)
class Section:
    """Axis `k` of a tensor is walked from `starts[k]`, in `steps[k]`, by our axis `axes[k]`."""

    shape: Shape
    starts: Shape
    steps: Sequence[int]
    axes: Sequence[int]

    @classmethod
    def transposed(cls, shape: Shape, order: Sequence[int]) -> Section:
        axes = [order.index(k) for k in range(len(shape))]
        return cls([shape[k] for k in order], [ZERO] * len(shape), [1] * len(shape), axes)

    @classmethod
    def whole(cls, shape: Shape) -> Section:
        return cls.transposed(shape, range(len(shape)))

    @classmethod
    def sliced(
        cls, shape: Shape, axis: int, first: PrimExpr, count: PrimExpr, step: int = 1
    ) -> Section:
        starts = shapes.replaced([ZERO] * len(shape), axis, first)
        steps = [step if k == axis else 1 for k in range(len(shape))]
        return cls(shapes.replaced(shape, axis, count), starts, steps, range(len(shape)))

    @classmethod
    def reshaped(cls, shape: Shape, new: Shape) -> Section | None:
        """None unless only axes of extent 1 come and go."""
        own, others = ([k for k, n in enumerate(s) if n != 1] for s in (shape, new))
        pairs = dict(zip(own, others, strict=False))
        if len(own) != len(others) or not all(shapes.equal(shape[k], new[pairs[k]]) for k in own):
            return None
        axes = [pairs.get(k, NO_AXIS) for k in range(len(shape))]
        return cls(new, [ZERO] * len(shape), [1] * len(shape), axes)

    def source(self, i: Index) -> list[PrimExpr]:
        """Where an element of the section lies in the tensor."""
        walks = zip(self.starts, self.steps, self.axes, strict=True)
        return [start if axis == NO_AXIS else start + i[axis] * step for start, step, axis in walks]

    def then(self, inner: Section) -> Section:
        """A section of this one, as a section of the tensor."""
        steps = [n * inner.steps[k] if k != NO_AXIS else 1 for n, k in self._walks]
        axes = [inner.axes[k] if k != NO_AXIS else k for k in self.axes]
        starts = list(map(shapes.simplified, self.source(inner.starts)))
        return Section(inner.shape, starts, steps, axes)

    @property
    def _walks(self) -> list[tuple[int, int]]:
        return list(zip(self.steps, self.axes, strict=True))

    @property
    def counts(self) -> Shape:
        """How many positions it takes on each axis of the tensor."""
        return [ONE if axis == NO_AXIS else self.shape[axis] for axis in self.axes]

    def is_same(self, other: Section) -> bool:
        walks = zip(self._walks, other._walks, self.counts, strict=True)
        mine, theirs = ([*x.shape, *x.starts, *x.counts] for x in (self, other))
        return (
            len(mine) == len(theirs)
            and all(map(shapes.equal, mine, theirs))
            and all(own == their or count == 1 for own, their, count in walks)
        )

    def contains(self, other: Section, whole: Shape) -> bool:
        """Whether each element of `other` is sure to be in this one too."""
        facts = Facts()

        def holds(k: int) -> bool:
            (start, count), (first, length) = ((x.starts[k], x.counts[k]) for x in (self, other))
            if facts.equal(start, first) and facts.equal(count, length):
                return self.steps[k] == other.steps[k] or bool(count == 1)
            end = first + (length - 1) * other.steps[k] + 1
            is_inside = facts.prove(tir.op.all(start <= first, end <= start + count))
            return self.steps[k] == 1 and (facts.equal(count, whole[k]) or is_inside)

        return all(map(holds, range(len(whole))))

    @property
    def bounds(self) -> ShapeExpr:
        """Its sizes, which are an operand. The rest is in an operator's attributes."""
        return ShapeExpr([*self.starts, *self.shape])

    def read(self, data: Expr) -> Call:
        return ReadSection(self.steps, list(self.axes))(data, self.bounds)

    def write(
        self,
        data: Expr,
        values: Expr,
        *indices: Expr,
        scatter: Operator | None = None,
        in_place: bool = False,
    ) -> Call:
        operands = [data, self.bounds, values, *([Tuple(indices)] if indices else [])]
        kind = OverwriteSection if in_place else WriteSection
        return kind(self.steps, list(self.axes), scatter)(*operands)


@node()
class OnSection(Operator):
    steps: Sequence[int]
    axes: Sequence[int]

    def section(self, bounds: Shape | StructInfo | Expr) -> Section:
        info = bounds.struct_info if isinstance(bounds, Expr) else bounds
        sizes = list(info.values or () if isinstance(info, ShapeStructInfo) else info)  # type: ignore[arg-type]
        return Section(sizes[len(self.axes) :], sizes[: len(self.axes)], self.steps, self.axes)


@node("relax.treadle.read_section")
class ReadSection(OnSection):
    fusion = OpPatternKind.INJECTIVE

    def infer(self, data: TensorStructInfo, bounds: ShapeStructInfo) -> StructInfo:
        return tensor(self.section(bounds).shape, data.dtype, data)

    def lower(self, data: te.Tensor, bounds: Shape) -> te.Tensor:
        section = self.section(bounds)
        return te.tabulate(section.shape, lambda i: data(*section.source(i)), "section")


@node("relax.treadle.write_section")
class WriteSection(OnSection):
    """A copy of `data`, with `values` in a section; or with `scatter` applied to the section."""

    scatter: Operator | None = None

    def infer(
        self,
        data: TensorStructInfo,
        bounds: ShapeStructInfo,
        values: TensorStructInfo,
        indices: TupleStructInfo | None = None,
    ) -> StructInfo:
        return data

    def lower(
        self, data: te.Tensor, bounds: Shape, values: te.Tensor, indices: Sequence[te.Tensor] = ()
    ) -> te.Tensor:
        code = Procedure("write_section")
        result = code.output(data.shape, data.dtype)
        with _each(code, data.shape) as i:
            result[i] = data(*i)
        return self.write(code, result, bounds, values, indices)

    def write(
        self,
        code: Procedure,
        result: BufferVar,
        bounds: Shape,
        values: te.Tensor,
        indices: Sequence[te.Tensor] = (),
    ) -> te.Tensor:
        """End a procedure with the writes into its output."""
        section = self.section(bounds)
        view, reduction = te.placeholder(section.shape, values.dtype), "update"
        match self.scatter:
            case IndexPut(accumulate=adds):
                picked, reduction = gathering.indexed(view, indices), "add" if adds else "update"
            case ScatterElements(axis=axis, reduction=reduction):
                picked = gathering.elements(view, indices[0], axis)
            case ScatterND(reduction=reduction):
                picked = gathering.slices(view, indices[0], -1, 0)
            case _:
                with _each(code, section.shape) as i:
                    result[section.source(i)] = values(*i)
                return code.tensors()[0]
        picked.store(code, result, section.source, values, reduction)
        return code.tensors()[0]


@contextmanager
def _each(code: Procedure, shape: Shape) -> Iterator[Index]:
    """Over a box whose rows threads may share."""
    with code.grid(shape[:-1], shapes.size(shape[-1:])) as row, code.grid(shape[-1:]) as column:
        yield row + column


@node("relax.treadle.overwrite_section")
class OverwriteSection(WriteSection):
    """The same with no copy, so nothing may read the old elements of the section afterwards."""

    lower = Operator.lower

    def expand(self, builder: BlockBuilder, data: Expr, *operands: Expr) -> Expr:
        info = data.struct_info
        assert isinstance(info, TensorStructInfo)

        def writes(shape: Shape, *rest: object) -> te.Tensor:
            code = Procedure("overwrite")
            return self.write(code, code.output(shape, info.dtype), *rest)  # type: ignore[arg-type]

        traced = TeCall(writes, [list(info.extents or ()), *operands], {})
        kernel, inputs = builder.add_func(traced.kernel, "overwrite"), [*traced.operands, data]
        return call_tir_inplace(kernel, inputs, len(inputs) - 1, info, traced.tir_vars)


for _operator in (ReadSection, WriteSection, OverwriteSection):
    define(_operator)
