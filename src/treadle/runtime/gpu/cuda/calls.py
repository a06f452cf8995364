"""Calls CUDA's driver, and turns each status into an error that says what to do."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as api

from treadle.errors import Error

__all__ = ["STREAM", "Status", "api", "call", "failure"]

Status = api.CUresult

STREAM = 1
"""The legacy default stream, by its handle, which is also DLPack's number for it.

All of Treadle's work goes there. So does PyTorch's unless it is told otherwise, and the two then
keep their order with no event between them.
"""

_SPOILT = (
    "a kernel has failed, and the process cannot use the GPU again: compile with the option "
    "tir.instrument_bound_checkers to find the access"
)
_ADVICE = {
    Status.CUDA_ERROR_NO_DEVICE: "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    Status.CUDA_ERROR_STUB_LIBRARY: "take the toolkit's folder of stubs out of LD_LIBRARY_PATH",
    Status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: "if the driver was just updated, restart the machine",
    Status.CUDA_ERROR_NOT_INITIALIZED: "if this process was forked, use multiprocessing's 'spawn'",
    Status.CUDA_ERROR_OUT_OF_MEMORY: "drop the tensors and models that are no longer needed",
    Status.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: "bind fewer threads to a block",
    Status.CUDA_ERROR_ILLEGAL_ADDRESS: _SPOILT,
    Status.CUDA_ERROR_MISALIGNED_ADDRESS: _SPOILT,
    Status.CUDA_ERROR_LAUNCH_FAILED: _SPOILT,
}


def call(function: Any, *args: Any) -> Any:
    """The function's result, if it has one, or a list of its results."""
    status, *results = function(*args)
    if status:
        raise failure(function.__name__, status)
    return results[0] if len(results) == 1 else results


def failure(what: str, status: Any) -> Error:
    advice = f": {_ADVICE[status]}" if status in _ADVICE else ""
    return Error(f"{what} failed with {status.name}{advice}")
