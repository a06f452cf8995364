"""The operators of ONNX Runtime's own that its optimiser, quantiser and model builder write."""

from treadle.frontend.onnx.operators.microsoft import decoders, encoders, quantized

__all__ = ["decoders", "encoders", "quantized"]
