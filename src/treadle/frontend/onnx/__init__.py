"""ONNX models as Relax functions."""

from treadle.frontend.onnx.files import read_model
from treadle.frontend.onnx.graph import from_file, from_onnx

__all__ = ["from_file", "from_onnx", "read_model"]
