"""Losses, of predictions that are logarithms of probabilities."""

from __future__ import annotations

from treadle import tir
from treadle.dtype import INT64
from treadle.errors import BadValueError
from treadle.te import reduction as reducers
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.elementwise import converted, precise
from treadle.te.topi.options import require_option
from treadle.te.topi.reduction import Reduced
from treadle.te.topi.shapes import Checks, Index, Shape
from treadle.tir import PrimExpr, op
from treadle.tir.builtin import checked_index

REDUCTIONS = ("mean", "sum", "none")


def require_batch_or_sample(rank: int, name: str) -> None:
    if rank not in (1, 2):
        raise BadValueError(f"`{name}` must have 1 or 2 axes, not {rank}")


def cross_entropy_with_logits(predictions: Tensor, labels: Tensor) -> Tensor:
    """`-sum(predictions × labels)`; of a batch, the mean of that over its rows."""
    require_batch_or_sample(predictions.ndim, "predictions")
    checks = shapes.require_shape(labels.shape, predictions.shape, "labels")
    terms = tabulate(
        predictions.shape, lambda i: precise(predictions(*i)) * precise(labels(*i)), "terms", checks
    )
    total = Reduced(terms.shape, None).by(reducers.sum, lambda i: terms(*i), "total")
    rows = shapes.size(terms.shape[:-1])
    return tabulate([], lambda _: _share(-total(), rows).astype(labels.dtype), "cross_entropy")


def _share(total: PrimExpr, count: PrimExpr) -> PrimExpr:
    """A mean of nothing is NaN, or where the type has none, zero."""
    divisor = count if total.dtype.is_float else tir.Select(count == 0, count + 1, count)
    return op.div(total, divisor)


def class_axis(rank: int) -> int:
    """Predictions are (classes), or (batch, classes, ...)."""
    if rank == 0:
        raise BadValueError("`predictions` must have an axis of classes, but has no axes")
    return min(rank - 1, 1)


def nll_checks(predictions: Shape, targets: Shape | None, weights: Shape | None) -> Checks:
    axis, checks = class_axis(len(predictions)), []
    if targets is not None:
        checks += shapes.require_shape(targets, shapes.without(predictions, [axis]), "targets")
    if weights is not None:
        checks += shapes.require_shape(weights, [predictions[axis]], "weights")
    return checks


def nll_loss(
    predictions: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """Minus the prediction of each target's class, times that class's weight.

    A mean is over the weights of the targets. A target that is neither a class nor `ignore_index`
    is an error at run time.
    """
    require_option("reduction", reduction, REDUCTIONS)
    checks = nll_checks(predictions.shape, targets.shape, weights.shape if weights else None)
    axis = class_axis(predictions.ndim)
    zero = precise(tir.const(0, predictions.dtype))

    def weighted(i: Index, is_loss: bool) -> PrimExpr:
        target = targets(*i).astype(INT64)
        at = checked_index(target, predictions.shape[axis], wrap=False)
        value = zero + 1 if weights is None else precise(weights(at))
        if is_loss:
            value = -precise(predictions(*shapes.inserted(i, [axis], [at]))) * value
        return op.if_then_else(target != ignore_index, value, zero)

    loss = tabulate(targets.shape, lambda i: weighted(i, is_loss=True), "nll_loss", checks)
    if reduction != "none":
        whole = Reduced(targets.shape, None)
        loss = total = whole.by(reducers.sum, lambda i: loss(*i), "total")
        if reduction == "mean":
            weight = whole.by(reducers.sum, lambda i: weighted(i, is_loss=False), "weight")
            loss = tabulate([], lambda _: _share(total(), weight()), "mean")
    return converted(loss, predictions.dtype)
