"""`tvm.target.codegen`."""

from collections.abc import Sequence

import llvmlite.binding as llvm

from treadle.runtime.host import cpu_name as llvm_get_system_cpu
from treadle.runtime.host import triple as llvm_get_system_triple
from treadle.target import Cpu, Target

llvm_lookup_intrinsic_id = llvm_get_intrinsic_name = str  # LLVM's intrinsics go by name here


def llvm_version_major(allow_none: bool = False) -> int:
    return int(llvm.llvm_version_info[0])


def llvm_get_cpu_features(target: Target | None = None) -> set[str]:
    return set(Cpu.of(Target(target or Target.current() or "cpu")).features)


def target_has_features(cpu_features: str | Sequence[str], target: Target | None = None) -> bool:
    wanted = [cpu_features] if isinstance(cpu_features, str) else cpu_features
    return llvm_get_cpu_features(target).issuperset(wanted)


llvm_cpu_has_features = target_has_features
