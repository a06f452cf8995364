"""What macOS says of the machine, with each Mac played by the values of its `sysctl`."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

from treadle.runtime import extensions, host
from treadle.target import Cpu, Target

if sys.platform == "win32":
    pytest.skip("only on linux and darwin", allow_module_level=True)

from treadle.runtime.systems import macos

TRIPLE = "arm64-apple-darwin24.1.0"


def level(number, **values):
    return {f"hw.perflevel{number}.{name}": value for name, value in values.items()}


FAST = level(0, l1dcachesize=128 << 10, l2cachesize=12 << 20, cpusperl2=4)
M1_PRO = {
    "hw.nperflevels": 2,
    **FAST,
    **level(0, name="Performance", logicalcpu=8, physicalcpu=8),
    **level(1, name="Efficiency", logicalcpu=2, l2cachesize=4 << 20),
    **{f"hw.optional.arm.FEAT_{x}": 1 for x in ("DotProd", "FP16", "LSE", "RDM", "FCMA", "LRCPC")},
    "hw.optional.arm.FEAT_I8MM": 0,
}
NO_EFFICIENCY_CORES = {
    **M1_PRO,
    **level(0, name="Super", logicalcpu=4, physicalcpu=4),
    **level(1, name="Performance", logicalcpu=12),
}
INTEL = {
    "hw.nperflevels": 1,
    **level(0, logicalcpu=12, physicalcpu=6),
    **level(0, l1dcachesize=32 << 10, l2cachesize=256 << 10, cpusperl2=2),
}


@pytest.fixture
def mac(monkeypatch):
    def become(values):
        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
        def sysctlbyname(name, into, size, new, new_size):
            if (value := values.get(name.decode())) is None:
                return -1
            data = f"{value}\0".encode() if isinstance(value, str) else value.to_bytes(4, "little")
            ctypes.memmove(into, data, len(data))
            ctypes.c_size_t.from_address(size).value = len(data)
            return 0

        monkeypatch.setattr(macos, "_libc", SimpleNamespace(sysctlbyname=sysctlbyname))
        return macos.MacOS()

    return become


@pytest.mark.parametrize(
    ("values", "cores", "l1", "l2"),
    [
        (M1_PRO, 8, 128 << 10, 3 << 20),
        (NO_EFFICIENCY_CORES, 16, 128 << 10, 3 << 20),
        (INTEL, 12, 32 << 10, 256 << 10),
        ({}, os.cpu_count(), None, None),
    ],
)
def test_the_fast_cores_and_their_caches(mac, values, cores, l1, l2):
    system = mac(values)
    assert (system.usable_cores(), system.cache_bytes(1), system.cache_bytes(2)) == (cores, l1, l2)


def test_the_extensions_come_from_sysctl_since_llvm_reports_none(mac, monkeypatch):
    monkeypatch.setattr(host, "system", mac(M1_PRO))
    monkeypatch.setattr(host, "triple", lambda: TRIPLE)
    monkeypatch.setattr(host, "cpu_name", lambda: "apple-m1")
    monkeypatch.setattr(host, "features", host.features.__wrapped__)
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", dict)

    def missing(target):
        needed = extensions.needed(TRIPLE, Cpu.of(Target(target)).features)
        return [name for name in needed if not host.features().get(name)]

    assert {"neon", "dotprod", "fullfp16"} <= Cpu.of(Target("cpu")).features
    assert missing("cpu") == missing("llvm -mcpu=apple-m1") == []
    assert missing("llvm -mcpu=apple-m2") == ["bf16", "i8mm"]
