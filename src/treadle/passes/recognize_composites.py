"""Finds the operators that exporters spell out: normalisations, activations and attention."""

from __future__ import annotations

from treadle.ir.transform import Pass
from treadle.passes.peephole import ITEM, peephole_pass
from treadle.passes.rules import (
    activation,
    attention,
    batch_norm,
    identities,
    normalization,
    padding,
    quantization,
)


def SimplifyGraph() -> Pass:
    """Remove calls that change nothing, merge chains of views and permutes, fold batch norms."""
    return peephole_pass("SimplifyGraph", identities.RULES, batch_norm.RULES)


def RecognizeComposites() -> Pass:
    """Do what `SimplifyGraph` does, and put one call in place of each spelled-out composite."""
    families = identities, batch_norm, normalization, activation, attention, padding, quantization
    return peephole_pass("RecognizeComposites", *(family.RULES for family in families))


def FoldBatchnormToConv2D() -> Pass:
    """Fold constant batch norms into the convolutions before them, whatever their `training`."""
    return peephole_pass("FoldBatchnormToConv2D", [(ITEM, batch_norm.after_convolution)])
