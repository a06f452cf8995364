"""`tvm.ffi`, which is also `tvm_ffi` where that is not installed: the names that programs use."""

import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn, TypeVar

from treadle.dtype import DataType as dtype
from treadle.errors import UnsupportedError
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
    """The class can be imported. Its objects would be those of a library in C++."""

    def construct(self: object, *arguments: Any) -> NoReturn:
        raise UnsupportedError(f"{type_key} is a class of C++, whose objects Treadle cannot make")

    def register(cls: _Class) -> _Class:
        cls.__init_handle_by_constructor__ = construct  # type: ignore[attr-defined]
        return cls

    return register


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
