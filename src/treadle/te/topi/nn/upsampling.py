"""Enlarging an image."""

from __future__ import annotations

from treadle.errors import UnsupportedError
from treadle.te.operation import tabulate
from treadle.te.tensor import Tensor
from treadle.te.topi.layout import Layout
from treadle.te.topi.shapes import Index
from treadle.tir import PrimExpr


def upsampling(
    data: Tensor,
    scale_h: float,
    scale_w: float,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
) -> Tensor:
    """Repeat each pixel a whole number of times along the height and the width."""
    if method != "nearest_neighbor" or any(n < 1 or n % 1 for n in (scale_h, scale_w)):
        raise UnsupportedError(
            f"upsampling takes whole scales and the method 'nearest_neighbor', not {scale_h}, "
            f"{scale_w} and {method!r}"
        )
    axes, scales = Layout(layout, "NCHW"), {"H": int(scale_h), "W": int(scale_w)}
    extents = {name: n * scales.get(name, 1) for name, n in axes.extents(data.shape).items()}

    def element(i: Index) -> PrimExpr:
        at = axes.coordinates(i)
        return data(*axes.index({name: n // scales.get(name, 1) for name, n in at.items()}))

    checks = axes.require_blocks(data.shape, axes.extents(data.shape))
    return tabulate(axes.shape(extents), element, "upsampling", checks)
