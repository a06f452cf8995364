"""Where each tensor would best lie, given the annotations.

A split spreads from an annotation along factors, forward and backward, nearest steps first. Each
step takes one factor for each axis of the mesh, so the work is linear in the function.
"""

from __future__ import annotations

import math
from collections import deque

from treadle import tir
from treadle.distributed.classes import AxisClasses
from treadle.distributed.graph import Graph, Step, Tensor
from treadle.errors import UnsupportedError
from treadle.relax.distributed import DeviceMesh, Placement, PlacementSpec
from treadle.relax.op.factors import Factor
from treadle.relax.op.spreading import has_enough, split, whole_bytes
from treadle.te.topi import shapes


class Wishes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._annotations = {s: s.annotation for s in graph.steps.values() if s.annotation}
        self._meshes: dict[Tensor, DeviceMesh] = {}
        self._axes: dict[tuple[Tensor, int], int | None] = {}
        """What an axis of the mesh splits of a tensor, once that is settled."""
        self._chosen: dict[tuple[Step, int], Factor] = {}
        self._waiting: deque[tuple[Step, int]] = deque()
        self._classes = AxisClasses()
        self._assign_meshes()
        self._seed()
        while self._waiting:
            self._choose(*self._waiting.popleft())
        self._keep_contested_parameters_whole()

    def mesh(self, tensor: Tensor) -> DeviceMesh:
        return self._meshes.get(tensor) or next(iter(self._annotations.values())).device_mesh

    def mesh_of(self, step: Step) -> DeviceMesh | None:
        """That of its results, or else of its operands. None if it has no tensor."""
        return next(map(self.mesh, [*step.results, *step.operands]), None)

    def placement(self, tensor: Tensor) -> Placement:
        mesh, extents = self.mesh(tensor), tensor.whole.extents
        axes = [self._axes.get((tensor, n)) for n in range(len(mesh.shape))]
        annotation = tensor.producer and tensor.producer.annotation
        given = annotation.placement.blocks if annotation else {}

        def spec(axis: int | None) -> PlacementSpec:
            if axis is None:
                return PlacementSpec.replica()
            if extents is None:
                raise UnsupportedError(f"{tensor.whole} cannot be split: name its extents first")
            parts = math.prod(n for n, other in zip(mesh.shape, axes, strict=True) if other == axis)
            count = self._classes.count((tensor, axis))
            if given.get(axis) or count is None or not has_enough(count, parts):
                return PlacementSpec.sharding(axis, given.get(axis, 0))
            return split(axis, extents[axis], count, parts)

        return Placement(list(map(spec, axes)))

    def _assign_meshes(self) -> None:
        """A value stays on the mesh of what it is made from. Failing that, it joins its user."""
        meshes, steps = self._meshes, list(self._graph.steps.values())
        for step in steps:
            inherited = next((meshes[x] for x in step.operands if x in meshes), None)
            if mesh := step.annotation.device_mesh if step.annotation else inherited:
                meshes.update(dict.fromkeys(step.results, mesh))
        for step in reversed(steps):
            if mesh := next((meshes[x] for x in step.results if x in meshes), None):
                meshes.update({x: mesh for x in step.tensors if x not in meshes})

    def _seed(self) -> None:
        for side in (-1, 0):  # an annotation binds its result, and only suggests to its operand
            for step, annotation in self._annotations.items():
                for mesh_axis, axis in enumerate(annotation.placement.axes):
                    if self.mesh(tensor := step.tensors[side]) == annotation.device_mesh:
                        self._settle(tensor, mesh_axis, axis)
        for step, annotation in self._annotations.items():
            for axis, blocks in annotation.placement.blocks.items():
                extents = step.results[0].whole.extents
                count = tir.index(blocks) if blocks else extents[axis] if extents else shapes.ONE
                self._classes.join(count, *((x, axis) for x in step.tensors))

    def _settle(self, tensor: Tensor, mesh_axis: int, axis: int | None) -> None:
        if (tensor, mesh_axis) not in self._axes:
            self._axes[tensor, mesh_axis] = axis
            if axis is not None:
                self._waiting += ((step, mesh_axis) for step in tensor.steps if step.factors)

    def _choose(self, step: Step, mesh_axis: int) -> None:
        """Of the factors that some tensor is split on, take the one that suits the most bytes."""
        mesh = self.mesh_of(step)
        if (step, mesh_axis) in self._chosen or mesh is None or mesh_axis >= len(mesh.shape):
            return

        def local_axes(factor: Factor) -> list[tuple[Tensor, int]]:
            return [(x, axis) for x, axis in step.axes(factor) if self.mesh(x) == mesh]

        def support(factor: Factor) -> int:
            taken = [n for a, n in enumerate(mesh.shape) if self._chosen.get((step, a)) is factor]
            if not has_enough(factor.size, math.prod(taken) * mesh.shape[mesh_axis]):
                return 0
            agreeing = (
                x for x, axis in local_axes(factor) if self._axes.get((x, mesh_axis)) == axis
            )
            return sum(1 + whole_bytes(x.whole) for x in agreeing)

        if support(factor := max(step.factors, key=support)):
            self._chosen[step, mesh_axis] = factor
            self._classes.join(factor.size, *local_axes(factor))
            for tensor, axis in local_axes(factor):
                self._settle(tensor, mesh_axis, axis)

    def _keep_contested_parameters_whole(self) -> None:
        """A slice is free and a gather is not, so all users must agree to split a parameter."""
        for tensor in self._graph.parameters:
            if any(step.annotation for step in tensor.users):
                continue
            for mesh_axis in range(len(self.mesh(tensor).shape)):
                axis = self._axes.get((tensor, mesh_axis))
                for step in tensor.users:
                    factor = self._chosen.get((step, mesh_axis))
                    if factor is None or axis is None or (tensor, axis) not in step.axes(factor):
                        self._axes[tensor, mesh_axis] = None
