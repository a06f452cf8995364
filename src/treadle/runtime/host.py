"""What this machine has: its processor, caches and usable cores."""

from __future__ import annotations

import math
import os
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm


def triple() -> str:
    return str(llvm.get_process_triple())


def cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def features() -> dict[str, bool]:
    """Each instruction-set extension that LLVM knows of, and whether it can be used here."""
    return dict(llvm.get_host_cpu_features())


def cache_bytes(level: int) -> int | None:
    """The size of one core's data cache at this level, where the system tells."""
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if _read(index / "level") == [str(level)] and _read(index / "type") != ["Instruction"]:
            for size in _read(index / "size"):
                return int(size.removesuffix("K")) * 1024
    return None


def usable_cores() -> int:
    """The cores that the affinity mask and the cgroup's quota leave to this process."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cgroup = Path("/sys/fs/cgroup")
    quota = _read(cgroup / "cpu.max") or (
        _read(cgroup / "cpu/cpu.cfs_quota_us") + _read(cgroup / "cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2 and quota[0].isdigit():
        return min(allowed or 1, math.ceil(int(quota[0]) / int(quota[1])))
    return allowed or 1


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
