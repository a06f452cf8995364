"""Losses, of predictions that are logarithms of probabilities."""

from __future__ import annotations

from treadle import te
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import common_dtype, extents, require_integer, require_rank, tensor
from treadle.relax.op.term import Partials, Term
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo
from treadle.te import topi
from treadle.te.topi import shapes
from treadle.te.topi.nn.losses import REDUCTIONS, class_axis, nll_checks, require_batch_or_sample
from treadle.te.topi.options import require_option
from treadle.tir import PrimExpr


@node("relax.nn.cross_entropy_with_logits")
class CrossEntropyWithLogits(Operator):
    """`-sum(predictions × labels)`; of a batch, the mean of that over its rows."""

    def infer(self, predictions: TensorStructInfo, labels: TensorStructInfo) -> StructInfo:
        dtype = common_dtype(predictions=predictions, labels=labels)
        if predictions.ndim != UNKNOWN_NDIM:
            require_batch_or_sample(predictions.ndim, "predictions")
            require_rank(labels, predictions.ndim, "labels")
        if predictions.extents is not None and labels.extents is not None:
            shapes.require_shape(labels.extents, predictions.extents, "labels")
        return tensor([], dtype, predictions, labels)

    def lower(self, predictions: te.Tensor, labels: te.Tensor) -> te.Tensor:
        return topi.nn.cross_entropy_with_logits(predictions, labels)

    def gradient(self, g: Term, y: Term, predictions: Term, labels: Term) -> Partials:
        share = -(g / predictions.shape[0] if predictions.ndim > 1 else g)
        return [share * labels, share * predictions]


@node("relax.nn.nll_loss")
class NllLoss(Operator):
    """Minus the prediction of each target's class, times that class's weight.

    `predictions` is (classes) or (batch, classes, ...), and `targets` has its other axes.
    `reduction` is "sum", "none" or "mean", which divides by the sum of the targets' weights.
    """

    reduction: str = "mean"
    ignore_index: int = -100

    def infer(
        self,
        predictions: TensorStructInfo,
        targets: TensorStructInfo,
        weights: TensorStructInfo | None = None,
    ) -> StructInfo:
        require_option("reduction", self.reduction, REDUCTIONS)
        require_integer(targets, "targets")
        dtype, operands = predictions.dtype, [predictions, targets]
        if weights is not None:
            require_rank(weights, 1, "weights")
            dtype = common_dtype(predictions=predictions, weights=weights)
            operands.append(weights)
        shape: list[PrimExpr] | int = UNKNOWN_NDIM
        if predictions.ndim != UNKNOWN_NDIM:
            axis, shape = class_axis(predictions.ndim), predictions.ndim - 1
            require_rank(targets, predictions.ndim - 1, "targets")
            if (whole := extents(predictions)) is not None:
                nll_checks(whole, targets.extents, weights.extents if weights else None)
                shape = shapes.without(whole, [axis])
        return tensor(shape if self.reduction == "none" else [], dtype, *operands)

    def lower(
        self, predictions: te.Tensor, targets: te.Tensor, weights: te.Tensor | None = None
    ) -> te.Tensor:
        return topi.nn.nll_loss(predictions, targets, weights, self.reduction, self.ignore_index)

    def gradient(self, g: Term, y: Term, *operands: Term) -> Partials:
        """As in PyTorch, the weights of the classes are taken to be constant."""
        return g.nll_loss_backward(
            *operands, reduction=self.reduction, ignore_index=self.ignore_index
        )


cross_entropy_with_logits = define(CrossEntropyWithLogits)
nll_loss = define(NllLoss)
