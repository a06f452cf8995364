"""Attention over a cache of keys, as ONNX Runtime's model builder writes it."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import treadle

RANDOM = np.random.default_rng(0)


def decoder(inputs, attributes=""):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
        main (float[b, n, 64] q, float[b, n, 32] k, float[b, n, 32] v, int32[b] lasts, int32 total,
              float[b, 2, p, 16] old_k, float[b, 2, p, 16] old_v)
            => (float[] y, float[] new_k, float[] new_v) {{
            all = Concat<axis = 2>(q, k, v)
            [attend] y, new_k, new_v = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2 {attributes}>({inputs})
        }}""")
    for name in "cos", "sin":
        model.graph.initializer.append(numpy_helper.from_array(RANDOM.random((9, 8), "f"), name))
    return model


def step(length, held, totals):
    def floats(*shape):
        return RANDOM.standard_normal((len(totals), *shape), np.float32)

    return {
        "q": floats(length, 64),
        **{name: floats(length, 32) for name in "kv"},
        **{name: floats(2, held, 16) for name in ("old_k", "old_v")},
        "lasts": np.int32(totals) - 1,
        "total": np.array(max(totals), np.int32),
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["q, k, v, old_k, old_v, lasts, total", ", scale = 0.3"],
        ['all, "", "", old_k, old_v, lasts, total, cos, sin', ", do_rotary = 1"],
        ["q, k, v, old_k, old_v, lasts, total", ", local_window_size = 2"],
    ],
    ids=["plain", "packed-and-rotated", "windowed"],
)
def test_a_prompt_and_the_tokens_after_it(arguments, assert_matches):
    steps = step(4, 0, [4, 4]), step(1, 4, [5, 3]), step(3, 4, [7])
    assert_matches(decoder(*arguments), *steps)


def test_a_past_longer_than_the_cache_is_refused():
    model = treadle.compile(decoder("q, k, v, old_k, old_v, lasts, total"), cache=False)
    with pytest.raises(treadle.Error, match="attend"):
        model.run(step(1, 2, [7]))
