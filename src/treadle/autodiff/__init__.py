"""Reverse-mode differentiation, and the losses and optimisers that make a training step of it."""

from treadle.autodiff import loss, optimizer
from treadle.autodiff.gradient import Gradient
from treadle.autodiff.rules import register_gradient, register_te_gradient
from treadle.autodiff.setup import AppendLoss, SetupTrainer

__all__ = [
    "AppendLoss",
    "Gradient",
    "SetupTrainer",
    "loss",
    "optimizer",
    "register_gradient",
    "register_te_gradient",
]
