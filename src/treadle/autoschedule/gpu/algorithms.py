"""Chooses the layout of a convolution's weights, fused attention, and joins in stages."""

from __future__ import annotations

from functools import partial

from treadle.algorithms.layouts import operator_names
from treadle.autoschedule.gpu.attention import QUERIES, THREADS, BlockAttention, keys_at_once
from treadle.ir.transform import Pass
from treadle.kernels.definition import known
from treadle.passes.peephole import Graph, dtype_of, extents, peephole_pass
from treadle.relax import op
from treadle.relax.expr import Call, Expr, Tuple, TupleGetItem
from treadle.relax.op.definition import operator_of
from treadle.relax.op.nn.convolution import Convolving
from treadle.relax.op.nn.scaled_attention import Attention
from treadle.relax.struct_info import TupleStructInfo
from treadle.target import Gpu, Target
from treadle.te.topi.nn.scaled_attention import attention_shape
from treadle.te.topi.nn.window import SPATIAL


def ChooseAlgorithms(gpu: Gpu) -> Pass:
    convolutions = [(name, _convolution) for name in operator_names(Convolving)]
    attentions = [(name, partial(_attention, gpu)) for name in operator_names(Attention)]
    joins = [(name, partial(_join, gpu.max_inputs)) for name in ("concat", "stack")]
    return peephole_pass("ChooseAlgorithms", convolutions, attentions, joins)


def _convolution(graph: Graph, call: Call) -> Expr | None:
    """With the channels last, the weights are a matrix whose rows follow a patch's elements."""
    conv, (data, weight) = operator_of(call), call.args
    assert isinstance(conv, Convolving)
    given, wanted = conv["kernel_layout"], f"{SPATIAL[conv.rank]}IO"
    if not conv["data_layout"].endswith("C") or given == wanted or len(given) != len(wanted):
        return None
    permuted = op.permute_dims(weight, [given.index(name) for name in wanted])
    return conv.replace(kernel_layout=wanted)(data, permuted)


def _attention(gpu: Gpu, graph: Graph, call: Call) -> Expr | None:
    query, _, value, *_ = shapes = list(map(extents, call.args))
    queries, depth, features = map(known, (query[1], query[3], value[3]))
    if attention_shape(*shapes)[1] or not (depth and features) or dtype_of(call).bits > 32:
        return None
    if (queries is not None and queries < QUERIES // 4) or gpu.max_threads < THREADS:
        return None
    vdevice = getattr(call.struct_info, "vdevice", None)
    if vdevice is not None and Gpu.of(Target(vdevice.target)) is None:
        return None
    plain, keys = operator_of(call), keys_at_once(depth, features, gpu.shared_bytes)
    assert isinstance(plain, Attention)
    return None if keys is None else BlockAttention(plain, keys)(*call.args)


def _join(most: int, graph: Graph, call: Call) -> Expr | None:
    """More tensors than a kernel can take are joined in groups first."""
    join, [tensors] = operator_of(call), call.args
    assert join is not None
    assert isinstance(tensors.struct_info, TupleStructInfo)
    if (count := len(tensors.struct_info.fields)) <= most:
        return None
    parts = [TupleGetItem(tensors, n) for n in range(count)]
    return op.concat(
        [join(Tuple(parts[n : n + most])) for n in range(0, count, most)], join["axis"]
    )
