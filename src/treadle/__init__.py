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
    from treadle.integrations.onnxruntime.binding import IOBinding
    from treadle.integrations.onnxruntime.description import ModelMetadata, NodeArg
    from treadle.integrations.onnxruntime.environment import (
        disable_telemetry_events,
        enable_telemetry_events,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_global_thread_pool_sizes,
        set_seed,
    )
    from treadle.integrations.onnxruntime.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from treadle.integrations.onnxruntime.providers import (
        get_all_providers,
        get_available_providers,
        get_device,
    )
    from treadle.integrations.onnxruntime.replacement import replace_onnxruntime
    from treadle.integrations.onnxruntime.session import InferenceSession
    from treadle.integrations.onnxruntime.values import OrtValue
    from treadle.language import LanguageModel
    from treadle.loading import load
    from treadle.runtime.model import Model
    from treadle.runtime.threads import set_num_threads

__version__ = "0.1.0"
__all__ = [
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "LanguageModel",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "compile",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "export_library",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load",
    "onnx_backend",
    "preload_dlls",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_num_threads",
    "set_seed",
]

_NAMES = {
    "backend.library": "export_library",
    "driver.model": "compile",
    "integrations.onnxruntime.binding": "IOBinding",
    "integrations.onnxruntime.description": "ModelMetadata NodeArg",
    "integrations.onnxruntime.environment": """disable_telemetry_events enable_telemetry_events
        preload_dlls set_default_logger_severity set_default_logger_verbosity
        set_global_thread_pool_sizes set_seed""",
    "integrations.onnxruntime.options": """ExecutionMode ExecutionOrder GraphOptimizationLevel
        RunOptions SessionOptions""",
    "integrations.onnxruntime.providers": "get_all_providers get_available_providers get_device",
    "integrations.onnxruntime.replacement": "replace_onnxruntime",
    "integrations.onnxruntime.session": "InferenceSession",
    "integrations.onnxruntime.values": "OrtValue",
    "language": "LanguageModel",
    "loading": "load",
    "runtime.model": "Model",
    "runtime.threads": "set_num_threads",
}
_HOMES = {name: f"treadle.{home}" for home, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return import_module("treadle.onnx_backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
