"""`tvm.relax.frontend.onnx`."""

from treadle.frontend.onnx import from_onnx
