"""Programs that change their buffers, against eager PyTorch."""

import copy

import pytest
import torch

import treadle
from treadle import tir
from treadle.driver.pipeline import legalize_passes
from treadle.driver.sources import import_source
from treadle.ir.transform import Sequential
from treadle.relax.effects import inplace_indices
from treadle.relax.sizes import leaves


class Buffers(torch.nn.Module):
    """Each step has a buffer of its own, so that one compilation serves them all."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        for k in range(len(steps)):
            self.register_buffer(f"held{k}", torch.randn(4, 50, 6))

    def forward(self, x, at):
        results = (step(held, x, at) for step, held in zip(self.steps, self.buffers(), strict=True))
        return [x + 1, *(result for result in results if result is not None)]


def assign(held, index, value):
    held[index] = value


def add_to_slice(held, x, at):
    held[1:3, 4:10:2] += x[:2]


def around(held, x, at):
    before = held[0, at].sum()
    held[0, at] = x[0]
    held[:, 7] = before
    return held[:, :9].sum()


IN_PLACE = [
    lambda held, x, at: held.index_copy_(1, at, x)[0, :2] * 2,
    lambda held, x, at: held.index_put_((at % 4, at), x[0], accumulate=True)[1, 1] * 2,
    lambda held, x, at: assign(held, (slice(None, 2), slice(5, 8)), x[:2]),
    lambda held, x, at: assign(held, (2, at), x[1]),
    lambda held, x, at: held.transpose(0, 1)[3].mul_(x[:, 0]).sum(),
    lambda held, x, at: held.scatter_(1, at.view(1, 3, 1).expand(4, 3, 6), x)[0, 0] * 2,
    add_to_slice,
    around,
]


def read_later(held, x, at):
    old = held.clone()
    held[:, at] = x
    return old + held


def shift(held, x, at):
    held[:, 1:] = held[:, :-1].clone()
    return held


COPIED = [
    read_later,
    shift,
    lambda held, x, at: held.add_(x.sum()),
    lambda held, x, at: assign(held.view(-1), at, x[0, 0, :3]),
    lambda held, x, at: held.index_copy_(0, torch.arange(4).flip(0), held.clone()),
]


def inputs(*places):
    return torch.randn(4, 3, 6), torch.tensor(places)


def made_whole(program, size):
    """The kernels that make a new tensor of at least this size, and the number that overwrite."""
    main = Sequential(legalize_passes("cpu"))(import_source(program, {}))["main"]
    calls = [x.value for x in main.body.bindings if "call_tir" in str(getattr(x.value, "op", ""))]

    def is_large(info):
        return (
            torch.Size(n.value for n in info.extents if isinstance(n, tir.IntImm)).numel() >= size
        )

    fresh = [call for call in calls if not inplace_indices(call)]
    large = [x.args[0].name_hint for x in fresh if any(map(is_large, leaves(x.struct_info)))]
    return large, len(calls) - len(fresh)


@pytest.mark.parametrize("steps", [IN_PLACE, COPIED], ids=["in place", "copied"])
def test_buffers_follow_pytorch(steps, assert_same):
    module = Buffers(steps)
    program = torch.export.export(copy.deepcopy(module), inputs(1, 2, 3))
    model = treadle.compile(program)
    for places in (0, 49, 7), (5, 1, 7), (8, 0, 2):
        given = inputs(*places)
        assert_same(model(*given), module(*given))
        assert_same(dict(model.state), dict(module.named_buffers()))
    if steps is IN_PLACE:
        assert made_whole(program, 50 * 6) == ([], len(steps) + 1)
        before = model.state["held0"]
        with pytest.raises(treadle.Error, match="50"):
            model(*inputs(1, 2, 50))
        assert (model.state["held0"] == before).all()


def test_heads_that_repeat_before_the_transpose_are_read_in_place(assert_same):
    def attend(held, x, at):
        held[:, at] = x[:1, :, None]
        repeated = held[:, :, :, None].expand(1, 50, 2, 2, 6).reshape(1, 50, 4, 6).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(x[None], repeated, repeated)

    module, given = Buffers([attend]), inputs(4, 9, 2)
    module.held0 = torch.randn(1, 50, 2, 6)
    program = torch.export.export(copy.deepcopy(module), given)
    assert_same(treadle.compile(program)(*given), module(*given))
    assert made_whole(program, 50 * 6) == ([], 1)


def test_buffers_in_one_memory_are_refused():
    module = Buffers([add_to_slice, lambda held, x, at: held * 2])
    module.held1 = module.held0[1]
    with pytest.raises(treadle.Error, match="could not decompose"):
        treadle.compile(module, inputs(1, 2, 3))


def test_a_static_cache_of_transformers_is_never_copied(assert_same):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import convert_and_export_with_cache

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    decoder = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()
    decoder.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 100},
    )
    tokens, n = torch.randint(20, (1, 90)), torch.export.Dim("n", max=99)
    varying = {"input_ids": {1: n}, "cache_position": {0: n}}
    program = convert_and_export_with_cache(
        decoder, tokens[:, :3].clone(), torch.arange(3), dynamic_shapes=varying, strict=False
    )
    model, expected = treadle.compile(program), decoder(tokens).logits
    for first, end in (0, 70), (70, 73), (73, 74), (74, 90):
        assert_same(model(tokens[:, first:end], torch.arange(first, end)), expected[:, first:end])
    assert made_whole(program, 100 * 16) == ([], 2)
