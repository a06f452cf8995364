"""`tvm.meta_schedule.database`: TVM's constructors and queries, over Treadle's records."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.errors import BadTypeError, BadValueError, UnsupportedError
from treadle.ir.module import IRModule
from treadle.runtime.device import GPUS
from treadle.schedule import Schedule, Trace
from treadle.target import Cpu, Gpu, Target
from treadle.tuning import database, records

_Path = str | os.PathLike[str]

Workload = records.Workload.of


def _device(target: Any) -> Cpu | Gpu:
    chosen = Target(target or "cpu")
    return Gpu.of(chosen) or Cpu.of(chosen)


class TuningRecord:
    def __init__(
        self,
        trace: Trace,
        workload: records.Workload,
        run_secs: Sequence[float] | None = None,
        target: Any = None,
        args_info: Any = None,
    ) -> None:
        if not (isinstance(trace, Trace) and isinstance(workload, records.Workload)):
            raise BadTypeError("a tuning record is made from a Trace and a Workload")
        machine = records.machine_of(_device(target)) if target else None
        seconds = list(map(float, run_secs or ()))
        self.record = records.Record(workload, trace.save_json(), machine, seconds=seconds)
        self.target = target

    @classmethod
    def _of(cls, record: records.Record, target: Any = None) -> "TuningRecord":
        view = object.__new__(cls)
        view.record = record
        view.target = target or (record.machine if record.machine in GPUS else None)
        return view

    @property
    def workload(self) -> records.Workload:
        return self.record.workload

    @property
    def run_secs(self) -> Sequence[float]:
        return self.record.seconds

    @property
    def trace(self) -> Trace:
        return self.record.schedule(_device(self.target)).trace


class Database(database.Database):
    @staticmethod
    def create(kind: str = "json", *args: Any, **kwargs: Any) -> "Database":
        if kind not in ("json", "memory"):
            raise UnsupportedError(f'Treadle has "json" and "memory" databases, not {kind!r}')
        return (JSONDatabase if kind == "json" else MemoryDatabase)(*args, **kwargs)

    def __len__(self) -> int:
        return len(self.records)

    def has_workload(self, mod: IRModule) -> bool:
        return bool(self.workloads_like(records.sole_kernel(mod)[1]))

    def commit_workload(self, mod: IRModule) -> records.Workload:
        self.add_workload(workload := Workload(mod))
        return workload

    def commit_tuning_record(self, record: TuningRecord) -> None:
        self.add(record.record)

    def get_all_tuning_records(self) -> list[TuningRecord]:
        return list(map(TuningRecord._of, self.records))

    def get_top_k(self, workload: records.Workload, top_k: int) -> list[TuningRecord]:
        alike = self.workloads_like(workload.kernel)
        timed = (record for record in self.records if record.workload in alike and record.seconds)
        return list(map(TuningRecord._of, database.fastest_first(timed)[:top_k]))

    def query_tuning_record(
        self, mod: IRModule, target: Any, workload_name: str = "main"
    ) -> TuningRecord | None:
        best = self.best(records.sole_kernel(mod)[1], _device(target))
        return TuningRecord._of(best, target) if best else None

    def query_schedule(
        self, mod: IRModule, target: Any, workload_name: str = "main"
    ) -> Schedule | None:
        best = self.query_tuning_record(mod, target)
        return best.record.schedule(_device(target)) if best else None

    def query_ir_module(
        self, mod: IRModule, target: Any, workload_name: str = "main"
    ) -> IRModule | None:
        sch = self.query_schedule(mod, target)
        return sch.mod if sch else None


class MemoryDatabase(Database):
    def __init__(self, module_equality: str = "structural") -> None:
        super().__init__()


class JSONDatabase(Database):
    def __init__(
        self,
        path_workload: _Path | None = None,
        path_tuning_record: _Path | None = None,
        *,
        work_dir: _Path | None = None,
        allow_missing: bool = True,
        module_equality: str = "structural",
    ) -> None:
        def located(path: _Path | None, name: str) -> Path:
            if path is None and work_dir is None:
                raise BadTypeError("a JSONDatabase takes the paths of two files, or a `work_dir`")
            file = Path(path or Path(work_dir or "", name))
            if not (allow_missing or file.exists()):
                raise BadValueError(f"there is no file {file}")
            return file

        super().__init__(
            located(path_workload, database.WORKLOADS),
            located(path_tuning_record, database.RECORDS),
        )


create = Database.create
