"""What Linux and macOS have in common."""

from __future__ import annotations

import fcntl
import mmap
import os
import stat
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import llvmlite.binding as llvm

from treadle.runtime.systems.interface import System


class Posix(System):
    own_process_group: ClassVar[Mapping[str, Any]] = {"process_group": 0}

    def create_jit(self) -> Any:
        return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)

    def contents(self, file: BinaryIO) -> memoryview:
        """A mapping saves a copy, but cannot be empty."""
        size = os.fstat(file.fileno()).st_size
        return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b"")

    def claim(self, draft: int) -> None:
        with suppress(OSError):  # where there are no locks, no draft is ever taken for abandoned
            fcntl.flock(draft, fcntl.LOCK_EX)

    @contextmanager
    def unclaimed(self, draft: Path) -> Iterator[None]:
        descriptor = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)

    def copy_permissions(self, old: Path, draft: Path, descriptor: int) -> None:
        status = old.stat()
        for owner in status.st_uid, -1:  # only root may give a file away
            with suppress(OSError):
                os.fchown(descriptor, owner, status.st_gid)
                break
        with suppress(OSError):
            self._copy_access_list(old, descriptor)
        mode = stat.S_IMODE(status.st_mode)
        if os.fstat(descriptor).st_gid != status.st_gid:  # another group gets what everybody had
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with suppress(PermissionError):  # from a file system that has no modes
            os.fchmod(descriptor, mode)

    @abstractmethod
    def _copy_access_list(self, old: Path, draft: int) -> None: ...

    def rename(self, file: BinaryIO, draft: Path, target: Path) -> None:
        draft.replace(target)

    def register_at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def silence_crashes(self) -> None:
        import resource  # which a saved model does without

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def require_posix(self, what: str) -> None:
        pass
