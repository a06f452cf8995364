"""Schedules a module's kernels with the traces that a database has for them."""

from __future__ import annotations

import logging

from treadle import tir
from treadle.autoschedule.rules import IS_SCHEDULED
from treadle.ir.module import IRModule
from treadle.ir.traversal import find, rewrite
from treadle.target import Cpu, Gpu
from treadle.tir import PrimFunc
from treadle.tuning.database import Database
from treadle.tuning.records import Record, kernels_of

_log = logging.getLogger("treadle.tuning")


def apply_database(
    mod: IRModule, database: Database, cpu: Cpu, gpu: Gpu | None = None, level: int = logging.DEBUG
) -> IRModule:
    """A kernel with no record, which is logged at `level`, or with a stale one stays as it is.

    A kernel takes only the records of the device that it runs on: its own, or else the build's.
    """
    mod = mod.clone()
    for name, kernel in kernels_of(mod).items():
        if kernel.attrs.get(IS_SCHEDULED):
            continue
        device = Gpu.of_kernel(kernel.attrs, gpu) or cpu
        if (record := database.best(kernel, device)) is None:
            _log.log(level, "the database has no record for %s", name)
        elif (scheduled := replayed(record, kernel, device)) is not None:
            mod[name] = scheduled
    return mod


def replayed(record: Record, kernel: PrimFunc, device: Cpu | Gpu) -> PrimFunc | None:
    """A kernel as a record of its equal schedules it, or None if the trace no longer applies.

    A trace refers to blocks and sizes by name, so it runs on the kernel that it was made for.
    """
    try:
        scheduled = record.scheduled(device)
    except Exception as error:  # a trace of another release may call a primitive in any wrong way
        _log.info("a trace for %s no longer applies: %s", record.workload.signature, error)
        return None
    pairs = zip(find(tir.Block, record.workload.kernel), find(tir.Block, kernel), strict=False)
    names = {theirs.name_hint: ours.name_hint for theirs, ours in pairs}

    def renamed(node: object) -> tir.Block | None:
        if isinstance(node, tir.Block) and node.name_hint in names:
            return node.replace(name_hint=names[node.name_hint])
        return None

    body = rewrite(scheduled.body, renamed)
    return scheduled.replace(body=body, attrs=kernel.attrs).with_attr(IS_SCHEDULED, True)
