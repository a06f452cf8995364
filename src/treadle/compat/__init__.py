"""TVM 0.23's module tree. It runs as the package `tvm`, and holds only names and adapters."""

import sys

from treadle.dtype import DataType
from treadle.dtype import TypeCode as DataTypeCode
from treadle.errors import Error as TVMError
from treadle.ir.module import IRModule
from treadle.runtime.registry import get_global_func, register_global_func, remove_global_func

from ._modules import ALIASES, Finder, complete, lazy
from .runtime import Object, cpu, cuda, device, metal, opencl, rocm, vulkan

__version__ = "0.23.0"

sys.meta_path.insert(0, Finder("tvm"))
sys.meta_path.append(Finder("tvm_ffi"))  # last, so that an installed one is found first
ALIASES.update(
    {
        "tvm_ffi": "tvm.ffi",
        **{f"tvm.ffi.{part}": "tvm.ffi" for part in ("access_path", "container", "registry")},
        "tvm.runtime.object": "tvm.runtime",
        "tvm.base": "tvm.error",
        "tvm.container": "tvm.ir",
        "tvm.transform": "tvm.ir.transform",
        "tvm.instrument": "tvm.ir.instrument",
        # TVM 0.24 and 0.25 split `tir` in two.
        "tvm.tirx": "tvm.tir",
        "tvm.s_tir": "tvm.tir",
        "tvm.tir.dlight": "tvm.dlight",
        "tvm.tir.meta_schedule": "tvm.meta_schedule",
    }
)
__getattr__ = lazy(__name__, compile="tvm.driver:compile", build="tvm.driver:build")
complete(__name__)
complete(f"{__name__}.runtime")  # which was loaded before there was a finder
