"""From a model, a mesh and what to shard, to the program of each rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import treadle
from treadle import distributed, passes
from treadle.distributed.account import Record, account
from treadle.distributed.auto import annotated_automatically
from treadle.distributed.lower import sole_mesh
from treadle.distributed.predicates import is_dist_ir_func, is_sharding_annotated_func
from treadle.distributed.ranks import LowerForRank, WholeAtTheEdges
from treadle.distributed.weights import annotated_by_name, with_transposed_weights
from treadle.driver.build import optimised
from treadle.driver.pipeline import simplifying_passes
from treadle.driver.sources import import_source
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.module import IRModule
from treadle.ir.serialization import digest
from treadle.ir.traversal import find
from treadle.relax.distributed import DeviceMesh, Placement
from treadle.relax.expr import Function
from treadle.relax.op.distributed import AnnotateSharding
from treadle.runtime.distributed.partition import mesh_shape
from treadle.runtime.model import ENTRY
from treadle.target import Target

_AUTO = "treadle.shard_automatically"
"""The attribute of a module that holds the mesh for which its split is still to be found."""


@dataclass(frozen=True)
class Sharding:
    mod: IRModule
    """It holds all that decides the result, so it can be the key of a cache."""
    mesh: DeviceMesh

    @classmethod
    def of(cls, mod: IRModule, shape: Any, shard: Any) -> Sharding | None:
        """None if neither the module nor the options ask for a mesh."""
        own = _own_mesh(mod)
        if shape is None and own is None:
            if shard is not None:
                raise BadValueError("`shard` needs `mesh`, the shape of the ranks, such as (2,)")
            return None
        mesh = own or _mesh(shape)
        if shape is not None and _mesh(shape).shape != mesh.shape:
            raise BadValueError(f"the module is written for the mesh {mesh.shape}, not {shape}")
        if shard is None and own:
            return cls(mod, mesh)
        if is_dist_ir_func(mod[ENTRY]):
            raise BadValueError(
                "the module's tensors have their placements, so it takes no `shard`"
            )
        if isinstance(shard, str) and shard == "auto":
            return cls(mod.with_attr(_AUTO, mesh), mesh)
        texts = [*shard, *shard.values()] if isinstance(shard, Mapping) else []
        if not texts or not all(isinstance(text, str) for text in texts):
            raise BadTypeError(
                f'`shard` is "auto", or a dict such as {{"*.weight": "S[0]"}}, not {shard!r}'
            )
        patterns = {pattern: Placement.from_text(text) for pattern, text in shard.items()}
        mod = mod.clone()
        mod[ENTRY] = annotated_by_name(mod[ENTRY], mesh, patterns)
        return cls(mod, mesh)

    def for_rank(self, rank: int, target: Target) -> IRModule:
        identity = f"{treadle.__version__} {digest(self.mod)}"
        return optimised(self.spread(target), target, [LowerForRank(rank, identity)])

    def spread(self, target: Target) -> IRModule:
        """The module with every placement and collective, which is the same for all ranks."""
        mod = self.mod.without_attr(_AUTO).clone()
        if not is_dist_ir_func(mod[ENTRY]):
            mod[ENTRY] = with_transposed_weights(mod[ENTRY])
            tidying = passes.EliminateCommonSubexpr(), passes.DeadCodeElimination()
            mod = optimised(mod, target, [*simplifying_passes(), *tidying])
        if self.mod.get_attr(_AUTO):
            mod[ENTRY] = annotated_automatically(mod[ENTRY], mod, self.mesh)
        if not (is_dist_ir_func(mod[ENTRY]) or is_sharding_annotated_func(mod[ENTRY])):
            raise BadValueError("nothing is sharded that the model's outputs depend on")
        steps = [
            distributed.PropagateSharding(),
            WholeAtTheEdges(),
            distributed.LowerGlobalViewToLocalView(),
            passes.CanonicalizeBindings(),
            distributed.LegalizeRedistribute(),
            passes.DeadCodeElimination([ENTRY]),
        ]
        return optimised(mod, target, steps)


def account_of(
    source: Any, dims: Mapping[str, int], target: Any, mesh: Any, shard: Any
) -> dict[str, list[Record]]:
    """Each weight's placement, each collective's bytes and each rank's memory. It needs no MPI."""
    if (sharding := Sharding.of(import_source(source, dims), mesh, shard)) is None:
        raise BadValueError("the model has no mesh of its own: give --mesh and --shard")
    return account(sharding.spread(Target(target))[ENTRY])


def _own_mesh(mod: IRModule) -> DeviceMesh | None:
    if is_dist_ir_func(mod[ENTRY]):
        return sole_mesh(mod[ENTRY])
    functions = [func for func in mod.functions.values() if isinstance(func, Function)]
    annotated = filter(is_sharding_annotated_func, functions)
    return next((x.device_mesh for x in find(AnnotateSharding, *annotated)), None)


def _mesh(shape: Any) -> DeviceMesh:
    extents = mesh_shape(shape)
    return DeviceMesh(extents, range(prod(extents)))
