"""The steps of lowering for a GPU, in order."""

from __future__ import annotations

from functools import partial

from treadle import tir
from treadle.errors import UnsupportedError
from treadle.ir.names import NameSupply
from treadle.lowering import pipeline as common
from treadle.lowering.builtins import lower_builtins
from treadle.lowering.elementary import GPU_FORMULAS
from treadle.lowering.gpu.barriers import insert_barriers
from treadle.lowering.gpu.convergence import converge_barriers
from treadle.lowering.gpu.placement import assign_scopes, place_scoped_allocations
from treadle.lowering.gpu.reductions import lower_thread_reductions
from treadle.lowering.gpu.split import DeviceFunction, Splitter
from treadle.lowering.gpu.textures import lower_textures
from treadle.lowering.gpu.threads import (
    LOCAL,
    SHARED,
    scope_of,
    threads_as_loops,
    unify_threads,
)
from treadle.lowering.gpu.virtual import lower_virtual_threads
from treadle.lowering.intrinsics import expand_intrinsics
from treadle.lowering.pipeline import Step, lower
from treadle.lowering.signature import signature_facts
from treadle.lowering.statements import walk_statements
from treadle.lowering.summation import compensate_sums
from treadle.target import Gpu
from treadle.tir import PrimFunc, Stmt
from treadle.tir.dots import without_dots


def _require_known_scopes(body: Stmt) -> Stmt:
    for stmt in walk_statements(body):
        if isinstance(stmt, tir.Allocate):
            scope = scope_of(stmt.buffer_var)
            if scope not in (LOCAL, SHARED) and not scope.startswith(("global", "texture")):
                raise UnsupportedError(
                    f"{stmt.buffer_var.name} has the scope {scope!r}; on a GPU, Treadle has "
                    "global, global.texture, shared, shared.dyn and local"
                )
    return body


TextureFlatten = Step("TextureFlatten", lower_textures)

STEPS = (
    Step("CanonicalizeThreadBinding", threads_as_loops),
    common.ProtectValues,
    common.LowerJumps,
    Step("LowerCrossThreadReduction", lower_thread_reductions),
    common.MarkReductions,
    common.LowerInitBlock,
    common.ConvertBlocksToOpaque,
    common.LowerMatchBuffer,
    common.CanonicalizeLoop,
    common.LowerOpaqueBlock,
    common.LowerTVMBuiltin,
    Step("VerifyStorageScope", _require_known_scopes),
    Step("AssignStorageScope", assign_scopes, takes_facts=True),
    Step("ThreadSync", insert_barriers),
    Step("UnifyThreadBinding", unify_threads),
    Step("CompactBufferAllocation", place_scoped_allocations, takes_facts=True),
    Step("ConvergeBarriers", converge_barriers),
    Step("InjectVirtualThread", lower_virtual_threads),
    common.HoistIfThenElse,
    common.LoopPartition,
    common.InstrumentBoundCheckers,
    TextureFlatten,
    common.FlattenLinear,
    common.Simplify,
    Step("CompensateSums", partial(compensate_sums, scope=LOCAL)),
    common.VectorizeLoop,
    Step("LowerIntrin", lambda body: expand_intrinsics(without_dots(body), GPU_FORMULAS)),
)


def lower_for_gpu(
    name: str, func: PrimFunc, gpu: Gpu, names: NameSupply
) -> tuple[PrimFunc, list[DeviceFunction]]:
    """The host's function is flat, as `lower` gives. `names` keeps the device's apart."""
    # CUDA's global memory is cached as its textures are, so there they stay linear.
    flat = lower(func, [s for s in STEPS if s is not TextureFlatten or gpu.kind == "opencl"])
    is_noalias = bool(flat.attrs.get("tir.noalias"))
    splitter = Splitter(name, gpu, names, signature_facts(func), is_noalias)
    return flat.with_body(lower_builtins(splitter.host(flat.body))), splitter.functions
