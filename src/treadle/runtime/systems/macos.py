"""macOS, which describes the machine through `sysctl`."""

from __future__ import annotations

import ctypes
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from treadle.runtime.systems.interface import Clock
from treadle.runtime.systems.posix import Posix

_FEATURES = {
    "aes": "AES",
    "bf16": "BF16",
    "complxnum": "FCMA",
    "dotprod": "DotProd",
    "fp16fml": "FHM",
    "fullfp16": "FP16",
    "i8mm": "I8MM",
    "lse": "LSE",
    "rcpc": "LRCPC",
    "rdm": "RDM",
    "sha2": "SHA256",
    "sha3": "SHA3",
}
"""LLVM's name for each extension, and Arm's."""
_CLOCK_UPTIME_RAW, _F_FULLFSYNC, _COPYFILE_ACL = 8, 51, 1

_libc = ctypes.CDLL(None)


class MacOS(Posix):
    """A performance level is one kind of core, and level 0 is the fastest."""

    clock = Clock("clock_gettime", (_CLOCK_UPTIME_RAW,), 10**9)

    def usable_cores(self) -> int:
        """Efficiency cores are left out: every loop would wait for the chunk that one has taken."""
        levels = [f"hw.perflevel{level}" for level in range(_number("hw.nperflevels"))]
        fast = levels[:1] + [x for x in levels[1:] if _sysctl(f"{x}.name") == b"Performance\0"]
        return sum(_number(f"{level}.logicalcpu") for level in fast) or os.cpu_count() or 1

    def cache_bytes(self, level: int) -> int | None:
        size = _number(f"hw.perflevel0.l{level}{'d' if level == 1 else ''}cachesize")
        sharers = _number(f"hw.perflevel0.cpusperl{level}")  # logical ones, and none for level 1
        threads = _number("hw.perflevel0.logicalcpu") // (_number("hw.perflevel0.physicalcpu") or 1)
        return size // max(sharers // max(threads, 1), 1) or None

    def arm_features(self) -> dict[str, bool]:
        asked = {name: bool(_number(f"hw.optional.arm.FEAT_{x}")) for name, x in _FEATURES.items()}
        return dict.fromkeys(["crc", "fp-armv8", "neon"], True) | asked

    def _copy_access_list(self, old: Path, draft: int) -> None:
        with old.open("rb") as file:
            _libc.fcopyfile(file.fileno(), draft, None, _COPYFILE_ACL)

    def flush(self, descriptor: int) -> None:
        """Here `fsync` leaves the data in the drive's own cache."""
        super().flush(descriptor)
        with suppress(OSError):  # from a file system that can do no more
            fcntl.fcntl(descriptor, _F_FULLFSYNC)


def _sysctl(name: str) -> bytes:
    """Empty if the system does not know the name."""
    value = ctypes.create_string_buffer(64)
    size, nothing = ctypes.c_size_t(len(value)), ctypes.c_size_t(0)
    failed = _libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, nothing)
    return b"" if failed else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")
