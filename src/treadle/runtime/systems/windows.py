"""Windows, where nothing forks, and a file that is open can be neither replaced nor removed."""

from __future__ import annotations

import ctypes
import errno
import msvcrt
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import wintypes
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import llvmlite.binding as llvm

from treadle.errors import UnsupportedError
from treadle.runtime.systems.interface import Clock, System
from treadle.runtime.systems.triples import object_format

assert sys.platform == "win32"  # which keeps mypy out on other systems

_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2
    expm1 floor fma fmax fmin fmod lgamma log log10 log1p log2 nearbyint nextafter pow rint round
    sin sinh sqrt tan tanh tgamma trunc"""
"""Each of these has a twin for floats, with an `f`."""
_EXPORTS = {
    "ucrtbase": [
        *(name + suffix for name in _MATH.split() for suffix in ("", "f")),
        *("hypot", "_hypotf", "ldexp", "fabs"),
        *("malloc", "calloc", "realloc", "free", "memcpy", "memmove", "memset"),
    ],
    "ntdll": ["__chkstk"],
}
_RENAME_WAITS = 0.001, 0.01, 0.05, 0.1, 0.3, 0.5
"""In seconds. Virus scanners and indexers open a new file for a moment."""
_ABANDONED_SECONDS = 3600

_RELATION_CORE, _RELATION_CACHE, _CACHE_INSTRUCTION = 0, 2, 1
_PROCESSOR_INFORMATION = struct.Struct("<Qi4xB3xIi4x")
"""The mask and the relationship, and for a cache its level, size and type."""
_FILE_BASIC_INFO, _CHANGE_TIME = 0, 3
_DACL_SECURITY_INFORMATION = 4
_MOST_SECURITY_BYTES = 1 << 17
_CREATE_NEW_PROCESS_GROUP = 0x200

_kernel32 = ctypes.WinDLL("kernel32")
_kernel32.QueryPerformanceFrequency(ctypes.byref(_ticks_a_second := ctypes.c_int64()))


class Windows(System):
    clock = Clock("QueryPerformanceCounter", (), 10**9 / _ticks_a_second.value)
    own_process_group: ClassVar[Mapping[str, Any]] = {"creationflags": _CREATE_NEW_PROCESS_GROUP}

    def usable_cores(self) -> int:
        """The affinity mask is empty once a process has threads in several groups of 64."""
        own, whole = ctypes.c_uint64(), ctypes.c_uint64()
        process = wintypes.HANDLE(-1)  # which stands for the caller
        _kernel32.GetProcessAffinityMask(process, ctypes.byref(own), ctypes.byref(whole))
        return own.value.bit_count() or os.cpu_count() or 1

    def cache_bytes(self, level: int) -> int | None:
        length = wintypes.DWORD()
        _kernel32.GetLogicalProcessorInformation(None, ctypes.byref(length))
        table = ctypes.create_string_buffer(length.value)
        if not _kernel32.GetLogicalProcessorInformation(table, ctypes.byref(length)):
            return None
        rows = list(_PROCESSOR_INFORMATION.iter_unpack(table.raw[: length.value]))
        cores = [mask for mask, relation, *_ in rows if relation == _RELATION_CORE]
        for mask, relation, own_level, size, kind in rows:
            is_wanted = (relation, own_level) == (_RELATION_CACHE, level)
            if is_wanted and mask & 1 and kind != _CACHE_INSTRUCTION:  # the first core's
                return int(size) // max(sum(bool(core & mask) for core in cores), 1)
        return None

    def create_jit(self) -> Any:
        options = object_format(llvm.get_process_triple())
        machine = llvm.Target.from_triple(options.pop("triple")).create_target_machine(**options)
        return llvm.create_lljit_compiler(machine, suppress_errors=True)

    def c_symbols(self) -> Mapping[str, int]:
        """LLVM takes a name from the last DLL that has it, which may be ntdll or the old msvcrt.

        Their mathematics is not C99's, and the `free` of one cannot take memory from another.
        """
        return _exported()

    def contents(self, file: BinaryIO) -> memoryview:
        """A mapping would keep the file open until the garbage collector had found its views."""
        return memoryview(file.read())

    def stamp(self, path: Path) -> tuple[int, ...]:
        """Here `st_ctime` is when the file was created, and `stat` leaves out when it changed."""
        information = (ctypes.c_int64 * 5)()
        with path.open("rb") as file:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
            size = ctypes.sizeof(information)
            _kernel32.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, information, size)
        return *super().stamp(path), information[_CHANGE_TIME]

    def claim(self, draft: int) -> None:
        """That it is open is enough."""

    @contextmanager
    def unclaimed(self, draft: Path) -> Iterator[None]:
        """A writer has to close its draft before it renames it, so only an old one is abandoned."""
        if time.time() - draft.stat().st_mtime < _ABANDONED_SECONDS:
            raise BlockingIOError
        yield

    def copy_permissions(self, old: Path, draft: Path, descriptor: int) -> None:
        advapi32, part = ctypes.WinDLL("advapi32"), _DACL_SECURITY_INFORMATION
        security = ctypes.create_string_buffer(_MOST_SECURITY_BYTES)
        needed = ctypes.byref(wintypes.DWORD())
        # This fails on a file system that has no access lists, such as FAT.
        if advapi32.GetFileSecurityW(str(old), part, security, len(security), needed):
            advapi32.SetFileSecurityW(str(draft), part, security)

    def rename(self, file: BinaryIO, draft: Path, target: Path) -> None:
        file.close()
        for wait in _RENAME_WAITS:
            with suppress(PermissionError):
                draft.replace(target)
                return
            time.sleep(wait)
        reason = "it is in use, by another program or by a model that was loaded with mmap=True"
        raise PermissionError(errno.EACCES, reason)

    def register_at_fork(self, **hooks: Callable[[], object]) -> None:
        pass

    def silence_crashes(self) -> None:
        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)

    def require_posix(self, what: str) -> None:
        raise UnsupportedError(f"{what} does not work on Windows: use Linux, or WSL")


@cache
def _exported() -> dict[str, int]:
    addresses: dict[str, int] = {}
    for name, functions in _EXPORTS.items():
        library = ctypes.CDLL(name)
        addresses |= {x: ctypes.cast(library[x], ctypes.c_void_p).value or 0 for x in functions}
    addresses["hypotf"] = addresses.pop("_hypotf")  # which is what the C header calls
    return addresses
