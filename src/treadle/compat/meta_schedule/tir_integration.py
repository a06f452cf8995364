"""`tvm.meta_schedule.tir_integration`."""

from typing import Any

from treadle.errors import UnsupportedError
from treadle.ir.module import IRModule
from treadle.schedule import Schedule
from treadle.tuning.passes import tune_module
from treadle.tuning.records import kernels_of

from .database import Database


def tune_tir(
    mod: Any,
    target: Any,
    work_dir: str,
    max_trials_global: int,
    *,
    max_trials_per_task: int | None = None,
    database: Database | str = "json",
    **options: Any,
) -> Database:
    """There is one search. Options that name or adjust TVM's are ignored, and its parts refused."""
    for name, value in options.items():
        if not isinstance(value, str | int | None):
            raise UnsupportedError(f"Treadle's search takes no `{name}` of your own")
    if not isinstance(database, Database):
        database = Database.create(
            database, **({"work_dir": work_dir} if database == "json" else {})
        )
    kernels = IRModule(kernels_of(mod))
    tune_module(kernels, target, database, max_trials_global, max_trials_per_task)
    return database


def compile_tir(database: Database, mod: Any, target: Any) -> Schedule | None:
    return database.query_schedule(mod, target)
