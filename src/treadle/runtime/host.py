"""What this machine has: its processor, caches and usable cores."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from treadle.runtime.systems import system
from treadle.runtime.systems.triples import platform_of

cache_bytes, usable_cores = system.cache_bytes, system.usable_cores


def triple() -> str:
    return str(llvm.get_process_triple())


def cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def features() -> dict[str, bool]:
    """Each instruction-set extension that LLVM knows of, and whether it can be used here."""
    is_arm = platform_of(triple()).architecture == "aarch64"
    return dict(llvm.get_host_cpu_features()) | (system.arm_features() if is_arm else {})
