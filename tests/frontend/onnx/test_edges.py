"""The edge values of attributes and masks, as ONNX Runtime takes them."""

import inspect

import numpy as np
import pytest
from onnx import AttributeProto, defs, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import treadle
from treadle.frontend.onnx.registry import CONVERTERS, MICROSOFT

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def case(op_type, *inputs, domain=MICROSOFT, **options):
    return pytest.param(op_type, inputs, {"domain": domain, **options}, id=op_type)


def multi_head(mask, queries=3, **options):
    inputs = floats(2, queries, 8), *floats(2, 2, 3, 8), None, mask and np.int32(mask)
    return case("MultiHeadAttention", *inputs, *[None] * 5, num_heads=2, **options)


def projected(mask, **options):
    inputs = floats(2, 3, 4), floats(4, 12), floats(12), mask and np.int32(mask)
    return case("Attention", *inputs, num_heads=2, **options)


def grouped(length, held, totals, *rest, **options):
    new, past = floats(2, 2, length, 16), floats(2, 2, 1, held, 16)
    inputs = floats(2, length, 32), *new, *past, np.int32(totals) - 1, np.int32(max(totals)), *rest
    return case("GroupQueryAttention", *inputs, num_heads=2, kv_num_heads=1, outputs=3, **options)


def standard(queries, keys, past=0, lengths=None, mask=None, **options):
    caches = floats(2, 2, 1, past, 4) if past else [None] * 2
    inputs = floats(2, 2, queries, 4), *floats(2, 2, 1, keys, 4), mask, *caches, lengths
    return case("Attention", *inputs, domain="", opset=24, outputs=3 if past else 1, **options)


ANGLES = floats(2, 6, 8)
IDS = np.int32([[0, 1, 2], [2, 2, 1]])
EMBEDDINGS = IDS, None, *floats(2, 3, 4), None, *floats(2, 4)
NANS, ONES = np.full((2, 2), np.nan, np.float32), np.ones((2, 2), np.float32)
CASES = [
    multi_head([[1, -1, 2], [0, 1, -5]]),
    multi_head(RANDOM.integers(-1, 3, (2, 3, 3)).tolist(), mask_filter_value=-2.0),
    multi_head([-1, 7], mask_filter_value=-2.0),
    multi_head([3, 2, 0, 3, 6, 0, 3, 6]),
    multi_head(None, unidirectional=2),
    multi_head(None, queries=1, unidirectional=1),
    projected([[1, -1, 2], [0, 1, -5]]),
    projected([3, 2, 1, -1]),
    projected([[0], [1]]),
    projected(None, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=32),
    grouped(3, 0, [3, 3], local_window_size=0),
    grouped(1, 4, [5, 3], local_window_size=-2, softcap=-1.0),
    grouped(4, 0, [4, 2], *[None] * 10, qk_output=0, kv_cache_bit_width=0, k_quant_type="NONE"),
    grouped(4, 0, [4, 1], local_window_size=2),
    grouped(4, 0, [4, 2], causal=0),
    grouped(20, 0, [20, 9], local_window_size=5),
    grouped(3, 0, [3, 3], *ANGLES, do_rotary=2),
    grouped(3, 0, [3, 3], *ANGLES, do_rotary=1, rotary_interleaved=2),
    grouped(1, 8, [5, 3], None, None, None, floats(2, 1, 1, 5)),
    grouped(2, 0, [2, 2], None, None, None, np.full((1, 2, 2, 2), -np.inf, np.float32)),
    case("EmbedLayerNormalization", *EMBEDDINGS, np.int32([[1, 2, -1], [0, 1, 1]]), outputs=2),
    standard(2, 4, past=3, is_causal=1),
    standard(4, 2, past=3, is_causal=1),
    standard(3, 3, past=2, mask=floats(3, 5), is_causal=1),
    standard(2, 5, lengths=np.int64([5, 3]), mask=floats(2, 1, 2, 5)),
    case("Gemm", NANS, ONES, ONES, alpha=0.0, domain=""),
    case("Gemm", ONES, ONES, NANS, beta=0.0, domain=""),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_case(op_type, inputs, options, single_node, assert_matches):
    assert_matches(*single_node(op_type, inputs, **options))


def test_a_negative_id_is_refused(single_node):
    model, feed = single_node("EmbedLayerNormalization", [-IDS, *EMBEDDINGS[1:]], domain=MICROSOFT)
    with pytest.raises(treadle.Error, match="-1"):
        treadle.compile(model, cache=False).run(feed)


def test_a_length_beyond_the_keys_is_refused(single_node):
    inputs = *floats(3, 1, 1, 2, 4), None, None, None, np.int64([3])
    model, feed = single_node("Attention", inputs, opset=24, is_causal=1)
    with pytest.raises(treadle.Error, match="3"):
        treadle.compile(model, cache=False).run(feed)


@pytest.mark.skipif(defs.onnx_opset_version() < 29, reason="later operators would seem contrib")
def test_each_attribute_of_a_contrib_operator_may_be_at_its_default():
    """Where the schema has no default, the converter's own must be allowed."""
    schemas = {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
    contrib = {key: found[1] for key, found in CONVERTERS.items() if not defs.has(*key[::-1])}
    assert len(contrib) > 20
    for key, converter in contrib.items():
        for name, attribute in schemas[key].attributes.items():
            assert name in converter.signature.parameters, (key, name)
            value = converter.signature.parameters[name].default
            assert attribute.required or value is not inspect.Parameter.empty, (key, name)
            if (default := AttributeProto.FromString(attribute._default_value)).type:
                value = helper.get_attribute_value(default)
                value = value.decode() if isinstance(value, bytes) else value
            assert attribute.required or value in converter.choices.get(name, [value]), (key, name)
