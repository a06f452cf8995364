"""How the names of the `tvm` tree resolve: on first use, under a second name, or to a refusal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NoReturn

from treadle.errors import UnsupportedError

ALIASES: dict[str, str] = {}
"""Second names of modules. What lies under such a name lies under the first name too."""

RENAMED = {
    "SBlock": "Block",
    "SBlockRealize": "BlockRealize",
    "SBlockRV": "BlockRV",
    "SBlockScope": "BlockScope",
    "get_sblock_access_region": "get_block_access_region",
    "get_sblock_read_write_region": "get_block_read_write_region",
}
"""Names of TVM 0.24 and 0.25 for things that did not change. Each lives beside its old name."""

LEFT_OUT = (
    "tvm.contrib.cblas",
    "tvm.contrib.cc",
    "tvm.contrib.coreml_runtime",
    "tvm.contrib.cublas",
    "tvm.contrib.cublaslt",
    "tvm.contrib.cudnn",
    "tvm.contrib.cutlass",
    "tvm.contrib.dnnl",
    "tvm.contrib.emcc",
    "tvm.contrib.hexagon",
    "tvm.contrib.hipblas",
    "tvm.contrib.miopen",
    "tvm.contrib.mkl",
    "tvm.contrib.mps",
    "tvm.contrib.mrvl",
    "tvm.contrib.msc",
    "tvm.contrib.ndk",
    "tvm.contrib.nnpack",
    "tvm.contrib.nvcc",
    "tvm.contrib.popen_pool",
    "tvm.contrib.rocblas",
    "tvm.contrib.rocm",
    "tvm.contrib.spirv",
    "tvm.contrib.tflite_runtime",
    "tvm.contrib.thrust",
    "tvm.contrib.tvmjs",
    "tvm.contrib.xcode",
    "tvm.exec",
    "tvm.meta_schedule",
    "tvm.relax.backend",
    "tvm.relax.frontend.nn.llm",
    "tvm.relax.frontend.stablehlo",
    "tvm.relax.testing.runtime_builtin",
    "tvm.relax.testing.transform",
    "tvm.rpc",
    "tvm.tir.tensor_intrin.cuda",
    "tvm.tir.tensor_intrin.metal",
    "tvm.tir.tensor_intrin.riscv_cpu",
    "tvm.topi.cpp",
    "tvm.topi.gpu",
    "tvm.topi.testing",
)
"""Modules that import, with all under them, and refuse to be used, unless they have a file."""


def lazy(package: str, parts: str = "", **names: str) -> Callable[[str], Any]:
    """Return the `__getattr__` of a package whose sub-modules load on first use.

    `parts` lists sub-modules of TVM's that are this package itself here, as `tvm.ir.base` is
    `tvm.ir`. `names` gives attributes that load on first use, each as "module:attribute".
    """
    for part in parts.split():
        ALIASES[f"{package}.{part}"] = package
        # Were it imported later, Python would bind the module over a function of its name.
        sys.modules[f"{package}.{part}"] = sys.modules[package]

    def find(name: str) -> Any:
        if name in names:
            setattr(sys.modules[package], name, resolve_name(names[name]))
            return getattr(sys.modules[package], name)
        if name in parts.split():
            return sys.modules[package]
        if name in RENAMED:
            return getattr(sys.modules[package], RENAMED[name])
        is_package = "__path__" in vars(sys.modules[package])
        if is_package and name.isidentifier() and name[0] != "_" and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


class _LeftOut(ModuleType):
    """A module that Treadle does not have, or any name in one."""

    def __getattr__(self, name: str) -> _LeftOut:
        if name.startswith("_"):
            raise AttributeError(name)
        return _LeftOut(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{self.__name__} is a part of TVM that Treadle leaves out")

    __getitem__ = __mro_entries__ = __call__


def left_out(package: str, names: str) -> dict[str, Any]:
    """Stand-ins for these names of a package, each of which refuses to be used."""
    return {name: _LeftOut(f"{package}.{name}") for name in names.split()}


def or_left_out(package: str) -> Callable[[str], Any]:
    """Return the `__getattr__` of a module of which Treadle has only what the file defines."""
    return _LeftOut(package).__getattr__


def _is_under(name: str, package: str) -> bool:
    return name == package or name.startswith(package + ".")


def _first_name(name: str) -> str | None:
    for alias in sorted(ALIASES, key=len, reverse=True):
        if _is_under(name, alias):
            return ALIASES[alias] + name.removeprefix(alias)
    return None


class Finder:
    """The import hook for a package's modules in `ALIASES` and `LEFT_OUT`, which have no file."""

    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_under(name, self._package):
            return None
        first = _first_name(name)
        is_left_out = any(_is_under(name, left) for left in LEFT_OUT)
        exists = find_spec(first) if first else is_left_out and not PathFinder.find_spec(name, path)
        return ModuleSpec(name, self, is_package=True) if exists else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if _first_name(spec.name) else _LeftOut(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if first := _first_name(module.__name__):
            sys.modules[module.__name__] = import_module(first)
