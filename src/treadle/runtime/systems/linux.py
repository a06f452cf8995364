"""Linux, which describes the machine in files and in the auxiliary vector."""

from __future__ import annotations

import ctypes
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle.runtime import extensions
from treadle.runtime.systems.interface import Clock
from treadle.runtime.systems.posix import Posix

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FIRST_CPU = Path("/sys/devices/system/cpu/cpu0")


class Linux(Posix):
    clock = Clock("clock_gettime", (time.CLOCK_MONOTONIC,), 10**9)

    def usable_cores(self) -> int:
        """Those that the affinity mask and the cgroup's quota leave to this process."""
        return min([len(os.sched_getaffinity(0)), *_quotas()])

    def cache_bytes(self, level: int) -> int | None:
        for index in _FIRST_CPU.glob("cache/index*"):
            if _read(index / "level") == [str(level)] and _read(index / "type") != ["Instruction"]:
                for size in _read(index / "size"):
                    threads = _count_cpus(_FIRST_CPU / "topology/thread_siblings")
                    cores = max(_count_cpus(index / "shared_cpu_map") // threads, 1)
                    return int(size.removesuffix("K")) * 1024 // cores
        return None

    def arm_features(self) -> dict[str, bool]:
        probes = extensions.probes("aarch64")
        return {probe.name: bool(_auxiliary(probe.leaf) >> probe.bit & 1) for probe in probes}

    def _copy_access_list(self, old: Path, draft: int) -> None:
        """It is one of the extended attributes."""
        for attribute in os.listxattr(draft):  # such as the folder's default access list
            with suppress(OSError):
                os.removexattr(draft, attribute)
        for attribute in os.listxattr(old):
            with suppress(OSError):
                os.setxattr(draft, attribute, os.getxattr(old, attribute))


def _auxiliary(key: int) -> int:
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(read(key))


def _count_cpus(mask: Path) -> int:
    return sum(int(word, 16).bit_count() for word in _read(mask, ",") if word) or 1


def _quotas() -> Iterator[int]:
    """In cores, of the process's own cgroup and of each above it."""
    for line in _read(_OWN_CGROUPS, "\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have one of the cgroups on the path mounted as its root.
        parts = [part for part in path.split("/") if part]
        while parts and not os.path.isdir(root.joinpath(*parts)):
            del parts[0]
        for depth in range(len(parts) + 1):
            quota = [word for file in files for word in _read(root.joinpath(*parts[:depth], file))]
            if len(quota) == 2 and quota[0].isdigit():
                yield math.ceil(int(quota[0]) / int(quota[1]))


def _read(path: Path, separator: str | None = None) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).strip().split(separator)
    except OSError:
        return []
