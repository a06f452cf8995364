"""Marks for `Gradient` to read, and the operators that only gradients use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ClassVar

from treadle import te
from treadle.errors import BadTypeError
from treadle.ir.expr import Op
from treadle.ir.node import node
from treadle.relax.expr import Call, Constant, Expr, Tuple
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import common_dtype, require_float
from treadle.relax.op.nn.losses import NllLoss
from treadle.relax.op.nn.pooling import AvgPool2d, MaxPool2d, Pool
from treadle.relax.op.term import Partials, Term
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.topi.nn import backward

__all__ = [
    "avg_pool2d_backward",
    "end_checkpoint",
    "max_pool2d_backward",
    "nll_loss_backward",
    "no_grad",
    "pool_backward",
    "start_checkpoint",
    "take_backward",
]


@node("relax.grad.no_grad")
class NoGrad(Operator):
    """Its operand, through which no gradient flows. As a gradient, it stands for zero."""

    def infer(self, input: Expr) -> StructInfo:
        return input.struct_info

    def gradient(self, g: Term, y: Term, input: Term) -> Partials:
        return [None]


@node()
class Checkpoint(Operator):
    """Its operand. What lies from a start to an end is computed again for the gradient."""

    def infer(self, input: Expr) -> StructInfo:
        return input.struct_info


@node("relax.grad.start_checkpoint")
class StartCheckpoint(Checkpoint):
    pass


@node("relax.grad.end_checkpoint")
class EndCheckpoint(Checkpoint):
    pass


def _require_gradient(output_grad: TensorStructInfo, operand: TensorStructInfo) -> None:
    require_float(output_grad, "output_grad")
    common_dtype(output_grad=output_grad, operand=operand)


@node("relax.grad.take_backward")
class TakeBackward(Operator):
    """The gradient for `x` of `take(x, indices, axis)`."""

    axis: int | None = None

    def infer(
        self, output_grad: TensorStructInfo, x: TensorStructInfo, indices: TensorStructInfo
    ) -> StructInfo:
        return x

    def lower(self, output_grad: te.Tensor, x: te.Tensor, indices: te.Tensor) -> te.Tensor:
        return backward.take_backward(output_grad, x, indices, self.axis)

    def gradient(self, g: Term, y: Term, output_grad: Term, x: Term, indices: Term) -> Partials:
        return (g.flatten() if self.axis is None else g).take(indices, self.axis)


@node("relax.grad.nll_loss_backward")
class NllLossBackward(Operator):
    """The gradient for the predictions of `nn.nll_loss`."""

    reduction: str = "mean"
    ignore_index: int = -100

    def infer(
        self,
        output_grad: TensorStructInfo,
        predictions: TensorStructInfo,
        targets: TensorStructInfo,
        weights: TensorStructInfo | None = None,
    ) -> StructInfo:
        NllLoss(self.reduction).infer(predictions, targets, weights)
        _require_gradient(output_grad, predictions)
        return predictions

    def lower(
        self,
        output_grad: te.Tensor,
        predictions: te.Tensor,
        targets: te.Tensor,
        weights: te.Tensor | None = None,
    ) -> te.Tensor:
        return backward.nll_loss_backward(
            output_grad, predictions, targets, weights, self.reduction, self.ignore_index
        )


@node()
class _OfPooling(Operator):
    def forward(self) -> Pool:
        raise NotImplementedError

    def infer(self, output_grad: TensorStructInfo, data: TensorStructInfo) -> StructInfo:
        self.forward().infer(data)
        _require_gradient(output_grad, data)
        return data

    def lower(self, output_grad: te.Tensor, data: te.Tensor) -> te.Tensor:
        pool = self.forward()
        return backward.pool_backward(output_grad, data, pool.pooling(), pool.pool_type)


@node("relax.grad.pool_backward")
class PoolBackward(_OfPooling):
    """The gradient for the data of any pooling."""

    pool: Pool

    def forward(self) -> Pool:
        return self.pool


@node()
class _OfPooling2d(_OfPooling):
    """`pool_backward`, with the attributes of the pooling as its own."""

    pool_size: Sequence[int] = (1, 1)
    strides: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0, 0, 0)
    dilation: Sequence[int] = (1, 1)
    ceil_mode: bool = False
    count_include_pad: bool = False
    layout: str = "NCHW"
    out_layout: str | None = None

    kind: ClassVar[type[Pool]]

    def _finish(self) -> None:
        for name, complete in self.forward().items():
            self._set(name, complete)

    def forward(self) -> Pool:
        return self.kind(**dict(self.items()))


@node("relax.grad.max_pool2d_backward")
class MaxPool2dBackward(_OfPooling2d):
    kind = MaxPool2d


@node("relax.grad.avg_pool2d_backward")
class AvgPool2dBackward(_OfPooling2d):
    kind = AvgPool2d


def _marking(kind: type[Checkpoint]) -> Callable[[Expr], Call]:
    """Marking a literal is a mistake. The rule allows it, since folding may put one there."""
    build = define(kind)

    @wraps(build)
    def mark(input: Expr) -> Call:
        if isinstance(operand := (call := build(input)).args[0], Constant | Tuple):
            shown = type(operand).__name__
            raise BadTypeError(f"{kind.type_key}: `input` must be a variable, not a {shown}")
        return call

    return mark


no_grad = define(NoGrad)
start_checkpoint, end_checkpoint = map(_marking, [StartCheckpoint, EndCheckpoint])
take_backward = define(TakeBackward)
nll_loss_backward = define(NllLossBackward)
pool_backward = define(PoolBackward)
max_pool2d_backward = define(MaxPool2dBackward)
avg_pool2d_backward = define(AvgPool2dBackward)

for _mark in (NoGrad, StartCheckpoint, EndCheckpoint):
    Op.register(
        _mark.type_key, FLegalize=lambda builder, call: call.args[0], RequiresArgumentShapes=False
    )
