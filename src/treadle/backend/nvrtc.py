"""Compiles CUDA C with NVRTC, which needs no GPU. What it gives needs only the driver to load."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from treadle.errors import BadValueError, InternalError, UnsupportedError
from treadle.runtime.device import Device, missing_extra
from treadle.runtime.gpu.cuda_versions import USE_CUDA_12, Release, driver_too_old
from treadle.runtime.gpu.program import CUBIN, PTX
from treadle.target.gpu import Gpu, capability

_USUAL_ARCHITECTURE = "sm_80"
_OLDEST_IN_CUDA_12 = 50


def release() -> Release:
    return Release(*_nvrtc().nvrtcVersion()[1:])


def architecture(gpu: Gpu) -> str:
    """The target's, or else the latest that NVRTC knows and the device at hand can run."""
    if gpu.arch:
        return gpu.arch
    if not (device := Device("cuda")).exist:
        return _USUAL_ARCHITECTURE
    if (driver := Release.of_driver(device.api_version)).major < release().major:
        raise UnsupportedError(driver_too_old(driver, release()))
    own = int(device.compute_version.replace(".", ""))
    return f"sm_{max((known for known in _supported() if known <= own), default=own)}"


def compile_cuda(source: str, arch: str) -> dict[str, bytes]:
    """The machine code for `arch`, and PTX, which a driver can compile for any later GPU."""
    if capability(arch) not in _supported():
        known = ", ".join(f"sm_{number}" for number in _supported())
        is_dropped = _OLDEST_IN_CUDA_12 <= capability(arch) < min(_supported())
        raise BadValueError(
            f"the NVRTC of {release()} cannot compile for {arch}; it can for {known}"
            + f". That of CUDA 12 can: {USE_CUDA_12}" * is_dropped
        )
    options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17"]
    with _program(source) as program:
        if _nvrtc().nvrtcCompileProgram(program, len(options), options)[0]:
            log = _fetched("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise InternalError(f"NVRTC cannot compile the kernels for {arch}:\n{log}")
        return {CUBIN: _fetched("CUBIN", program), PTX: _fetched("PTX", program)}


@cache
def _nvrtc() -> Any:
    try:
        module = import_module("cuda.bindings.nvrtc")
        module.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        raise missing_extra("cuda", error) from None
    return module


def _call(name: str, *args: Any) -> Any:
    status, *results = getattr(_nvrtc(), name)(*args)
    if status:
        raise InternalError(f"{name} failed with {status.name}")
    return results[0] if results else None


def _supported() -> list[int]:
    return list(_call("nvrtcGetSupportedArchs"))


@contextmanager
def _program(source: str) -> Iterator[Any]:
    program = _call("nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        yield program
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetched(what: str, program: Any) -> bytes:
    """Text ends with a null byte, as the driver wants it."""
    content = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, content)
    return bytes(content)
