"""All that Treadle asks of an operating system in a way that is not the same on each."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple


class Clock(NamedTuple):
    """How native code reads `time.perf_counter`: it calls `function(*arguments, words)`.

    Of the two int64 words, the first counts ticks. The second adds nanoseconds, or is left alone.
    """

    function: str
    arguments: tuple[int, ...]
    tick: float
    """In nanoseconds."""


class System(ABC):
    # The processor

    @abstractmethod
    def usable_cores(self) -> int:
        """How many threads of this process can run at once, at full speed."""

    @abstractmethod
    def cache_bytes(self, level: int) -> int | None:
        """One core's share of the data cache at this level, where the system tells."""

    def arm_features(self) -> dict[str, bool]:
        """The extensions of an AArch64 processor that LLVM does not ask this system about."""
        return {}

    # Native code

    clock: ClassVar[Clock]

    @abstractmethod
    def create_jit(self) -> Any:
        """An `LLJIT` that loads objects of this system's `object_format`."""

    def c_symbols(self) -> Mapping[str, int]:
        """The addresses of the C functions that a search of the process might not find rightly."""
        return {}

    # Files

    @abstractmethod
    def contents(self, file: BinaryIO) -> memoryview:
        """All of a file, to read. The file may be closed, and then replaced or removed."""

    def stamp(self, path: Path) -> tuple[int, ...]:
        """It changes when the file is written to or replaced, even if its time is then set back."""
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @abstractmethod
    def claim(self, draft: int) -> None:
        """Mark a draft as in use until this descriptor is closed."""

    @abstractmethod
    def unclaimed(self, draft: Path) -> AbstractContextManager[None]:
        """A block in which to remove a draft. It raises an OSError if the writer may be alive."""

    @abstractmethod
    def copy_permissions(self, old: Path, draft: Path, descriptor: int) -> None:
        """Let those who may use the file `old` use the draft, which is open, and nobody else."""

    def flush(self, descriptor: int) -> None:
        """Wait until what was written to a file would outlast a loss of power."""
        os.fsync(descriptor)

    @abstractmethod
    def rename(self, file: BinaryIO, draft: Path, target: Path) -> None:
        """Put a draft, which is open as `file`, in the place of `target`."""

    # Processes

    own_process_group: ClassVar[Mapping[str, Any]]
    """The options of `Popen` for a child that Ctrl-C does not reach."""

    @abstractmethod
    def register_at_fork(self, **hooks: Callable[[], object]) -> None:
        """As `os.register_at_fork`."""

    @abstractmethod
    def silence_crashes(self) -> None:
        """Have a crash of this process leave no core file, and open no window."""

    @abstractmethod
    def require_posix(self, what: str) -> None:
        """Refuse a feature that is built on what Windows lacks."""
