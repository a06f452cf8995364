"""A store of tuning records: two files of JSON lines, which are only ever appended to.

Every line carries its format's version. One that is torn, or from a later release, is passed over.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import statistics
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Self

from treadle.errors import Error
from treadle.target import Cpu, Gpu
from treadle.tir import PrimFunc
from treadle.tuning.records import Record, Workload, signature_of

VERSION = 1
WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"

_log = logging.getLogger("treadle.tuning")


class Database:
    """What the files held when they were opened, and what has been added here since.

    With no files, it lives in memory. Inside `with database:`, builds take their traces from it.
    """

    _stack: ClassVar[ContextVar[tuple[Database, ...]]] = ContextVar("databases", default=())

    def __init__(self, workloads: Path | None = None, records: Path | None = None) -> None:
        self._workload_file, self._record_file = workloads, records
        self._workloads: dict[str, Workload] = {}
        self.records: list[Record] = []
        """Oldest first."""
        _read(workloads, self._take_workload)
        _read(records, self._take_record)

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> Database:
        return Database(Path(folder, WORKLOADS), Path(folder, RECORDS))

    @classmethod
    def current(cls) -> Database | None:
        return next(reversed(cls._stack.get()), None)

    def __enter__(self) -> Self:
        self._stack.set((*self._stack.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.set(self._stack.get()[:-1])

    def _take_workload(self, line: dict[str, Any]) -> None:
        fields = _typed(line, signature=str, kernel=str, name=str)
        self._workloads[line["id"]] = Workload(*fields)

    def _take_record(self, line: dict[str, Any]) -> None:
        text = str | None
        steps, machine, choices, sizes = _typed(
            line, trace=text, machine=text, choices=dict, sizes=list
        )
        seconds = [float(x) for x in line["seconds"]]
        workload = self._workloads[line["workload"]]
        self.records.append(
            Record(workload, steps, machine, choices, sizes, seconds, line["verdict"])
        )

    def add_workload(self, workload: Workload) -> None:
        if workload.id not in self._workloads:
            line = {"id": workload.id, "name": workload.name, "signature": workload.signature}
            _append(self._workload_file, line | {"kernel": workload.text})
            self._workloads[workload.id] = workload

    def add(self, record: Record) -> None:
        """It is in the file when this returns."""
        self.add_workload(record.workload)
        line = {
            "workload": record.workload.id,
            "machine": record.machine,
            "verdict": record.verdict,
            "seconds": list(record.seconds),
            "sizes": list(record.sizes),
            "choices": dict(record.choices),
            "trace": record.steps,
        }
        _append(self._record_file, line)
        self.records.append(record)

    def workloads_like(self, kernel: PrimFunc) -> list[Workload]:
        signature = signature_of(kernel)
        return [
            w for w in self._workloads.values() if w.signature == signature and w.matches(kernel)
        ]

    def history(self, kernel: PrimFunc, device: Cpu | Gpu) -> list[Record]:
        """The records of a kernel that hold on a machine, oldest first."""
        workloads = set(self.workloads_like(kernel))
        return [r for r in self.records if r.workload in workloads and r.holds_on(device)]

    def best(self, kernel: PrimFunc, device: Cpu | Gpu) -> Record | None:
        """The last to have won, since it beat the one before; or else the fastest of a user's."""
        history = self.history(kernel, device)
        winners = [record for record in history if record.verdict == "won"]
        unjudged = fastest_first(record for record in history if record.verdict is None)
        return winners[-1] if winners else next(iter(unjudged), None)

    def fingerprint(self, cpu: Cpu) -> str:
        """Changes whenever an answer of `best` may, for this processor or a GPU beside it."""
        usable = (record for record in self.records if record.is_for_gpu or record.holds_on(cpu))
        facts = [(r.workload.id, r.key, r.seconds, r.verdict) for r in usable]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


def fastest_first(records: Iterable[Record]) -> list[Record]:
    """Those that have no time come last."""
    return sorted(records, key=lambda record: statistics.fmean(record.seconds or [float("inf")]))


def _typed(line: dict[str, Any], **types: Any) -> list[Any]:
    for key, kind in types.items():
        if not isinstance(line[key], kind):
            raise TypeError(f"{key} is no {kind}")
    return [line[key] for key in types]


def _read(path: Path | None, take: Callable[[dict[str, Any]], None]) -> None:
    lines: list[bytes] = []
    with suppress(OSError):  # a database that cannot be read costs only speed
        lines = path.read_bytes().splitlines() if path else []
    for number, text in enumerate(lines, 1):
        try:
            if (line := json.loads(text))["version"] != VERSION:
                raise ValueError(f"it has version {line['version']}")
            take(line)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            _log.info("line %d of %s is passed over: %r", number, path, error)


def _append(path: Path | None, line: dict[str, Any]) -> None:
    from filelock import FileLock  # which a build that only reads the records does without

    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"), path.open("a+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.seek(0, os.SEEK_END)
            file.write(b"\n" * is_torn + json.dumps({"version": VERSION} | line).encode() + b"\n")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
