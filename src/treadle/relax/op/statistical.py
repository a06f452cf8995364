"""Reductions over some axes of a tensor, and scans along one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from treadle import te
from treadle.dtype import INT64, VOID, DataType
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, OpPatternKind, define
from treadle.relax.op.inference import along, extents, require_axes, tensor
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
    function: ClassVar[Callable[..., te.Tensor]]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        return _reduced(x, self.axis, self.keepdims)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return type(self).function(x, self.axis, self.keepdims)


@node("relax.sum")
class Sum(Reduction):
    function = topi.sum


@node("relax.prod")
class Prod(Reduction):
    function = topi.prod


@node("relax.max")
class Max(Reduction):
    function = topi.max


@node("relax.min")
class Min(Reduction):
    function = topi.min


@node("relax.mean")
class Mean(Reduction):
    function = topi.mean


@node("relax.variance")
class Variance(Reduction):
    function = topi.variance


@node("relax.std")
class Std(Reduction):
    function = topi.std


@node("relax.median")
class Median(Reduction):
    """The lower of the middle elements, or NaN if there is one. For one axis, its position too."""

    fusion = OpPatternKind.OPAQUE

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


@node("relax.cumsum")
class Cumsum(Scan):
    function = topi.cumsum


@node("relax.cumprod")
class Cumprod(Scan):
    function = topi.cumprod


@node()
class Search(Operator):
    """The position of the first extreme along `axis`; without one, in the flattened tensor."""

    axis: int | None = None
    keepdims: bool = False

    fusion = OpPatternKind.COMM_REDUCE
    function: ClassVar[Callable[..., te.Tensor]]

    def infer(self, x: TensorStructInfo) -> StructInfo:
        axes = None if self.axis is None else [self.axis]
        return _reduced(x, axes, self.keepdims).replace(dtype=INT64)

    def lower(self, x: te.Tensor) -> te.Tensor:
        return type(self).function(x, self.axis, self.keepdims)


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
