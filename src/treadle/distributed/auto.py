"""Finds the tensor-parallel split of a model from its structure.

A *region* starts at the columns of a product with a weight, and takes in every axis that factors
tie to those. If each path through it ends in the rows of another product with a weight, it runs on
parts with no communication but the all-reduce at that end. An MLP is such a region, and so are the
heads of attention. The residual stream is not, since a normalisation needs all of it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from treadle import tir
from treadle.distributed.calls import Rules
from treadle.distributed.graph import Graph, Step, Tensor
from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.relax.distributed import DeviceMesh, Placement, PlacementSpec
from treadle.relax.expr import Constant, Expr, Function, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.definition import operator_of
from treadle.relax.op.distributed import annotate_sharding
from treadle.relax.op.factors import Factor, common_divisor
from treadle.relax.op.qdq import QuantizationRange
from treadle.relax.op.spreading import has_enough
from treadle.relax.struct_info import TensorStructInfo


def annotated_automatically(func: Function, mod: IRModule, mesh: DeviceMesh) -> Function:
    """`func` with an annotation at the start of each region."""
    graph = Graph(func, Rules(mod))
    weights = _weights(func, graph)
    placements: dict[Var, Placement] = {}
    taken: set[Step] = set()
    tried: set[Factor] = set()
    for var, step in graph.steps.items():
        for factor in _columns(step, weights):
            if step in taken or factor in tried:
                continue
            region = _Region(weights, taken, factor.size)
            is_closed = region.grows_from(step, factor)
            tried.update(region.factors.values())
            if is_closed and (placement := _placement(mesh, region.count, factor.results[0])):
                placements[var] = placement
                taken.update(region.factors)
    if not placements:
        raise BadValueError(
            f'shard="auto" finds no attention or MLP block that splits over the mesh '
            f"{tuple(mesh.shape)}: name the weights to split"
        )
    return _Annotator(mesh, placements).visit_function(func)


def _weights(func: Function, graph: Graph) -> set[Tensor]:
    """What depends on no input. If no matrix is constant, the first parameter is the only input."""
    operands = [tensor for step in graph.steps.values() for tensor in step.operands]
    found = {tensor for tensor in operands if isinstance(tensor.origin, Constant)}
    has_matrices = any(tensor.whole.ndim > 1 for tensor in found)
    inputs = int(func.attrs.get("num_input", len(func.params) if has_matrices else 1))
    found.update(tensor for param in func.params[inputs:] for tensor in graph.held[param])
    for step in graph.steps.values():
        if step.operands and found.issuperset(step.operands):
            found.update(step.results)
    return found


def _columns(step: Step, weights: set[Tensor]) -> list[Factor]:
    """The factors that a product's result has from its weight alone."""
    is_product = any(factor.reduction for factor in step.factors)
    if not is_product or weights.issuperset(step.operands):
        return []
    if not isinstance(step.binding.var.struct_info, TensorStructInfo):
        return []
    return [
        factor
        for factor in step.factors
        if not factor.reduction
        and all(x in weights or x in step.results for x, _ in step.axes(factor))
    ]


def _placement(mesh: DeviceMesh, count: tir.PrimExpr, axis: int | None) -> Placement | None:
    """As many of the mesh's last axes split the region as it has blocks for."""
    assert axis is not None
    for first in range(len(mesh.shape)):
        if has_enough(count, math.prod(mesh.shape[first:])):
            rest = [PlacementSpec.sharding(axis)] * (len(mesh.shape) - first)
            return Placement([*[PlacementSpec.replica()] * first, *rest])
    return None


@dataclass
class _Region:
    weights: set[Tensor]
    taken: set[Step]
    """The steps of earlier regions."""
    count: tir.PrimExpr
    """How many blocks all of its axes fall into."""
    factors: dict[Step, Factor] = field(default_factory=dict)
    axes: dict[Tensor, int] = field(default_factory=dict)

    def grows_from(self, start: Step, columns: Factor) -> bool:
        """Take in all that is tied to these columns, and say whether that makes a region."""
        waiting = [(start, columns)]
        while waiting:
            step, factor = waiting.pop()
            if step in self.factors:
                if self.factors[step] is not factor:
                    return False
                continue
            is_statistic = factor.reduction and self.weights.isdisjoint(step.operands)
            if step in self.taken or (is_statistic and not _finds_a_range(step)):
                return False
            self.factors[step], self.count = factor, common_divisor(self.count, factor.size)
            for tensor, axis in step.axes(factor):
                if tensor in self.axes:
                    continue
                self.axes[tensor] = axis
                if tensor.producer and (made := _factor_on(tensor.producer, tensor, axis)):
                    waiting.append((tensor.producer, made))
                elif tensor not in self.weights:
                    continue  # it is there whole, and a slice of it is free
                for user in tensor.users:
                    if (used := _factor_on(user, tensor, axis)) is None:
                        return False
                    waiting.append((user, used))
        return any(x.reduction and not _finds_a_range(step) for step, x in self.factors.items())


def _finds_a_range(step: Step) -> bool:
    """Dynamic quantisation needs all of a tensor, but ranks agree on its range in two floats."""
    return isinstance(operator_of(step.binding.value), QuantizationRange)


def _factor_on(step: Step, tensor: Tensor, axis: int) -> Factor | None:
    return next((factor for factor in step.factors if (tensor, axis) in step.axes(factor)), None)


class _Annotator(Mutator):
    def __init__(self, mesh: DeviceMesh, placements: dict[Var, Placement]) -> None:
        super().__init__()
        self._mesh, self._placements = mesh, placements

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if var not in self._placements:
            return value
        return annotate_sharding(self.builder.emit(value), self._mesh, self._placements[var])
