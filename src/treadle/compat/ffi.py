"""`tvm.ffi`, which is also `tvm_ffi` where that is not installed: the names that programs use."""

import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeVar

from treadle.dtype import DataType as dtype
from treadle.ir.containers import Array, Map
from treadle.ir.structural import AccessPath
from treadle.runtime import tensor
from treadle.runtime.device import DEVICE_TYPES, Device, cpu, device
from treadle.runtime.registry import ShapeTuple as Shape
from treadle.runtime.registry import get_global_func, register_global_func, remove_global_func
from treadle.runtime.tensor import Tensor

from .runtime import Object, convert

_Class = TypeVar("_Class", bound=type)

Function = Callable[..., Any]


class DLDeviceType(IntEnum):
    kDLCPU = DEVICE_TYPES["cpu"]
    kDLCUDA = DEVICE_TYPES["cuda"]
    kDLOpenCL = DEVICE_TYPES["opencl"]
    kDLVulkan = DEVICE_TYPES["vulkan"]
    kDLMetal = DEVICE_TYPES["metal"]
    kDLROCM = DEVICE_TYPES["rocm"]


def from_dlpack(source: Any, **requirements: Any) -> Tensor:
    return tensor.from_dlpack(source)


def register_object(type_key: str | None = None) -> Callable[[_Class], _Class]:
    """Leaves the class as it is, since no library in C++ can hand out objects of its key."""
    return lambda cls: cls


def init_ffi_api(namespace: str, target_module_name: str | None = None) -> None:
    """Give a module each function that is registered as `namespace.name`, under `name`."""

    def find(name: str) -> Any:
        if function := get_global_func(f"{namespace}.{name}", allow_missing=True):
            return function
        raise AttributeError(
            f"no function is registered as '{namespace}.{name}', and Treadle cannot call those of "
            "a library in C++"
        )

    vars(sys.modules[target_module_name or namespace])["__getattr__"] = find


__path__: list[str] = []
