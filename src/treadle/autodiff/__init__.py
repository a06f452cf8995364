"""Reverse-mode differentiation, and the losses and optimisers that make a training step of it."""

from treadle.autodiff.gradient import Gradient
from treadle.autodiff.rules import register_gradient, register_te_gradient

__all__ = [
    "Gradient",
    "register_gradient",
    "register_te_gradient",
]
