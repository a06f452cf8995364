"""ONNX models as Relax functions."""

from treadle.frontend.onnx.graph import from_onnx
from treadle.frontend.onnx.reading import read_model

__all__ = ["from_onnx", "read_model"]
