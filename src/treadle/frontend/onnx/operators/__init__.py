"""The converters of ONNX's operators. Importing this package registers them."""

from treadle.frontend.onnx.operators import elementwise, indexing, reductions, shapes, windows

__all__ = ["elementwise", "indexing", "reductions", "shapes", "windows"]
