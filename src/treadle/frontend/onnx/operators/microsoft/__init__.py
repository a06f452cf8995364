"""The operators of ONNX Runtime's own that its optimiser, quantiser and model builder write."""

from treadle.frontend.onnx.operators.microsoft import blocks, decoders, encoders, quantized

__all__ = ["blocks", "decoders", "encoders", "quantized"]
