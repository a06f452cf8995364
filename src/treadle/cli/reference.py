"""The comparison with ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from treadle.errors import BadValueError, Error, UnsupportedError
from treadle.runtime.artifact import is_artifact
from treadle.tuning.comparison import difference


def differences(
    path: Path, feed: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """For each output, how far it is from ONNX Runtime's."""
    if path.suffix.lower() in (".py", ".pt2") or is_artifact(path):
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
