"""The two parts of the `onnx` package that the importer needs: its messages and its schemas.

`import onnx` brings in ml_dtypes, which takes as long to load as all of the compiler. These parts
need none of that, so they are loaded ahead of their package. If that is imported later, it is
handed the same two modules, and is then as it always is.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _Ahead(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._waiting: dict[str, ModuleType] = {}

    def load(self, name: str) -> ModuleType:
        package = None if "onnx" in sys.modules else find_spec("onnx")
        spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            return import_module(name)
        module = self._waiting[name] = module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules.pop(name, None)  # or the package would never get it as an attribute
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        return module

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._waiting else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._waiting.pop(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has run already."""


_ahead = _Ahead()

if TYPE_CHECKING:
    import onnx as messages
else:
    messages = _ahead.load("onnx.onnx_ml_pb2")
native: Any = _ahead.load("onnx.onnx_cpp2py_export")

__all__ = ["messages", "native"]
