"""A matrix product or a convolution with constant quantised weights, and how those are packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import tir
from treadle.algorithms.panels import pack_panels, panel_width
from treadle.algorithms.quantized.operands import Array, Quantized, Weights
from treadle.algorithms.quantized.products import DequantizingProduct, PanelProduct
from treadle.arith.facts import same_extents
from treadle.dtype import INT32
from treadle.kernels.definition import known
from treadle.passes.peephole import Graph, extents
from treadle.passes.rules.identities import reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Expr, ShapeExpr
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.convolution import Conv
from treadle.target import Cpu
from treadle.te.topi.nn.window import SPATIAL


@dataclass(frozen=True)
class Layer:
    graph: Graph
    cpu: Cpu
    call: Call
    weights: Weights
    conv: Conv | None

    @classmethod
    def of(cls, graph: Graph, cpu: Cpu, call: Call) -> Layer | None:
        """A convolution must have its channels last, and in each group one, or whole words."""
        conv, (data, weight) = operator_of(call), call.args
        conv, order = conv if isinstance(conv, Conv) else None, [1, 0]
        if conv:
            spatial, layout = SPATIAL[conv.rank], conv.kernel_layout
            if {conv.data_layout, conv.out_layout} != {f"N{spatial}C"} or not layout.isalpha():
                return None
            if conv.convolution().shape(extents(data), extents(weight))[1]:
                return None  # it has extents to check
            order = [layout.index(name) for name in f"O{spatial}I"]
        operand = Quantized.of(graph, weight) if len(extents(weight)) == len(order) else None
        if not (weights := operand and Weights.of(operand.permuted(order))):
            return None
        layer = cls(graph, cpu, call, weights, conv)
        if layer.groups > 1 and (weights.block or (layer.depth % 4 and not layer.is_depthwise)):
            return None
        return layer if same_extents(extents(data)[-1:], [layer.groups * layer.depth]) else None

    @property
    def groups(self) -> int:
        return self.conv.groups if self.conv else 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.depth == 1

    @property
    def depth(self) -> int:
        """Of one group, at one tap."""
        return self.weights.steps.shape[-1]  # type: ignore[no-any-return]

    def padded(self, data: Expr, inner: Sequence[int], value: int = 0) -> Expr:
        """With the convolution's padding, and so much more at the end of each `inner` axis."""
        padding, rank = (self.conv.padding, self.conv.rank) if self.conv else ((), 0)
        widths = [n for axis in range(rank) for n in padding[axis::rank]]
        widths += [n for more in inner for n in (0, more)]
        if not any(widths):
            return data
        data = self.graph.bound(data)
        outer = [0] * (2 * len(extents(data)) - len(widths))
        return op.nn.pad(data, [*outer, *widths], pad_value=value)

    def product(
        self, kind: type[PanelProduct], data: Expr, *tables: Array, **attributes: Any
    ) -> Expr:
        """The weights' elements, scales and zeros, as (column, taps..., block) and more axes."""
        *rows, _ = extents(self.call)
        columns, count = len(tables[0]) // self.groups, known(math.prod(rows, start=tir.index(1)))
        line = tables[0].shape[-1] if len(tables) == 1 and attributes["packing"] == 1 else None
        width = panel_width(self.cpu, INT32, count, columns, line, kind is not DequantizingProduct)

        def panels(table: Array) -> Expr:
            grouped = const(table.reshape(self.groups, columns, *table.shape[1:]))
            return pack_panels(grouped, [0, *range(2, table.ndim + 1), 1], width, 1)

        if self.conv:
            attributes |= {"strides": self.conv.strides, "dilation": self.conv.dilation}
        shape = ShapeExpr([*rows, *[self.groups] * (self.groups > 1), columns])
        result = kind(**attributes)(shape, data, *map(panels, tables))
        return reshaped(result, [*rows, len(tables[0])]) if self.groups > 1 else result


def in_blocks(steps: Array, block: int) -> Array:
    """With its last axis cut in two. Zeros fill the last block."""
    if short := -steps.shape[-1] % block:
        steps = np.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, short)])
    return np.ascontiguousarray(steps).reshape(*steps.shape[:-1], -1, block)
