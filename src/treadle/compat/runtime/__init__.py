"""`tvm.runtime`."""

from collections.abc import Callable as PackedFunc
from functools import partial
from typing import Any

from treadle.dtype import DataType
from treadle.dtype import TypeCode as DataTypeCode
from treadle.ir.containers import freeze
from treadle.ir.node import Node as Object
from treadle.runtime.device import Device, cpu, device
from treadle.runtime.registry import ShapeTuple
from treadle.runtime.tensor import Tensor, empty, from_dlpack, tensor
from treadle.runtime.threads import num_threads
from treadle.tir.expr import literal as const

from .._modules import lazy

String = str
cuda, metal, opencl = partial(device, "cuda"), partial(device, "metal"), partial(device, "opencl")
rocm, vulkan = partial(device, "rocm"), partial(device, "vulkan")


def convert(value: Any) -> Any:
    """A list or a dict as nodes hold it. Anything else is already a value of the IR."""
    return freeze(value)


__getattr__ = lazy(
    __name__,
    VirtualMachine="treadle.runtime.machine:VirtualMachine",
    Executable="tvm.driver:Executable",
    Module="treadle.runtime.module:Module",
    load_module="treadle.runtime.module:load_module",
    BenchmarkResult="treadle.runtime.timing:BenchmarkResult",
)
