"""Restates a product with one constant factor as `rows @ matrix`, whatever its spelling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.passes.peephole import Graph, dtype_of, extents, name_of
from treadle.passes.rules.identities import reshaped
from treadle.relax import op
from treadle.relax.conversion import const
from treadle.relax.expr import Call, Constant, Expr, Tuple
from treadle.te.topi.contraction import Equation


@dataclass(frozen=True)
class DenseLayer:
    """The axes of the data, the weight and the result have labels, as in an einsum."""

    call: Call
    data: Expr
    weight: NDArray[Any]
    """Its axes are `summed`, and then `columns`."""
    data_labels: Sequence[str]
    summed: Sequence[str]
    columns: Sequence[str]
    result_labels: Sequence[str]

    @classmethod
    def of(cls, graph: Graph, call: Call) -> DenseLayer | None:
        """For a matmul or an einsum. None if the weight differs along a batch axis."""
        operands = call.args[0].fields if isinstance(call.args[0], Tuple) else call.args
        weights = [_constant(graph, x) for x in operands]
        if [weight is None for weight in weights] not in ([True, False], [False, True]):
            return None
        ranks, side = [len(extents(x)) for x in operands], int(weights[0] is None)
        equation = Equation(_subscripts(call, *ranks), ranks)
        data, weight, result = operands[1 - side], weights[side], equation.output
        own, labels = equation.inputs[side], equation.inputs[1 - side]
        assert weight is not None
        if len(set(own)) < len(own) or len(set(labels)) < len(labels) or not weight.size:
            return None
        summed, columns = (
            [x for x in labels if x not in result],
            [x for x in own if x not in labels],
        )
        batch = [x for x in own if x in labels and x in result]
        if set(own) != {*batch, *summed, *columns} or not set(columns) <= set(result):
            return None
        weight = weight.reshape(*[1] * (len(own) - weight.ndim), *weight.shape)
        weight = weight.transpose([own.index(x) for x in (*batch, *summed, *columns)])
        layer = cls(call, data, weight[(0,) * len(batch)], labels, summed, columns, result)
        bits = weight.view(f"u{weight.itemsize}")  # so that a NaN equals itself
        return layer if layer._fits() and (bits == bits[(0,) * len(batch)]).all() else None

    def _fits(self) -> bool:
        """Whether no axis is broadcast, but the weight's along the batch."""
        sizes = dict(zip(self.data_labels, extents(self.data), strict=True))
        own = dict(
            zip([*self.summed, *self.columns], map(tir.index, self.weight.shape), strict=True)
        )
        labels = [*self.summed, *self.result_labels]
        wanted = [*(own[x] for x in self.summed), *extents(self.call)]
        return same_extents([(own | sizes)[x] for x in labels], wanted)

    @property
    def matrix(self) -> Constant:
        return const(self.weight.reshape(math.prod(self.weight.shape[: len(self.summed)]), -1))

    def as_matmul(self, matrix: Constant) -> Expr:
        labels, count = self.data_labels, len(self.summed)
        kept = [x for x in labels if x not in self.summed]
        outer = [extents(self.data)[labels.index(x)] for x in kept]
        rows = _arranged(self.data, labels, [*kept, *self.summed])
        if count != 1:
            rows = reshaped(rows, [*outer, matrix.data.shape[0]])
        product: Expr = op.matmul(rows, matrix, dtype_of(self.call))
        if len(self.columns) != 1:
            product = reshaped(product, [*outer, *self.weight.shape[count:]])
        return _arranged(product, [*kept, *self.columns], self.result_labels)


def _constant(graph: Graph, value: Expr) -> NDArray[Any] | None:
    """PyTorch expands a weight to the batch, to multiply it with `bmm`."""
    expansion = graph.producer(value, "broadcast_to")
    value = expansion.args[0] if expansion else value
    return value.data.array if isinstance(value, Constant) else None


def _subscripts(call: Call, left: int, right: int) -> str:
    if name_of(call) == "einsum":
        assert call.attrs is not None
        return str(call.attrs["subscripts"])
    rows, columns = "i" * (left > 1), "j" * (right > 1)
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def _arranged(value: Expr, labels: Sequence[str], wanted: Sequence[str]) -> Expr:
    order = [labels.index(x) for x in wanted]
    return value if order == sorted(order) else op.permute_dims(value, order)
