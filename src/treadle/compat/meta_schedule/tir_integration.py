"""`tvm.meta_schedule.tir_integration`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.schedule import Schedule
from treadle.tuning.passes import tune_module
from treadle.tuning.records import kernels_of
from treadle.tuning.sampled import SampledSpace

from .database import Database


def tune_tir(
    mod: Any, target: Any, work_dir: str, max_trials_global: int, **options: Any
) -> Database:
    return tune(IRModule(kernels_of(mod)), target, work_dir, max_trials_global, **options)


def tune(
    mod: IRModule,
    target: Any,
    work_dir: str,
    trials: int,
    max_trials_per_task: int | None = None,
    op_names: Iterable[str] | None = None,
    *,
    database: Database | str = "json",
    space: Any = None,
    seed: int | None = None,
    **options: Any,
) -> Database:
    """There is one search. Options that name or adjust TVM's are ignored, and its parts refused."""
    sampler = partial(SampledSpace, function=space, seed=seed) if callable(space) else None
    for name, value in (options | ({} if sampler else {"space": space})).items():
        if not isinstance(value, str | int | None):
            raise UnsupportedError(f"Treadle's search takes no `{name}` of your own")
    if not isinstance(database, Database):
        database = Database.create(
            database, **({"work_dir": work_dir} if database == "json" else {})
        )
    tune_module(mod, target, database, trials, max_trials_per_task, op_names, sampler)
    return database


def compile_tir(database: Database, mod: Any, target: Any) -> Schedule | None:
    return database.query_schedule(mod, target)
