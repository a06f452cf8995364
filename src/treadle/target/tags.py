"""Names for whole targets, such as "nvidia/nvidia-a100". They are those that TVM knows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

Config = dict[str, Any]

_NVIDIA = {
    "sm_20": """quadro-plex-7000 geforce-gtx-: 465 470 480 480m 570 580 590 tesla-: c2050 c2070
        c2075""",
    "sm_21": """geforce-: 410m 610m 705m 710m 800m 820m gts-450 geforce-gt-: 415m 420m 430 435m 440
        445m 520 520m 520mx 525m 540m 550m 555m 610 620 620m 625m 630 630m 635m 640-gddr3 720m
        730-ddr3,128bit geforce-gtx-: 460 460m 470m 485m 550-ti 560-ti 560m 570m 580m 670m 675m
        nvidia-: nvs-310 nvs-315 nvs-: 4200m 5200m 5400m""",
    "sm_30": """nvidia-nvs-510 tesla-k10 geforce-gt-: 640m 640m-le 645m 650m 730m 735m 740 740m 745m
        750m 755m geforce-gtx-: 650 650-ti 650-ti-boost 660 660-ti 660m 670 670mx 675mx 680 680m
        680mx 690 760 760m 765m 770 770m 780m 860m-sm-30 870m 880m quadro-: 410 k1100m k2000 k2000d
        k2100m k2200m k3100m k4000 k4100m k420 k4200 k4200m k5000 k500m k5100m k5200m k600
        k6000m""",
    "sm_35": """geforce-920m geforce-gt-: 640-gddr5 705 720 730 geforce-gtx-: 780 780-ti titan
        titan-black titan-z quadro-: k510m k5200 k6000 k610m tesla-: k20 k40""",
    "sm_37": "tesla-k80",
    "sm_50": """nvidia-nvs-810 geforce-: 830m 840m 930m 940m geforce-gtx-: 750 750-ti 850m
        860m-sm-50 950m 960m quadro-: k1200 k2200 k620 k620m m1000m m1200 m2000m m3000m m4000m
        m5000m m500m m520 m600m""",
    "sm_52": """geforce-910m geforce-gtx-: 950 960 965m 970 970m 980 980-ti 980m titan-x quadro-:
        m2000 m2200 m4000 m5000 m5500m m6000 m6000-24gb m620 tesla-: m40 m60""",
    "sm_53": "tegra-x1 jetson-: nano tx1",
    "sm_60": "quadro-gp100 tesla-p100",
    "sm_61": """gtx1080ti p520 p620 geforce-gtx-: 1050 1060 1070 1070-ti 1080 1080-ti nvidia-:
        titan-x titan-xp quadro-: p1000 p2000 p2200 p3000 p3200 p400 p4000 p4200 p500 p5000 p5200
        p600 p6000 p620 tesla-: p4 p40""",
    "sm_62": "jetson-tx2",
    "sm_70": "quadro-gv100 nvidia-: titan-v v100",
    "sm_75": """t1000 t2000 geforce-rtx-: 2060 2070 2080 2080-ti nvidia-: t4 titan-rtx quadro-rtx-:
        4000 5000 6000 8000 rtx-: 3000 4000 5000""",
    "sm_80": "nvidia-: a100 a30",
    "sm_86": """rtx-a6000 geforce-rtx-: 3060 3070 3070-ti 3080 3080-ti 3090 3090-ti nvidia-: a10
        a10g a16 a2 a40""",
    "sm_89": "geforce-rtx-: 4080 4090",
    "sm_90a": "nvidia-h100",
    "sm_100a": "nvidia-b100",
    "sm_120": "geforce-rtx-5060-ti",
}
"""The GPUs of each architecture. A word that ends in a colon is the prefix of those after it."""

_FEWER_REGISTERS = "sm_20", "sm_21", "sm_53", "sm_62"
_L2_MIB = {
    "nvidia-a100": 40,
    "nvidia-h100": 50,
    "nvidia-b100": 50,
    "geforce-rtx-4090": 72,
    "geforce-rtx-5060-ti": 32,
}
_JETSONS = {
    "jetson-agx-xavier": ("sm_72", "carmel", 8),
    "jetson-orin-nano": ("sm_87", "carmel", 6),
    "jetson-agx-orin-32gb": ("sm_87", "cortex-a78", 8),
    "jetson-agx-orin-64gb": ("sm_87", "cortex-a78", 12),
}
"""The GPU's architecture, and the host's processor and cores."""
_AWS_C5 = {
    "skylake-avx512": {"": 1, "x": 2, "2x": 4, "4x": 8, "9x": 18, "18x": 36},
    "cascadelake": {"12x": 24, "24x": 48},
}
"""The cores of each size of instance."""
_APPLE_THREADS = {"m1-gpu": 1024, "m1-gpu-restricted": 256, "m2-gpu": 1024}


@cache
def tags() -> dict[str, Config]:
    """The options of each tag. What is added to this becomes a tag too."""
    pi = _arm("cortex-a72", 4) | {"mattr": ["+neon"]}
    known = {"raspberry-pi/4b-aarch64": pi | {"host": pi}}
    for arch, models in _NVIDIA.items():
        known |= {f"nvidia/{name}": _cuda(arch) for name in _prefixed(models)}
    for name, size in _L2_MIB.items():
        known[f"nvidia/{name}"]["l2_cache_size_bytes"] = size << 20
    for name, (arch, mcpu, cores) in _JETSONS.items():
        known[f"nvidia/{name}"] = _cuda(arch) | {"host": _arm(mcpu, cores)}
    for mcpu, sizes in _AWS_C5.items():
        x86 = {"kind": "llvm", "keys": ["x86", "cpu"], "mcpu": mcpu}
        known |= {f"aws/cpu/c5.{name}large": x86 | {"num-cores": n} for name, n in sizes.items()}
    mac = {"kind": "llvm", "mtriple": "arm64-apple-macos", "mcpu": "apple-m4"}
    for name, threads in _APPLE_THREADS.items():
        known[f"apple/{name}"] = _gpu("metal", threads, 32) | {"host": mac}
    return known


def _prefixed(words: str) -> Iterator[str]:
    prefix = ""
    for word in words.split():
        if word.endswith(":"):
            prefix = word[:-1]
        else:
            yield prefix + word


def _gpu(kind: str, threads: int, shared_kib: int) -> Config:
    block = {"max_threads_per_block": threads, "max_shared_memory_per_block": shared_kib << 10}
    return {"kind": kind, "thread_warp_size": 32, **block}


def _cuda(arch: str) -> Config:
    registers = 1 << (15 if arch in _FEWER_REGISTERS else 16)
    return _gpu("cuda", 1024, 48) | {"arch": arch, "registers_per_block": registers}


def _arm(mcpu: str, cores: int) -> Config:
    return {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": mcpu, "num-cores": cores}
