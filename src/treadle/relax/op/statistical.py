"""Reductions over some axes of a tensor, and scans along one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from treadle import te
from treadle.dtype import INT64, VOID, DataType
from treadle.ir.node import node
from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.factors import Labels, all_but, reducing
from treadle.relax.op.inference import along, extents, require_axes, tensor
from treadle.relax.op.term import Partials, Term, call
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo, TupleStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.reduction import Reduced


def _reduced(x: TensorStructInfo, axes: Sequence[int] | None, keepdims: bool) -> TensorStructInfo:
    require_axes(x, axes)
    if (shape := extents(x)) is not None:
        return tensor(Reduced(shape, axes, keepdims).shape, x.dtype, x)
    if axes is None and not keepdims:
        return tensor([], x.dtype, x)
    if x.ndim == UNKNOWN_NDIM:
        return tensor(UNKNOWN_NDIM, x.dtype, x)
    if axes is None:
        return tensor([shapes.ONE] * x.ndim, x.dtype, x)
    return tensor(x.ndim - (0 if keepdims else len(axes)), x.dtype, x)


@node()
class Reduction(Operator):
    """Without `axis`, all axes are reduced. With `keepdims`, they stay, with an extent of 1."""

    axis: Sequence[int] | None = None
    keepdims: bool = False

    fusion = OpPatternKind.COMM_REDUCE
    combiner: ClassVar[str | None] = None
    function: ClassVar[Callable[..., te.Tensor]]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return _reduced(x, self.axis, self.keepdims)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return type(self).function(x, self.axis, self.keepdims)

    def rearranged(self, stored: Arrangement, *operands: Expr) -> Rearranged | None:
        axes = shapes.normalize_axes(self.axis, stored.rank)
        if self.keepdims and not stored.blocks.keys().isdisjoint(axes):
            return None
        moved = [n for n, (axis, _) in enumerate(stored.places) if axis in axes]
        result = stored if self.keepdims else stored.without(axes)
        return Rearranged(self.replace(axis=moved), [stored], result)

    def factors(self, result: shapes.Shape, x: shapes.Shape) -> Labels:
        return reducing(len(x), self.axis, self.keepdims)

    def kept(self, result: Term) -> Term:
        """What has the shape of the result, in one that broadcasts against the operand."""
        return result if self.keepdims or self.axis is None else result.expand_dims(self.axis)

    def shared(self, g: Term, y: Term, x: Term) -> Term:
        """The gradient in equal shares for the elements that the result is."""
        is_result = x.equal(self.kept(y)).logical_or(x.isnan())
        return (
            self.kept(g).precise() / is_result.astype(g.precise().dtype).sum(self.axis, True)
        ).where(is_result)

    def spread(self, factor: Term, x: Term) -> Term:
        """Each element's deviation from the mean, times a factor over their number."""
        deviation = x.precise() - x.precise().mean(self.axis, True)
        return deviation * (self.kept(factor).precise() / x.count(self.axis))


@node("relax.sum")
class Sum(Reduction):
    function = topi.sum
    combiner = "sum"

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        return self.kept(g).broadcast_to(x.shape)


@node("relax.prod")
class Prod(Reduction):
    function = topi.prod
    combiner = "prod"

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        is_zero = x.equal(0)
        factors = x.like(1).where(is_zero, x)
        other_zeros = is_zero.astype(INT64).sum(self.axis, True) - is_zero.astype(INT64)
        return (self.kept(g) * factors.prod(self.axis, True) / factors).where(other_zeros.equal(0))


@node("relax.max")
class Max(Reduction):
    function = topi.max
    combiner = "max"
    gradient = Reduction.shared


@node("relax.min")
class Min(Reduction):
    function = topi.min
    combiner = "min"
    gradient = Reduction.shared


@node("relax.mean")
class Mean(Reduction):
    function = topi.mean

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        return (self.kept(g).precise() / x.count(self.axis)).broadcast_to(x.shape)


@node("relax.variance")
class Variance(Reduction):
    function = topi.variance

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        return self.spread(2 * g, x)


@node("relax.std")
class Std(Reduction):
    function = topi.std

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        return self.spread((g / y).where(y.not_equal(0)), x)


@node("relax.median")
class Median(Reduction):
    """The lower of the middle elements, or NaN if there is one. For one axis, its position too."""

    fusion = OpPatternKind.OPAQUE
    rearranged = Operator.rearranged  # a position may depend on the order

    @property
    def has_positions(self) -> bool:
        return self.axis is not None and len(self.axis) == 1

    def infer(self, x: TensorStructInfo) -> StructInfo:
        values = _reduced(x, self.axis, self.keepdims)
        both = TupleStructInfo([values, values.replace(dtype=INT64)])
        return both if self.has_positions else values

    def lower(self, x: te.Tensor) -> Any:
        both = topi.median(x, self.axis, self.keepdims)
        return both if self.has_positions else both[0]

    def gradient(self, g: Term, y: Term, x: Term) -> Partials:
        if self.axis is None or not self.has_positions:
            return self.shared(g, y, x)
        positions, axis = self.kept(y.fields[1]), self.axis[0]
        return g.fields[0].routed_back(x, lambda data: data.gather_elements(positions, axis))


@node()
class Scan(Operator):
    """Each element combined with those before it, or with `exclusive` only those.

    Without `axis`, the tensor is flattened. The elements are first converted to `dtype`.
    """

    axis: int | None = None
    dtype: DataType = VOID
    exclusive: bool = False

    function: ClassVar[Callable[..., te.Tensor]]

    def infer(self, data: TensorStructInfo) -> StructInfo:
        return along(data, self.axis)[0].replace(dtype=self.dtype or data.dtype)

    def lower(self, data: te.Tensor) -> te.Tensor:
        return type(self).function(data, self.axis, self.dtype, self.exclusive)

    def summed_back(self, g: Term) -> Term:
        """For each element, the sum over the results that it has a part in."""
        axis = self.axis or 0
        return g.flip(axis).cumsum(axis, exclusive=self.exclusive).flip(axis)

    def factors(self, result: shapes.Shape, data: shapes.Shape) -> Labels:
        return [all_but(len(data), self.axis)]


@node("relax.cumsum")
class Cumsum(Scan):
    function = topi.cumsum

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        return self.summed_back(g).reshape(data.shape)


@node("relax.cumprod")
class Cumprod(Scan):
    function = topi.cumprod

    def gradient(self, g: Term, y: Term, data: Term) -> Partials:
        """The first zero counts as a one for its own gradient, and leaves none for what follows."""
        x = (data.flatten() if self.axis is None else data).astype(y.dtype)
        zeros = x.equal(0).cumsum(self.axis, INT64)
        is_first = x.equal(0).logical_and(zeros.equal(1))
        at_zero = self.summed_back(g * call(self, x.like(1).where(is_first, x))).where(is_first)
        return (self.summed_back(g * y) / x).where(zeros.equal(0), at_zero).reshape(data.shape)


@node()
class Search(Operator):
    """The position of the first extreme along `axis`; without one, in the flattened tensor."""

    axis: int | None = None
    keepdims: bool = False

    fusion = OpPatternKind.COMM_REDUCE
    combiner = None
    function: ClassVar[Callable[..., te.Tensor]]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        axes = None if self.axis is None else [self.axis]
        return _reduced(x, axes, self.keepdims).replace(dtype=INT64)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return type(self).function(x, self.axis, self.keepdims)

    def factors(self, result: shapes.Shape, x: shapes.Shape) -> Labels:
        return reducing(len(x), self.axis, self.keepdims)


@node("relax.argmax")
class Argmax(Search):
    function = topi.argmax


@node("relax.argmin")
class Argmin(Search):
    function = topi.argmin


sum = define(Sum)
prod = define(Prod)
max = define(Max)
min = define(Min)
mean = define(Mean)
variance = define(Variance)
std = define(Std)
median = define(Median)
cumsum = define(Cumsum)
cumprod = define(Cumprod)
argmax = define(Argmax)
argmin = define(Argmin)
