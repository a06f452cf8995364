"""What the gradients and the layout rules of the normalisations share."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.relax.expr import Expr
from treadle.relax.op.arrangement import Arrangement, Rearranged
from treadle.relax.op.definition import Operator
from treadle.relax.op.term import Term


class Standardized:
    """`value` is `(x - mean) * factor`, which has a mean square of 1 over `axes`."""

    def __init__(self, x: Term, axes: Sequence[int], epsilon: float, centred: bool = True) -> None:
        self._axes, self._centred = axes, centred
        self.deviation = self._less_mean(x.precise())
        self.factor = (self.deviation.square().mean(axes, True) + epsilon).rsqrt()
        self.value = self.deviation * self.factor

    def _less_mean(self, x: Term) -> Term:
        return x - x.mean(self._axes, True) if self._centred else x

    def gradient(self, g: Term) -> Term:
        """That for `x`, from that for `value`."""
        along_value = self.value * (g * self.value).mean(self._axes, True)
        return (self._less_mean(g) - along_value) * self.factor


def affine_gradients(
    norm: Operator, g: Term, value: Term, gamma: Term, axes: Sequence[int]
) -> tuple[Term, Term | None, Term | None]:
    """Those for the three operands of `value * gamma + beta`, whose last two span `axes`."""
    g, scales = g.precise(), norm.get("scale", True)
    return (
        g * gamma.precise().along(axes, g.ndim) if scales else g,
        (g * value).summed_to(axes) if scales else None,
        g.summed_to(axes) if norm.get("center") else None,
    )


def over_axes(norm: Operator, stored: Arrangement, *operands: Expr) -> Rearranged | None:
    """The layout rule of a normalisation that has `axes`, and perhaps a `channel_axis`."""
    channel = {name: axis for name, axis in norm.items() if name == "channel_axis"}
    if any(stored.block(axis) > 1 for axis in (*norm["axes"], *channel.values())):
        return None
    moved = {name: stored.position(axis) for name, axis in channel.items()}
    return Rearranged(
        norm.replace(axes=list(map(stored.position, norm["axes"])), **moved), [stored], stored
    )
