"""Treadle compiles deep-learning models to native code.

The names below load on first use, so that running a saved model imports no part of the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle.errors import Error

if TYPE_CHECKING:
    from treadle import onnx_backend
    from treadle.backend.library import export_library
    from treadle.driver.model import compile
    from treadle.integrations.onnx_session import InferenceSession
    from treadle.language import LanguageModel
    from treadle.loading import load
    from treadle.runtime.model import Model
    from treadle.runtime.threads import set_num_threads

__version__ = "0.1.0"
__all__ = [
    "Error",
    "InferenceSession",
    "LanguageModel",
    "Model",
    "compile",
    "export_library",
    "load",
    "onnx_backend",
    "set_num_threads",
]

_HOMES = {
    "compile": "treadle.driver.model",
    "export_library": "treadle.backend.library",
    "InferenceSession": "treadle.integrations.onnx_session",
    "LanguageModel": "treadle.language",
    "Model": "treadle.runtime.model",
    "load": "treadle.loading",
    "set_num_threads": "treadle.runtime.threads",
}


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return import_module("treadle.onnx_backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
