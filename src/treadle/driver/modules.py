"""The two halves of `treadle.compile`: from a source to a module, and from that to a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.driver.build import build
from treadle.driver.cache import cached
from treadle.driver.sharding import Sharding
from treadle.driver.sources import exported, import_source
from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.passes.tying import with_state
from treadle.relax.state import STATE
from treadle.runtime.distributed.collectives import require_workers
from treadle.runtime.distributed.model import ShardedModel
from treadle.runtime.distributed.mpi import world
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY, Model
from treadle.runtime.progress import report
from treadle.target import Target


def imported(
    source: Any,
    example_inputs: Any,
    dims: Mapping[str, int],
    quantize: str | None,
    state: str | Mapping[str, str] | None,
) -> IRModule:
    report("Importing", 0, 1)
    return with_state(import_source(exported(source, example_inputs), dims, quantize), state)


def compile_module(
    mod: IRModule,
    target: Target,
    cache: bool,
    mesh: int | Sequence[int] | None,
    shard: str | Mapping[str, str] | None,
) -> Model:
    def executable(key: IRModule, make: Callable[[], Executable]) -> Executable:
        return cached(key, target, (), make) if cache else make()

    if (sharding := Sharding.of(mod, mesh, shard)) is None:
        return Model(executable(mod, lambda: build(mod, target)))
    if STATE in mod[ENTRY].attrs:
        raise UnsupportedError("a model that keeps state cannot be spread over a mesh")
    rank = require_workers(sharding.mesh.shape).rank  # which settles the threads that a rank has
    key = sharding.mod.with_attr("rank", rank)
    with world().together():
        part = executable(key, lambda: build(sharding.for_rank(rank, target), target))
    return ShardedModel(part, sharding.mesh.shape)
