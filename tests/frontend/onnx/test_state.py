"""Outputs that are tied to inputs, against ONNX Runtime fed by hand."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import treadle
from treadle.driver.pipeline import legalize_passes
from treadle.driver.sources import import_source
from treadle.ir.transform import Sequential
from treadle.passes.tying import with_state
from treadle.relax.effects import inplace_indices

RANDOM = np.random.default_rng(0)


def parsed(text):
    versions = 'ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<{versions}> main {text}")


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def follow(source, ties, first, feeds, state="auto", **options):
    """Yields the model, and what ONNX Runtime holds, after each call has given the same."""
    model = treadle.compile(source, state=state, **options)
    session, held = onnxruntime.InferenceSession(source.SerializeToString()), dict(first)
    for feed in feeds:
        names = [output.name for output in session.get_outputs()]
        expected = dict(zip(names, session.run(None, feed | held), strict=True))
        held = {name: expected.pop(output) for output, name in ties.items()}
        results = model.run(feed)
        assert list(results) == list(expected)
        for name, result in results.items():
            tolerance = 2e-5 if result.itemsize == 4 else 4e-3
            np.testing.assert_allclose(result, expected[name], tolerance, tolerance)
        yield model, held


def readers_of_state(source):
    """The kernels that take a tensor of the state, before or after it is written."""
    mod = with_state(import_source(source, {}), "auto")
    main = Sequential(legalize_passes("cpu"))(mod)["main"]
    held, names = {param for param in main.params if "past" in param.name_hint}, []
    for binding in main.body.bindings:
        call = binding.value
        if "call_tir" in str(getattr(call, "op", "")) and held & set(call.args[1].fields):
            names.append(call.args[0].name_hint.rstrip("0123456789"))
            held |= {binding.var} if inplace_indices(call) else set()
    return names


TIES = {"present_k": "past_k", "present_v": "past_v"}
SPELLED_OUT = """(float[b, 6, n, 20] q, float[b, 2, n, 20] k, float[b, 2, n, 20] v,
        float[b, 2, p, 20] past_k, float[b, 2, p, 20] past_v)
        => (float[] y, float[] present_k, float[] present_v) {
    present_k = Concat<axis = -2>(past_k, k)
    present_v = Concat<axis = 2>(past_v, v)
    two = Constant<value_ints = [2]>()
    copies = Constant<value_ints = [1, 1, 3, 1, 1]>()
    heads = Constant<value_ints = [0, 6, -1, 20]>()
    k5 = Unsqueeze(present_k, two)  v5 = Unsqueeze(present_v, two)
    k3 = Expand(k5, copies)  v3 = Expand(v5, copies)
    keys = Reshape(k3, heads)  values = Reshape(v3, heads)
    columns = Transpose<perm = [0, 1, 3, 2]>(keys)
    scores = MatMul(q, columns)
    weights = Softmax(scores)
    y = MatMul(weights, values)
}"""
OPERATOR = """(TYPE[b, 6, n, 20] q, TYPE[b, 2, n, 20] k, TYPE[b, 2, n, 20] v,
        TYPE[b, 2, p, 20] past_k, TYPE[c, 2, r, d] past_v)
        => (TYPE[] y, TYPE[] present_k, TYPE[] present_v) {
    y, present_k, present_v = Attention<is_causal = 1>(q, k, v, "", past_k, past_v)
}"""


@pytest.mark.parametrize(
    ("text", "dtype", "target"),
    [
        (SPELLED_OUT, "float32", "cpu"),
        (OPERATOR.replace("TYPE", "float16"), "float16", "llvm -mcpu=generic"),
    ],
    ids=["spelled out", "operator"],
)
def test_a_cache_grows_and_is_never_copied(text, dtype, target):
    def step(n):
        shapes = {"q": 6, "k": 2, "v": 2}.items()
        return {name: (floats(2, heads, n, 20) / 2).astype(dtype) for name, heads in shapes}

    first = dict.fromkeys(TIES.values(), np.zeros((2, 2, 0, 20), dtype))
    feeds = map(step, [3, 1, 1, 70, 2, 600, 1])
    for model, held in follow(parsed(text), TIES, first, feeds, target=target):
        np.testing.assert_equal(dict(model.state), held)
    assert readers_of_state(parsed(text)) == ["overwrite", "overwrite", "cached_attention"]


def test_grouped_query_attention_keeps_a_length_for_each_sequence():
    source = parsed("""(float[b, n, 64] q, float[b, n, 32] k, float[b, n, 32] v, int32[b] lasts,
            int32 total, float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v)
            => (float[] y, float[] present_k, float[] present_v) {
        y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, local_window_size = 70>
            (q, k, v, past_k, past_v, lasts, total)
    }""")

    def step(n, *totals):
        tensors = {name: floats(2, n, width) for name, width in [("q", 64), ("k", 32), ("v", 32)]}
        return tensors | {"lasts": np.int32(totals) - 1, "total": np.array(max(totals), np.int32)}

    first = dict.fromkeys(TIES.values(), np.zeros((2, 2, 0, 16), "f"))
    feeds = step(80, 80, 80), step(1, 81, 31), step(1, 82, 32), step(1, 83, 33)
    for model, held in follow(source, TIES, first, feeds):
        np.testing.assert_equal(model.state["past_k"][0], held["past_k"][0])
    assert readers_of_state(source) == ["overwrite", "overwrite", "cached_attention"]


def test_a_static_cache_is_scattered_into():
    source = parsed("""(float[2, 4, n, 8] q, float[2, 2, n, 8] k, int64[2] at, bool[n, 9] mask,
            float[2, 2, 9, 8] past_k) => (float[] y, float[] present_k) {
        present_k = TensorScatter<mode = "circular">(past_k, k, at)
        y = Attention(q, present_k, present_k, mask)
    }""")
    feeds = [
        {"q": floats(2, 4, n, 8), "k": floats(2, 2, n, 8), "at": np.int64(at)}
        | {"mask": np.tri(n, 9, 3, bool)}
        for n, at in [(3, [0, 1]), (1, [3, 4]), (4, [4, 7])]
    ]
    first = {"past_k": np.zeros((2, 2, 9, 8), "f")}
    for model, held in follow(source, {"present_k": "past_k"}, first, feeds):
        np.testing.assert_equal(dict(model.state), held)
    assert readers_of_state(source) == ["overwrite", "cached_attention"]


RECURRENT = """(float[?, 3] x, float[2, ?, 3] state, float[p, 3] window)
        => (float[] y, float[] stateN, float[] window_out) {
    stateN = Add(state, x)
    y = Mul(state, x)
    all = Concat<axis = 0>(window, x)
    from = Constant<value_ints = [-5]>()
    to = Constant<value_ints = [1000]>()
    window_out = Slice(all, from, to)
}"""


def test_other_outputs_are_passed_back():
    ties = {"stateN": "state", "window_out": "window"}
    first = {"state": np.zeros((2, 2, 3), "f"), "window": np.zeros((0, 3), "f")}
    feeds = ({"x": floats(2, 3)} for _ in range(4))
    for model, held in follow(parsed(RECURRENT), ties, first, feeds):
        np.testing.assert_equal(dict(model.state), held)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nothing*": "state*"}, "no output 'nothing"),
        ({"stateN": "other"}, "no input 'other'"),
        ({"state*": "state"}, "as many"),
        ({"stateN": "state", "y": "state"}, "tied twice"),
        ({"stateN": "x"}, "cannot tie 'stateN' to 'x'"),
        ({}, "no output of the model is tied"),
        (True, "a dict"),
    ],
)
def test_a_wrong_tie_is_refused(state, message):
    with pytest.raises(treadle.Error, match=message):
        treadle.compile(parsed(RECURRENT), state=state)
