"""What Linux says of the machine: its extensions, its caches, and the cores of a cgroup."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from treadle.runtime import extensions, host

if sys.platform != "linux":
    pytest.skip("only on linux", allow_module_level=True)

from treadle.runtime.systems import linux

ARM = "aarch64-unknown-linux-gnu"
UNIT = "system.slice/a unit.service"
CGROUPS = [
    ("0::/", {"cpu.max": "250000 100000"}, 3),
    (f"0::/{UNIT}", {f"{UNIT}/cpu.max": "200000 100000"}, 2),
    (f"0::/{UNIT}", {f"{UNIT}/cpu.max": "max 100000", "system.slice/cpu.max": "50000 100000"}, 1),
    (f"0::/{UNIT}", {f"{UNIT}/cpu.max": "max 100000", "other/cpu.max": "50000 100000"}, 64),
    (f"0::/{UNIT}", {f"{UNIT}/cpu.max": "800000 100000", "cpu.max": "400000 100000"}, 4),
    (
        f"5:cpuset:/\n4:cpuacct,cpu:/docker/0123/{UNIT}\n0::/",
        {f"cpu/{UNIT}/cpu.cfs_quota_us": "150000", f"cpu/{UNIT}/cpu.cfs_period_us": "50000"},
        3,
    ),
    ("4:cpu:/gone", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ("", {}, 64),
]


@pytest.fixture(scope="module")
def library_cores(tmp_path_factory):
    """A library's `usable_cores`, on 64 cores, with the cgroups in the current folder."""
    folder = tmp_path_factory.mktemp("host")
    (folder / "cores.c").write_text("""
#define _GNU_SOURCE
#include <sched.h>
#undef CPU_COUNT
#define CPU_COUNT(mask) 64
#define OWN_CGROUPS "own"
#define CGROUPS "./mount"
#include "host.c"
void treadle_pool_reset_v1(void) {}
void treadle_pool_resize_v1(int64_t threads) {}
int cores(void) { return usable_cores(); }
""")
    sources = Path(treadle.__file__).parent / "backend" / "library"
    command = ["cc", "-shared", "-fPIC", f"-I{sources}", "cores.c", "-o", "cores.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "cores.so")).cores


@pytest.mark.parametrize(("own", "files", "cores"), CGROUPS)
def test_the_least_quota_above_the_process_holds(
    library_cores, own, files, cores, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(f"{own}\n")
    for name, text in files.items():
        (path := tmp_path / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(linux, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(linux, "_CGROUPS", tmp_path / "mount")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    assert (host.usable_cores(), library_cores()) == (cores, cores)


@pytest.mark.parametrize(
    ("sharers", "siblings", "kib"),
    [("1,00000001", "1,00000001", 4096), ("0f", "01", 1024), ("ff", "03", 1024), ("", "", 4096)],
)
def test_a_shared_cache_is_divided_among_its_cores(sharers, siblings, kib, tmp_path, monkeypatch):
    cache = {"level": "2", "type": "Unified", "size": "4096K", "shared_cpu_map": sharers}
    files = {f"cache/index2/{name}": text for name, text in cache.items()}
    for name, text in {**files, "topology/thread_siblings": siblings}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(linux, "_FIRST_CPU", tmp_path)
    assert (host.cache_bytes(1), host.cache_bytes(2)) == (None, kib << 10)


def test_arm_linux_is_asked_for_the_extensions_that_llvm_does_not_report(monkeypatch):
    assert linux._auxiliary(6) == os.sysconf("SC_PAGESIZE")  # AT_PAGESZ
    monkeypatch.setattr(host, "triple", lambda: ARM)
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: {"neon": True, "crc": True})
    monkeypatch.setattr(linux, "_auxiliary", {16: 0x10119FFF, 26: 0}.get)  # a Neoverse N1's
    found = host.features.__wrapped__()

    def missing(*features):
        return [name for name in extensions.needed(ARM, ["neon", *features]) if not found[name]]

    assert missing("dotprod", "fullfp16", "v8.2a") == []
    assert missing("dotprod", "i8mm") == ["i8mm"]
    assert missing("v8.6a") == ["bf16", "complxnum", "i8mm"]
