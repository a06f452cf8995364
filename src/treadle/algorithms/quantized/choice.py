"""Which of the quantised algorithms a product or a convolution gets."""

from __future__ import annotations

from treadle.algorithms.quantized.blocks import dequantizing_layer, rounding_layer
from treadle.algorithms.quantized.integer import integer_layer
from treadle.algorithms.quantized.layer import Layer
from treadle.algorithms.quantized.operands import Quantized
from treadle.dtype import FLOAT32
from treadle.passes.peephole import Graph, dtype_of
from treadle.relax import op
from treadle.relax.expr import Call, Expr
from treadle.target import Cpu


def quantized_layer(cpu: Cpu, graph: Graph, call: Call) -> Expr | None:
    dtypes = [dtype_of(x) for x in (call, *call.args)]
    if max(x.bits for x in dtypes) > 32 or (layer := Layer.of(graph, cpu, call)) is None:
        return None
    data = Quantized.of(graph, call.args[0])
    if exact := data and integer_layer(layer, data):
        return exact
    if (
        layer.is_depthwise
        or layer.weights.scale is None
        or not all(dtype.is_float for dtype in dtypes)
    ):
        return None
    real = rounding_layer(layer) or dequantizing_layer(layer)
    return real if dtype_of(call) is FLOAT32 else op.astype(real, dtype_of(call))
