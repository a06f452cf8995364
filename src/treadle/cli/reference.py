"""The comparison with ONNX Runtime."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from treadle.errors import BadValueError, Error, UnsupportedError
from treadle.runtime.artifact import is_artifact


def differences(
    path: Path, feed: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """For each output, how far it is from ONNX Runtime's."""
    if path.suffix.lower() == ".py" or is_artifact(path):
        raise BadValueError(f"--check needs an ONNX model, not {path}")
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError("--check needs ONNX Runtime: pip install 'treadle[check]'") from None
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        expected = session.run(list(results), dict(feed))
    except Exception as error:  # its error classes have no other base
        raise Error(f"ONNX Runtime cannot run {path}: {error}") from None
    return {name: difference(results[name], e) for name, e in zip(results, expected, strict=True)}


def difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, over the largest finite magnitude of `expected`.

    Shapes, dtypes, integers, NaNs and infinities must match exactly, or the result is infinite.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if expected.dtype.kind in "biu":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    scale = np.abs(expected[finite]).max(initial=0) or 1.0
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / scale)
