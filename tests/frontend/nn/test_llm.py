"""`nn.llm`: the paged cache as a TVM program drives it, against whole sequences in float64."""

import subprocess
import sys

import numpy as np
import pytest
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import llama_rope
from tvm.relax.frontend.nn.llm.kv_cache import (
    PagedKVCache,
    RopeMode,
    TIRPagedKVCache,
    _attention_sequence_prefill,
)
from tvm.runtime import ShapeTuple

import treadle
import tvm
from tvm import relax

QUERIES, KEYS, DEPTH, LAYERS = 4, 2, 16, 2
FUSED = QUERIES + 2 * KEYS
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
SHORT, LONG = np.linspace(1, 2, 8).tolist(), np.linspace(2, 9, 8).tolist()
LONGROPE = {"rope_type": "longrope", "max_position_embeddings": 256, **ORIGINAL}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", **LLAMA3},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8, **ORIGINAL},
    "mscale": {"rope_type": "yarn", "factor": 4.0, "mscale": 2, "mscale_all_dim": 1, **ORIGINAL},
    "longrope": {**LONGROPE, "short_factor": SHORT, "long_factor": LONG},
}
CACHES = {
    "normal": {},
    "none": {"rope_mode": RopeMode.NONE},
    "inline": {"rope_mode": RopeMode.INLINE, "rope_scale": 0.5, "rotary_dim": 6},
    "gptj": {"rope_scaling": {"rope_type": "gptj"}, "rotary_dim": 8},
    "llama4": {"rope_scaling": {"rope_type": "llama4", **LLAMA3}},
    "factors": {"rope_scaling": LONGROPE, "rope_ext_factors": relax.const(LONG + SHORT)},
    "sliding": {"attn_kind": ["mha", "mha_sliding"], "rope_scale": 0.5},
    "other_heads": {"num_key_value_heads": 1},
    "other_dtype": {"dtype": "float16"},
    "one_layer": {"num_hidden_layers": 1, "layer_partition": relax.ShapeExpr([0, 1])},
    **{name: {"rope_scaling": scaling} for name, scaling in SCALINGS.items()},
}
CACHE = nn.spec.Object(PagedKVCache)


def call(name, *args):
    family = "attention_kv_cache" if name.startswith(("get", "empty", "enable")) else "kv_state"
    return tvm.get_global_func(f"vm.builtin.{family}_{name}")(*args)


def new_cache(batch=4, total=1000, chunk=400, **changes):
    sizes = {"num_attention_heads": QUERIES, "num_key_value_heads": KEYS}
    sizes |= {"num_hidden_layers": LAYERS, "qk_head_dim": DEPTH, "v_head_dim": DEPTH}
    rope = {"rope_mode": RopeMode.NORMAL, "rope_scale": 1, "rope_theta": 500, "rope_scaling": {}}
    rope |= {"rope_ext_factors": relax.PrimValue(0), "rotary_dim": DEPTH}
    rest = {"mla_original_qk_head_dim": 0, "mla_original_v_head_dim": 0, "attn_kind": "mha"}
    rest |= {"enable_disaggregation": False, "dtype": "float32", "target": "llvm"}
    rest |= {"max_batch_size": batch, "max_total_seq_len": total, "prefill_chunk_size": chunk}
    rest |= {"page_size": 16, "support_sliding_window": 0}
    rest |= {"layer_partition": relax.ShapeExpr([0, LAYERS])}
    return TIRPagedKVCache(**sizes | rope | rest | changes)


def exported(method, **arguments):
    module = nn.Module()
    module.main = method
    return module.export_tvm({"main": arguments})[0]


class Layer(nn.Module):
    define_subroutine = True

    def forward(self, qkv, cache, layer):
        return cache.attention_with_fused_qkv(layer, qkv, QUERIES, 0.3)


class Probe(nn.Module):
    """Its second layer gets the projection with the other sign."""

    def __init__(self):
        self.layer = Layer()
        for name, changes in CACHES.items():
            setattr(self, name, lambda b, t, c, changes=changes: new_cache(b, t, c, **changes))

    def attend(self, qkv, cache):
        return [self.layer.forward(x, cache, n) for n, x in enumerate([qkv, -qkv])]

    def outlined(self, qkv, cache):
        return [self.layer(x, cache, n) for n, x in enumerate([qkv, -qkv])]

    def one(self, qkv, cache, layer):
        return self.layer.forward(qkv, cache, layer)

    def positions(self, cache, count):
        return cache.get_query_positions(count)


@pytest.fixture(scope="module")
def vm():
    step = {"qkv": nn.spec.Tensor(["b", "s", FUSED, DEPTH], "float32"), "cache": CACHE}
    spec = {"attend": step, "outlined": step, "one": step | {"layer": int}}
    spec |= {"positions": {"cache": CACHE, "count": int}}
    spec |= {name: dict.fromkeys("btc", int) for name in CACHES}
    return relax.VirtualMachine(tvm.compile(Probe().export_tvm(spec)[0], "llvm"), tvm.cpu())


def made(vm, name="normal", limits=(4, 1000, 400), sequences=(0,)):
    cache = vm[name](*(ShapeTuple([limit]) for limit in limits))
    for sequence in sequences:
        call("add_sequence", cache, sequence)
    return cache


def draw(length, seed=0):
    return np.random.default_rng(seed).standard_normal((length, FUSED, DEPTH)).astype("float32")


def frequencies(width=DEPTH):
    return 500.0 ** (-np.arange(0, width, 2) / width)


def rotated(x, speeds, gain=1, is_interleaved=False):
    """Pairs of features are complex numbers."""
    x, count = x.astype(float), len(speeds)
    pairs = np.arange(2 * count).reshape(-1, 2)
    real, imaginary = pairs.T if is_interleaved else pairs.reshape(2, -1)
    turns = gain * np.exp(1j * np.arange(len(x))[:, None, None] * speeds)
    turned = (x[..., real] + 1j * x[..., imaginary]) * turns
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def attention(qkv, *rope, window=None):
    query, key, value = np.split(qkv, [QUERIES, QUERIES + KEYS], 1)
    query, key = (rotated(x, *(rope or [frequencies()])) for x in (query, key))
    key, value = (x.repeat(QUERIES // KEYS, 1) for x in (key, value))
    weights = np.tril(np.exp(0.3 * np.einsum("qhd,khd->hqk", query, key)))
    weights = np.triu(weights, 1 - (window or len(qkv)))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), value)


def check_step(function, cache, texts, counts, *rope, batch=1, reference=None):
    """Each sequence gets the last tokens of its text. `reference` takes a layer, an id and qkv."""
    reference = reference or (lambda layer, seq, qkv: attention(qkv, *rope))
    call("begin_forward", cache, ShapeTuple(counts), ShapeTuple(counts.values()))
    qkv = np.concatenate([texts[seq][-count:] for seq, count in counts.items()])
    results = function(qkv.reshape(batch, -1, FUSED, DEPTH), cache)
    call("end_forward", cache)
    for layer, (result, sign) in enumerate(zip(results, [1, -1], strict=True)):
        wanted = [reference(layer, seq, sign * texts[seq])[-n:] for seq, n in counts.items()]
        got = result.numpy().reshape(-1, QUERIES, DEPTH)
        np.testing.assert_allclose(got, np.concatenate(wanted), atol=2e-5)


@pytest.mark.parametrize("function", ["attend", "outlined"])
def test_sequences_that_fork_and_are_cut_back(vm, function):
    cache, texts = made(vm, sequences=[7, 2]), {7: draw(0), 2: draw(0)}

    def step(counts, batch=1):
        for seq, count in counts.items():
            texts[seq] = np.concatenate([texts[seq], draw(count, [seq, len(texts[seq]), count])])
        check_step(vm[function], cache, texts, counts, batch=batch)

    step({7: 70, 2: 5})
    for child, position in (3, -1), (4, 33), (5, 0):
        call("fork_sequence", cache, 7, child, position)
        texts[child] = texts[7][: None if position < 0 else position]
    step({3: 2, 7: 200, 4: 40, 5: 1})
    step({4: 1, 7: 1, 3: 1}, batch=3)
    call("popn", cache, 7, 250)
    texts[7] = texts[7][:-250]
    step({7: 9})
    call("remove_sequence", cache, 7)
    step({3: 2, 4: 2}, batch=2)
    assert call("get_total_sequence_length", cache) == 5 + 75 + 76 + 1
    assert not call("empty", cache)
    call("clear", cache)
    assert call("empty", cache)


def as_transformers_scales(name, length):
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = {"rope_theta": 500.0, **SCALINGS[name]}
    context = parameters.pop("max_position_embeddings", 256)
    config = transformers.LlamaConfig(
        head_dim=DEPTH, max_position_embeddings=context, rope_parameters=parameters
    )
    speeds, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)
    return speeds.numpy().astype(float), gain


@pytest.mark.parametrize("length", [64, 65])
@pytest.mark.parametrize("name", ["none", "inline", "gptj", "llama4", "factors", *SCALINGS])
def test_rotary_embeddings(vm, name, length):
    plain = {"none": [[]], "inline": [frequencies(6) / 2], "gptj": [frequencies(8), 1, True]}
    like = {"llama4": "llama3", "factors": "longrope"}.get(name, name)
    rope = plain.get(name) or [*as_transformers_scales(like, length), name == "llama4"]
    check_step(vm["attend"], made(vm, name), {0: draw(length)}, {0: length}, *rope)


@pytest.mark.parametrize("window", [1, 70])
def test_a_sliding_window_frees_the_pages_behind_it(vm, window):
    cache, text = made(vm, limits=(4, 300, 200), sequences=[0, 1]), draw(420)
    call("enable_sliding_window_for_seq", cache, 0, window, 0)

    def reference(layer, seq, qkv):
        return attention(qkv, window=None if seq == 1 else window)

    def step(counts, *ends):
        texts = {seq: text[:end] for seq, end in zip(counts, ends, strict=True)}
        check_step(vm["attend"], cache, texts, counts, reference=reference)

    step({1: 5, 0: 128}, 5, 128)
    step({0: 130, 1: 1}, 258, 6)
    step({0: 1}, 259)
    step({0: 150}, 409)
    call("popn", cache, 0, 9)
    call("fork_sequence", cache, 0, 2, -1)
    step({2: 1, 0: 20}, 401, 420)
    for name, *arguments in ["popn", 0, 200], ["enable_sliding_window_for_seq", 0, 200, 0]:
        with pytest.raises(treadle.Error, match="have left its sliding window"):
            call(name, cache, *arguments)


def test_only_sliding_layers_take_the_window_and_a_plain_rotation(vm):
    def reference(layer, seq, qkv):
        plain = 10000.0 ** (-np.arange(0, DEPTH, 2) / DEPTH)
        return attention(qkv, plain, window=20) if layer else attention(qkv, frequencies() / 2)

    cache, text = made(vm, "sliding"), draw(151)
    call("enable_sliding_window_for_seq", cache, 0, 20, 0)
    check_step(vm["attend"], cache, {0: text[:150]}, {0: 150}, reference=reference)
    check_step(vm["outlined"], cache, {0: text}, {0: 1}, reference=reference)


def test_attention_sinks_are_refused_once_they_matter(vm):
    cache = made(vm)
    call("enable_sliding_window_for_seq", cache, 0, 8, 4)
    check_step(vm["attend"], cache, {0: draw(8)}, {0: 8})
    with pytest.raises(treadle.Error, match="keeps no attention sinks"):
        call("begin_forward", cache, [0], [1])


def test_attention_with_no_cache():
    kernel = _attention_sequence_prefill(KEYS, QUERIES, DEPTH, "float32", "cuda", 1, 0.3)
    qkv = draw(21)
    operands = [x.copy() for x in np.split(qkv[None], [QUERIES, QUERIES + KEYS], 2)]
    result, lse = np.empty_like(operands[0]), np.empty((1, 21, QUERIES), "float32")
    tvm.compile(kernel, "llvm")(*operands, result, lse)
    np.testing.assert_allclose(result[0], attention(qkv, []), atol=1e-5)
    scores = 0.3 * qkv[:, QUERIES] @ qkv[-1, 0]
    np.testing.assert_allclose(lse[0, -1, 0], np.log2(np.exp(scores).sum()), rtol=1e-5)


def test_llama_rope():
    def method(qkv, total):
        return llama_rope(qkv, total, 500, 0.5, QUERIES, KEYS, {}, 12)

    mod = exported(method, qkv=nn.spec.Tensor([2, "s", FUSED, DEPTH], "float32"), total=int)
    texts = np.stack([draw(30, seed) for seed in (0, 1)])
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    got = np.concatenate([x.numpy() for x in main(texts[:, -7:], ShapeTuple([30]))], 2)
    for text in texts:
        text[:, :-KEYS] = rotated(text[:, :-KEYS], frequencies(12) / 2)
    np.testing.assert_allclose(got, texts[:, -7:], atol=1e-6)


def test_all_layers_share_one_call_of_python(vm):
    steps = [x.op for x in vm.executable.routine("attend").code if x.op in ("run", "call")]
    assert steps == ["run", "call", "run"]


def test_positions_and_a_symbolic_layer(vm):
    cache, text = made(vm, sequences=[0, 1]), draw(5)
    check_step(vm["attend"], cache, {1: text[:3]}, {1: 3})
    call("begin_forward", cache, ShapeTuple([1]), ShapeTuple([2]))
    assert vm["positions"](cache, ShapeTuple([2])).numpy().tolist() == [3, 4]
    with pytest.raises(treadle.Error, match="query_positions"):
        vm["positions"](cache, ShapeTuple([3]))
    got = vm["one"](-text[None, 3:], cache, ShapeTuple([1]))
    np.testing.assert_allclose(got.numpy()[0], attention(-text)[3:], atol=1e-5)
    with pytest.raises(treadle.Error, match="has no layer 2"):
        vm["one"](text[None, 3:], cache, ShapeTuple([2]))


def test_a_shared_prefix_counts_once_toward_the_limit(vm):
    cache = made(vm, limits=(4, 160, 400))
    check_step(vm["attend"], cache, {0: draw(128)}, {0: 128})
    call("fork_sequence", cache, 0, 1, -1)
    assert call("get_num_available_pages", cache) == 2
    with pytest.raises(treadle.Error, match=r"161 tokens .* max_total_seq_len of 160"):
        call("begin_forward", cache, ShapeTuple([0, 1]), ShapeTuple([17, 16]))
    check_step(vm["attend"], cache, dict.fromkeys([0, 1], draw(144)), {0: 16, 1: 16})
    assert call("get_num_available_pages", cache) == 0


def test_tokens_that_were_announced_and_never_computed_are_not_read(vm):
    cache, text = made(vm), draw(9)
    check_step(vm["attend"], cache, {0: text[:4]}, {0: 4})
    call("begin_forward", cache, [0], [2])
    vm["one"](text[None, 4:6], cache, ShapeTuple([0]))
    call("end_forward", cache)
    with pytest.raises(treadle.Error, match="no keys in layer 1 from position 4 on"):
        check_step(vm["attend"], cache, {0: text}, {0: 3})
    call("end_forward", cache)
    call("popn", cache, 0, 5)
    check_step(vm["attend"], cache, {0: text}, {0: 5})


IDLE_MISTAKES = {
    "has no sequence 9": ("begin_forward", [0, 9], [1, 1]),
    r"distinct sequences .* \[0, 0]": ("begin_forward", [0, 0], [1, 1]),
    r"positive count .* \[-1]": ("begin_forward", [0], [-1]),
    r"count .* \[0] and \[1, 1]": ("begin_forward", [0], [1, 1]),
    "is a ShapeTuple": ("begin_forward", 0, 1),
    "max_batch_size of 2": ("begin_forward", [0, 1, 2], [1, 1, 1]),
    "prefill_chunk_size of 8": ("begin_forward", [0, 1], [4, 5]),
    "no tree attention": ("begin_forward", [0], [2], [-1, 0]),
    "in no step": ("end_forward",),
    "has a sequence 1 already": ("fork_sequence", 0, 1, -1),
    "cannot be forked at 4": ("fork_sequence", 0, 5, 4),
    "cannot pop 4": ("popn", 0, 4),
    "cannot pop -1": ("popn", 0, -1),
    "missing a required argument": ("popn", 0),
    "is an integer": ("add_sequence", 1.5),
    "above its 4 sinks": ("enable_sliding_window_for_seq", 0, 4, 4),
    "must be positive": ("enable_sliding_window_for_seq", 0, 0, 0),
}


@pytest.mark.parametrize("message", IDLE_MISTAKES)
def test_a_mistake_changes_nothing(vm, message):
    cache, text = made(vm, limits=(2, 100, 8), sequences=[0, 1, 2]), draw(5)
    check_step(vm["attend"], cache, {0: text[:3]}, {0: 3})
    name, *arguments = IDLE_MISTAKES[message]
    with pytest.raises(treadle.Error, match=message):
        call(name, cache, *arguments)
    check_step(vm["attend"], cache, {0: text}, {0: 2})


def test_mistakes_around_a_step(vm):
    cache, qkv = made(vm), draw(3)[None]
    with pytest.raises(treadle.Error, match="call kv_state_begin_forward first"):
        vm["attend"](qkv, cache)
    with pytest.raises(treadle.Error, match="expected a paged key-value cache, not NoneType"):
        vm["attend"](qkv, None)
    call("begin_forward", cache, [0], [2])
    with pytest.raises(treadle.Error, match="announced 2 tokens, but attention got 3"):
        vm["attend"](qkv, cache)
    for name, *arguments in ["remove_sequence", 0], ["popn", 0, 1], ["begin_forward", [0], [1]]:
        with pytest.raises(treadle.Error, match="call kv_state_end_forward first"):
            call(name, cache, *arguments)
    others = {"other_heads": "1 key heads", "other_dtype": "float16", "one_layer": "no layer 1"}
    for name, message in others.items():
        call("begin_forward", other := made(vm, name), [0], [3])
        with pytest.raises(treadle.Error, match=message):
            vm["attend"](qkv, other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_kind": "mla"}, "attn_kind"),
        ({"attn_kind": ["mha_sliding"]}, "1 kinds for 2 layers"),
        ({"layer_partition": relax.ShapeExpr([0, 1, 2])}, "layer_partition"),
        ({"target": "cuda"}, "GPU"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"dtype": "int8"}, "not int8"),
        ({"rotary_dim": 18}, "rotary_dim"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "no rope_type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs 'low_freq_factor'"),
    ],
    ids=str,
)
def test_a_cache_that_cannot_be_made(changes, message):
    with pytest.raises(treadle.Error, match=message):
        exported(lambda: new_cache(**changes))


def test_attention_that_cannot_be_served():
    step = {"qkv": nn.spec.Tensor([1, "s", FUSED, DEPTH], "float32"), "cache": CACHE}
    with pytest.raises(treadle.Error, match="MLA"):
        exported(lambda qkv, cache: cache.cross_attention(0, qkv, DEPTH, 1.0), **step)
    with pytest.raises(treadle.Error, match="with 3 heads of queries"):
        exported(lambda qkv, cache: cache.attention_with_fused_qkv(0, qkv, 3, 1.0), **step)
    with pytest.raises(treadle.Error, match="does not use the result"):
        exported(lambda qkv, cache: Probe().attend(qkv, cache)[0], **step)
    mod = exported(lambda qkv, cache: cache.attention_with_fused_qkv(0, qkv, 4, 1.0), **step)
    with tvm.target.Target("cuda"), pytest.raises(treadle.Error, match="is on the CPU"):
        relax.transform.LegalizeOps()(mod)


def test_a_module_is_read_back_from_text_and_from_json():
    step = {"qkv": nn.spec.Tensor([1, "s", FUSED, DEPTH], "float32"), "cache": CACHE}
    mod = exported(Probe().attend, **step)
    tvm.ir.assert_structural_equal(tvm.script.from_source(mod.script(show_meta=True)), mod)
    program = "import sys, tvm; tvm.ir.load_json(sys.stdin.read())"
    subprocess.run(
        [sys.executable, "-c", program], input=tvm.ir.save_json(mod).encode(), check=True
    )


class Decoder(nn.Module):
    def __init__(self):
        self.projections = nn.ModuleList(
            nn.Linear(QUERIES * DEPTH, FUSED * DEPTH, bias=False) for _ in range(LAYERS)
        )

    def forward(self, x, cache):
        for layer, project in enumerate(self.projections):
            qkv = project(x).reshape(*x.shape[:2], FUSED, DEPTH)
            x += cache.attention_with_fused_qkv(layer, qkv, QUERIES, 0.3).reshape(*x.shape)
        return x, cache

    def create(self):
        return new_cache(dtype="float16")


def test_a_float16_decoder_with_a_pipeline_of_its_own_is_saved_and_run(tmp_path):
    model, x = Decoder(), nn.spec.Tensor([1, "s", QUERIES * DEPTH], "float16")
    model.to("float16")
    spec = {"forward": {"x": x, "cache": CACHE, "$": {"param_mode": "packed"}}}
    mod, named = model.export_tvm(spec | {"create": {"$": {"param_mode": "none"}}})
    names = """FuseTransposeMatmul LegalizeOps AnnotateTIROpPattern FoldConstant FuseOps FuseTIR
        RewriteDataflowReshape ToNonDataflow RemovePurityChecking CallTIRRewrite
        StaticPlanBlockMemory RewriteCUDAGraph LowerAllocTensor KillAfterLastUse"""
    steps = [getattr(relax.transform, name)() for name in names.split()]
    assert "permute_dims" not in steps[0](mod).script()
    pipeline = tvm.transform.Sequential([*steps, relax.transform.AttachExternModules([])])
    tvm.compile(mod, "llvm", relax_pipeline=pipeline).export_library(tmp_path / "decoder.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "decoder.so"), tvm.cpu())

    random = np.random.default_rng(0)
    weights = [(random.standard_normal(w.shape) / 12).astype("float16") for _, w in named]
    text = random.standard_normal((70, QUERIES * DEPTH)).astype("float16")
    cache, got, wanted = vm["create"](), [], text.astype(float)
    call("add_sequence", cache, 0)
    for piece in np.split(text, [63, 64, 65]):
        call("begin_forward", cache, ShapeTuple([0]), ShapeTuple([len(piece)]))
        result, cache = vm["forward"](piece[None], cache, weights)
        call("end_forward", cache)
        got.append(result.numpy()[0])
    for weight in weights:
        wanted += attention((wanted @ weight.T).reshape(-1, FUSED, DEPTH)).reshape(wanted.shape)
    np.testing.assert_allclose(np.concatenate(got), wanted, atol=1e-2)
