"""What a session does with its options, which may be Treadle's or ONNX Runtime's own."""

from __future__ import annotations

import sys
from typing import Any

from treadle.errors import BadTypeError, Error, UnsupportedError
from treadle.integrations.onnxruntime.description import Description
from treadle.integrations.onnxruntime.options import RunOptions, SessionOptions
from treadle.integrations.onnxruntime.probing import probe_session_options, refuse_adapters
from treadle.integrations.onnxruntime.settings import Overrides
from treadle.runtime.threads import MAX_THREADS

_FLUSH_DENORMALS = "session.set_denormal_as_zero"


def check_session_options(options: Any) -> None:
    _require(options, SessionOptions)
    try:
        flushes_denormals = options.get_session_config_entry(_FLUSH_DENORMALS) == "1"
    except RuntimeError:  # which is how both kinds say that there is no such entry
        return
    if flushes_denormals:
        raise UnsupportedError(f"Treadle keeps denormal numbers: leave out {_FLUSH_DENORMALS}")


def threads_of(options: Any) -> int | None:
    """None for those of the process."""
    if not hasattr(threads := options.intra_op_num_threads, "__index__"):
        raise BadTypeError(f"the number of threads is an integer, not {type(threads).__name__}")
    return min(int(threads), MAX_THREADS) if threads > 0 else None


def overrides_of(options: Any, model: Description) -> Overrides:
    if isinstance(options, SessionOptions):
        return options._overrides(model)
    return probe_session_options(options, model)


def check_run_options(options: Any) -> None:
    _require(options, RunOptions)
    if options.terminate:
        raise Error("the run options say to terminate")
    if not isinstance(options, RunOptions):
        refuse_adapters(options)


def _require(options: object, ours: type) -> None:
    theirs = getattr(sys.modules.get("onnxruntime"), ours.__name__, ours)
    if not isinstance(options, (ours, theirs)):
        raise BadTypeError(f"expected {ours.__name__} or None, not {type(options).__name__}")
