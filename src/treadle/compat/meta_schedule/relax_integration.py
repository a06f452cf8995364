"""`tvm.meta_schedule.relax_integration`."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.ir.module import IRModule
from treadle.passes import BindParams
from treadle.target import Target
from treadle.tuning.passes import MetaScheduleApplyDatabase

from ..driver import Executable, compile
from .database import Database
from .tir_integration import tune


def tune_relax(
    mod: IRModule,
    params: Mapping[str, Any] | None,
    target: Any,
    work_dir: str,
    max_trials_global: int,
    max_trials_per_task: int | None = None,
    op_names: Iterable[str] | None = None,
    **options: Any,
) -> Database:
    """Kernels are measured on generated operands, so `params` is not read."""
    return tune(mod, target, work_dir, max_trials_global, max_trials_per_task, op_names, **options)


def compile_relax(
    database: Database,
    mod: IRModule,
    target: Any,
    params: Mapping[Any, Any] | None,
    enable_warning: bool = False,
) -> Executable:
    with Target(target), database:
        mod = MetaScheduleApplyDatabase(enable_warning=enable_warning)(mod)
    return compile(BindParams("main", params)(mod) if params else mod, target)
