"""`treadle.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from treadle.driver import tuned
from treadle.driver.build import build
from treadle.driver.cache import cached
from treadle.driver.garbage import rare_collections
from treadle.driver.sharding import Sharding
from treadle.driver.sources import exported, import_source
from treadle.errors import BadTypeError, UnsupportedError
from treadle.ir.module import IRModule
from treadle.passes.tying import with_state
from treadle.relax.state import STATE
from treadle.runtime.distributed.collectives import require_workers
from treadle.runtime.distributed.mpi import world
from treadle.runtime.executable import Executable
from treadle.runtime.model import ENTRY, Model, ShardedModel
from treadle.runtime.progress import report
from treadle.target import Cpu, Gpu, Target


@rare_collections()
def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    target: Any = "cpu",
    dims: Mapping[str, int] | None = None,
    quantize: str | None = None,
    state: str | Mapping[str, str] | None = None,
    cache: bool = True,
    mesh: int | Sequence[int] | None = None,
    shard: str | Mapping[str, str] | None = None,
) -> Model:
    """Compile a model to native code.

    `source` is the path of an ONNX, `.pt2` or TVMScript file, `hf://owner/repo/file`, an
    `onnx.ModelProto`, a `torch.export.ExportedProgram` or an `IRModule`. `dims` pins named sizes;
    the others stay symbolic, and the one compilation serves every value of them. A
    `torch.nn.Module` is exported for the shapes of its `example_inputs`.

    `quantize` is "int8" or "int4", which trade some precision for speed and size.

    `state` ties outputs to inputs, which the model then keeps for itself from call to call. It is
    "auto", or maps patterns of names, as in `{"present.*": "past_key_values.*"}`.

    With `mesh`, each rank of an MPI job compiles its own part. `shard` is "auto", or maps patterns
    of weights' names to placements. A module with annotations of its own needs neither.
    """
    if not isinstance(dims, Mapping | None):
        raise BadTypeError(f"`dims` is a dict from a size's name to its value, not {dims!r}")
    chosen = Target(target)
    Cpu.of(chosen), Gpu.of(chosen)  # a wrong target is refused before the model is read
    report("Importing", 0, 1)
    mod = import_source(exported(source, example_inputs), dims or {}, quantize)
    mod = with_state(mod, state)
    if (sharding := Sharding.of(mod, mesh, shard)) is not None:
        if STATE in mod[ENTRY].attrs:
            raise UnsupportedError("a model that keeps state cannot be spread over a mesh")
        return _compile_part(sharding, target, cache)
    return Model(_executable(mod, partial(build, mod, target), chosen, cache))


def _compile_part(sharding: Sharding, target: Any, cache: bool) -> Model:
    rank = require_workers(sharding.mesh.shape).rank  # which settles the threads that a rank has

    def make() -> Executable:
        return build(sharding.for_rank(rank, Target(target)), target)

    key = sharding.mod.with_attr("rank", rank)
    with world().together():
        executable = _executable(key, make, Target(target), cache)
    return ShardedModel(executable, sharding.mesh.shape)


def _executable(
    mod: IRModule, make: Callable[[], Executable], target: Target, cache: bool
) -> Executable:
    if not cache:
        return make()
    with tuned.database() as records:  # read once, so that the key and the build see the same
        return cached(mod, target, records.fingerprint(Cpu.of(target)), make)
