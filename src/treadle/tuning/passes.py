"""Tuning as passes, under TVM's names. They work for the current target, or else for the host."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.ir.transform import ModulePass, Pass, PassContext, PassInfo
from treadle.runtime.device import Device
from treadle.target import Cpu, Gpu, Target
from treadle.tuning.database import Database
from treadle.tuning.replay import apply_database
from treadle.tuning.search import Budget, search
from treadle.tuning.tasks import Sampler, tasks_of_module

_Folder = str | os.PathLike[str]


def tune_module(
    mod: IRModule,
    target: Any,
    database: Database,
    trials: int,
    trials_per_task: int | None = None,
    names: Iterable[str] | None = None,
    sampler: Sampler | None = None,
) -> None:
    """Tune a module's kernels, each on its own, with a record in `database` for each trial."""
    for count in trials, trials_per_task or 0:
        if not isinstance(count, Integral) or count < 0:
            raise BadValueError(f"a number of trials is a whole number, not {count!r}")
    if trials:
        cpu, gpu = _devices(target)
        tasks = tasks_of_module(mod, cpu, database, names, gpu, sampler)
        for kind in {task.subject.gpu.kind for task in tasks if task.subject.gpu}:
            Device(kind).require()
        budget = Budget(math.inf, trials, math.inf if trials_per_task is None else trials_per_task)
        search(tasks, database, budget)


def MetaScheduleTuneIRMod(
    params: Mapping[str, Any] | None,
    work_dir: _Folder,
    max_trials_global: int,
    max_trials_per_task: int | None = None,
    op_names: Iterable[str] | None = None,
) -> Pass:
    """Tune the kernels into `work_dir`, and leave the module as it is.

    Kernels are measured on generated operands, so `params` is not read.
    """
    budget = max_trials_global, max_trials_per_task

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        tune_module(mod, None, Database.at(work_dir), *budget, op_names)
        return mod

    return ModulePass(run, PassInfo(0, "MetaScheduleTuneIRMod"))


def MetaScheduleTuneTIR(work_dir: _Folder, max_trials_global: int) -> Pass:
    """As `MetaScheduleTuneIRMod`: the kernels share the trials."""
    tune = MetaScheduleTuneIRMod(None, work_dir, max_trials_global)
    return ModulePass(tune.run, PassInfo(0, "MetaScheduleTuneTIR"))


def MetaScheduleApplyDatabase(
    work_dir: _Folder | None = None, enable_warning: bool = False
) -> Pass:
    """Apply the traces of the current database, or else of that in `work_dir`."""

    def run(mod: IRModule, ctx: PassContext) -> IRModule:
        if (database := Database.current()) is None:
            if work_dir is None:
                raise BadValueError(
                    "there is no database: give `work_dir`, or use `with database:`"
                )
            database = Database.at(work_dir)
        level = logging.WARNING if enable_warning else logging.DEBUG
        return apply_database(mod, database, *_devices(None), level)

    return ModulePass(run, PassInfo(0, "MetaScheduleApplyDatabase"))


def _devices(target: Any) -> tuple[Cpu, Gpu | None]:
    chosen = Target(target or Target.current() or "cpu")
    return Cpu.of(chosen), Gpu.of(chosen)
