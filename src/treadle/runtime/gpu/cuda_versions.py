"""Which of CUDA's releases work together, and what to do about those that do not.

A driver loads the machine code of any NVRTC up to its own major release, but PTX only up to its own
minor one. This imports none of NVIDIA's packages, since the compiler needs no driver.
"""

from __future__ import annotations

import re
from typing import NamedTuple

OLDEST = 12
# With both NVRTCs installed, cuda-bindings 12 loads the later one.
USE_CUDA_12 = "pip uninstall nvidia-cuda-nvrtc, and then pip install 'treadle[cuda12]'"


class Release(NamedTuple):
    major: int
    minor: int

    @classmethod
    def of_driver(cls, version: int) -> Release:
        return cls(version // 1000, version % 1000 // 10)

    @classmethod
    def of_ptx(cls, ptx: bytes) -> Release:
        """That of the NVRTC which wrote it."""
        return cls(*map(int, re.findall(rb"release (\d+)\.(\d+)", ptx)[0]))

    def __str__(self) -> str:
        return f"CUDA {self.major}.{self.minor}"


def update_driver(major: int) -> str:
    return f"update NVIDIA's driver, until nvidia-smi shows CUDA {major}"


def driver_too_old(driver: Release, compiler: Release) -> str:
    """For code of a later major release than the driver's."""
    return (
        f"NVIDIA's driver is for {driver}, and cannot load the code of {compiler}: "
        f"{update_driver(compiler.major)}, or compile with an older NVRTC"
        + f" ({USE_CUDA_12})"
        * (driver.major == OLDEST)
    )
