"""Ranges, iteration variables and reductions over them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import Printable
from treadle.ir.node import field, node
from treadle.tir.expr import ExprLike, ExprOp, IntImm, PrimExpr, Var, const, convert

if TYPE_CHECKING:
    from treadle.ir.span import Span


@node("ir.Range")
class Range(Printable):
    """The integers from `min`, `extent` of them."""

    min: PrimExpr
    extent: PrimExpr

    def __init__(self, begin: ExprLike, end: ExprLike | None = None, span: Span | None = None):
        first = convert(begin)
        if end is None:
            self._initialise(const(0, first.dtype), first, span)
        else:
            starts_at_zero = isinstance(first, IntImm) and first.value == 0
            self._initialise(first, end if starts_at_zero else end - first, span)

    @classmethod
    def from_min_extent(
        cls, min_value: ExprLike, extent: ExprLike, span: Span | None = None
    ) -> Range:
        return cls.from_arguments(min_value, extent, span)

    @classmethod
    def coerce(cls, value: Any) -> Any:
        return cls(*value) if isinstance(value, list | tuple) and len(value) == 2 else value


@node("tir.IterVar")
class IterVar(Printable, ExprOp):
    """A variable with its domain and the way in which it may be iterated."""

    dom: Range | None
    var: Var = field(binds=True)
    iter_type: int
    thread_tag: str = ""

    DataPar: ClassVar[int] = 0
    ThreadIndex: ClassVar[int] = 1
    CommReduce: ClassVar[int] = 2
    Ordered: ClassVar[int] = 3
    Opaque: ClassVar[int] = 4
    DimInfo: ClassVar[int] = 4
    Unrolled: ClassVar[int] = 5
    Vectorized: ClassVar[int] = 6
    Parallelized: ClassVar[int] = 7
    Tensorized: ClassVar[int] = 8

    def __init__(
        self,
        dom: Range | Sequence[ExprLike] | None,
        var: Var | str | None,
        iter_type: int,
        thread_tag: str = "",
        span: Span | None = None,
    ) -> None:
        domain = Range.coerce(dom)
        if not isinstance(var, Var):
            var = Var(var or "iter", domain.extent.dtype if isinstance(domain, Range) else "int32")
        self._initialise(domain, var, iter_type, thread_tag, span)

    def _finish(self) -> None:
        if self.dom is not None and self.dom.extent.dtype is not self.var.dtype:
            raise BadTypeError(
                f"the variable {self.var.name} is {self.var.dtype}, but the extent of its domain "
                f"is {self.dom.extent.dtype}"
            )

    @property
    def dtype(self) -> DataType:
        return self.var.dtype

    @property
    def domain(self) -> Range:
        """`dom`, where the variable must have one."""
        if self.dom is None:
            raise BadValueError(f"the iteration variable {self.var.name} has no domain")
        return self.dom

    def as_expr(self) -> PrimExpr:
        return self.var


@node("tir.CommReducer")
class CommReducer(Printable):
    """A commutative, associative way to combine tuples `lhs` and `rhs` into `result`."""

    lhs: Sequence[Var] = field(binds=True)
    rhs: Sequence[Var] = field(binds=True)
    result: Sequence[PrimExpr]
    identity_element: Sequence[PrimExpr]


@node("tir.Reduce")
class Reduce(PrimExpr):
    """One component of a reduction of `source` over `axis`. Only tensor expressions hold these."""

    combiner: CommReducer | None
    source: Sequence[PrimExpr]
    axis: Sequence[IterVar]
    condition: PrimExpr
    value_index: int
    init: Sequence[PrimExpr] = ()

    def __init__(
        self,
        combiner: CommReducer | None,
        src: Sequence[ExprLike],
        rdom: Sequence[IterVar],
        condition: ExprLike | None,
        value_index: int,
        init: Sequence[ExprLike] | None = None,
        span: Span | None = None,
    ) -> None:
        always = condition is None
        self._initialise(combiner, src, rdom, always or condition, value_index, init, span)

    def _finish(self) -> None:
        if any(axis.iter_type != IterVar.CommReduce for axis in self.axis):
            raise BadValueError("a reduction runs over axes made by `te.reduce_axis`")

    @property
    def dtype(self) -> DataType:
        return self.source[self.value_index].dtype
