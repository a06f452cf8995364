"""Losses. Calling one, with the struct info or the variables of its arguments, gives a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle.errors import BadTypeError, BadValueError
from treadle.relax import op
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import Expr, Function, ShapeExpr, Var
from treadle.relax.struct_info import StructInfo, TensorStructInfo
from treadle.te.topi.options import require_option

Argument: TypeAlias = Var | StructInfo
_REDUCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "mean": op.mean,
    "sum": op.sum,
    "none": lambda losses: losses,
}


class Loss:
    """The first `num_backbone_outputs` parameters of the function take a model's results."""

    def __init__(
        self, loss_name: str, num_backbone_outputs: int = 1, reduction: str = "mean"
    ) -> None:
        require_option("reduction", reduction, _REDUCTIONS)
        self.name, self.reduction = loss_name, reduction
        self.num_backbone_outputs = num_backbone_outputs

    __call__: Callable[..., Function]

    def reduced(self, losses: Expr) -> Expr:
        return _REDUCTIONS[self.reduction](losses)

    def function(self, formula: Callable[..., Expr], **arguments: Argument | None) -> Function:
        """The function that applies `formula` to those of the arguments that are given."""
        params = [_parameter(name, x) for name, x in arguments.items() if x is not None]
        builder = BlockBuilder()
        with builder.function(self.name, params):
            with builder.dataflow():
                result = builder.emit_output(formula(*params))
            builder.emit_func_output(result)
        func: Function = builder.get()[self.name]
        return func


def _parameter(name: str, given: Argument) -> Var:
    info = given.struct_info if isinstance(given, Var) else StructInfo.of(given)
    if not isinstance(info, TensorStructInfo):
        raise BadTypeError(f"`{name}` must be a tensor, not {info}")
    return Var(given.name_hint if isinstance(given, Var) else name, info)


def _info(param: Var) -> TensorStructInfo:
    assert isinstance(param.struct_info, TensorStructInfo)
    return param.struct_info


class L1Loss(Loss):
    """The absolute differences."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__("l1_loss", 1, reduction)

    def __call__(self, predictions: Argument, targets: Argument) -> Function:
        return self.function(
            lambda x, y: self.reduced(op.abs(x - y)), predictions=predictions, targets=targets
        )


class MSELoss(Loss):
    """The squared differences."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__("mse_loss", 1, reduction)

    def __call__(self, predictions: Argument, targets: Argument) -> Function:
        def formula(x: Var, y: Var) -> Expr:
            error = x - y
            return self.reduced(error * error)

        return self.function(formula, predictions=predictions, targets=targets)


class CrossEntropyLoss(Loss):
    """Of logits, whose classes lie along axis 1, against the numbers of the right classes."""

    def __init__(self, reduction: str = "mean", ignore_index: int = -100) -> None:
        super().__init__("cross_entropy_loss", 1, reduction)
        self.ignore_index = ignore_index

    def __call__(
        self, predictions: Argument, targets: Argument, weights: Argument | None = None
    ) -> Function:
        def formula(x: Var, y: Var, w: Var | None = None) -> Expr:
            logs = op.nn.log_softmax(x, 1 if _info(x).ndim > 2 else -1)
            return op.nn.nll_loss(logs, y, w, self.reduction, self.ignore_index)

        return self.function(formula, predictions=predictions, targets=targets, weights=weights)


class CategoricalCrossEntropyLoss(Loss):
    """Of logits, whose classes lie along the last axis, against one-hot targets of their shape.

    The mean is over all elements; with an `ignore_index`, it is over the samples that count.
    """

    def __init__(self, reduction: str = "mean", ignore_index: int = -100) -> None:
        super().__init__("categorical_cross_entropy_loss", 1, reduction)
        self.ignore_index = ignore_index

    def __call__(
        self, predictions: Argument, targets: Argument, weights: Argument | None = None
    ) -> Function:
        def formula(x: Var, y: Var, w: Var | None = None) -> Expr:
            logs = op.nn.log_softmax(x)
            if self.ignore_index < 0:
                losses = -logs * op.astype(y, _info(x).dtype)
                return self.reduced(losses if w is None else losses * w)
            if (shape := _info(y).extents) is None or len(shape) != 2:
                raise BadValueError(f"`ignore_index` needs a matrix of targets, not {_info(y)}")
            classes = op.reshape(op.argmax(y, 1), ShapeExpr(shape[:1]))
            return op.nn.nll_loss(logs, classes, w, self.reduction, self.ignore_index)

        return self.function(formula, predictions=predictions, targets=targets, weights=weights)
