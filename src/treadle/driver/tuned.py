"""The user's tuning database, and the pass by which every build uses it."""

from __future__ import annotations

from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.runtime import store
from treadle.target import Cpu, Gpu
from treadle.tuning.database import Database
from treadle.tuning.replay import apply_database


def database() -> Database:
    """That of the innermost `with` statement, or else the one that `treadle tune` fills."""
    current = Database.current()
    return Database.at(store.tuning_directory()) if current is None else current


def ApplyTunedSchedules(cpu: Cpu, gpu: Gpu | None = None) -> Pass:
    """Schedule each kernel that has been tuned."""

    def apply(mod: IRModule, ctx: PassContext) -> IRModule:
        return apply_database(mod, database(), cpu, gpu)

    return ModulePass(apply, PassInfo(1, "ApplyTunedSchedules"))
