"""Devices as TVM programs name them. A GPU's driver is imported when it is first needed."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.errors import BadValueError, UnsupportedError

if TYPE_CHECKING:
    from treadle.runtime.gpu.driver import Driver

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10}
"""DLPack's number for each kind of device."""
GPUS = "cuda", "opencl"
"""Each is also the name of a module of `runtime.gpu`, and of the extra that it needs."""

_CUDA_HOST, _CUDA_MANAGED = 3, 13
_KINDS = {number: name for name, number in DEVICE_TYPES.items()}
_KINDS |= {_CUDA_HOST: "cpu", _CUDA_MANAGED: "cuda"}

_drivers: dict[Device, Driver] = {}
_opening = threading.Lock()


def _attribute(name: str) -> Any:
    """What a GPU's driver says, or None for any other device."""

    def read(self: Device) -> Any:
        return getattr(self.driver, name, None) if self.type in GPUS and self.exist else None

    return property(read)


@dataclass(frozen=True)
class Device:
    type: str = "cpu"
    index: int = 0

    kDLCPU: ClassVar[int] = DEVICE_TYPES["cpu"]
    kDLCUDA: ClassVar[int] = DEVICE_TYPES["cuda"]
    kDLOpenCL: ClassVar[int] = DEVICE_TYPES["opencl"]
    _DEVICE_TYPE_TO_NAME: ClassVar[dict[int, str]] = _KINDS

    api_version = _attribute("api_version")
    available_global_memory = _attribute("available_global_memory")
    compute_version = _attribute("compute_version")
    device_name = _attribute("device_name")
    driver_version = _attribute("driver_version")
    l2_cache_size_bytes = _attribute("l2_cache_size_bytes")
    max_clock_rate = _attribute("max_clock_rate")
    max_shared_memory_per_block = _attribute("max_shared_memory_per_block")
    max_thread_dimensions = _attribute("max_thread_dimensions")
    max_threads_per_block = _attribute("max_threads_per_block")
    multi_processor_count = _attribute("multi_processor_count")
    texture_spatial_limit = _attribute("texture_spatial_limit")
    total_global_memory = _attribute("total_global_memory")
    warp_size = _attribute("warp_size")

    @property
    def driver(self) -> Driver:
        """If the GPU cannot be used, the error says what is missing."""
        if self not in _drivers:
            with _opening:
                if self not in _drivers:
                    _drivers[self] = self._open()
        return _drivers[self]

    def _open(self) -> Driver:
        if self.type not in GPUS:
            raise UnsupportedError(f"Treadle cannot run on {self}; use cpu, cuda or opencl")
        try:
            module = import_module(f"treadle.runtime.gpu.{self.type}")
        except ImportError as error:
            raise missing_extra(self.type, error) from None
        return module.open_driver(self)  # type: ignore[no-any-return]

    def require(self) -> None:
        if self.type != "cpu":
            self.driver  # noqa: B018 - opening it is the test

    @property
    def exist(self) -> bool:
        with suppress(UnsupportedError):
            self.require()
            return True
        return False

    def dlpack_device_type(self) -> int:
        return DEVICE_TYPES[self.type]

    def sync(self) -> None:
        """Wait for the device's work. The CPU's is done when a call returns."""
        if self.type != "cpu":
            self.driver.finish()

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"


def missing_extra(kind: str, error: Exception) -> UnsupportedError:
    return UnsupportedError(f"{kind} needs an extra: pip install 'treadle[{kind}]' ({error})")


def sync_all() -> None:
    """Wait for every GPU that has been used."""
    for opened in list(_drivers):
        opened.sync()


def device(device_type: str | int, index: int = 0) -> Device:
    """The device with this name or DLPack number, or the one that runs this target."""
    word, _, numbered = str(device_type).split(" ")[0].partition(":")
    for name, number in DEVICE_TYPES.items():
        is_named = word in (name, str(number)) or (name == "cpu" and word in ("llvm", "c"))
        if is_named and (numbered.isdecimal() or not numbered):
            return Device(name, int(numbered or index))
    raise BadValueError(f"there is no device {device_type!r}; there are {list(DEVICE_TYPES)}")


def cpu(dev_id: int = 0) -> Device:
    return Device("cpu", dev_id)


def numbered_device(number: int, index: int) -> Device:
    """The device that DLPack means by these numbers."""
    return Device(_KINDS.get(number, f"device of type {number}"), index)


def wrong_device(what: str, actual: Device, wanted: Device | str) -> BadValueError:
    return BadValueError(
        f"{what} is on {actual}, but must be on {wanted}: copy it there, or compile for "
        f"{actual.type}"
    )
