"""A decoder's logits against transformers', and what its sequences promise."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import treadle
from treadle.runtime import paging

SIZES = {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 700}
FAMILIES = {
    "qwen2": GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": GROUPED | {"sliding_window": 70},
    "gemma2": GROUPED | {"sliding_window": 9, "head_dim": 24, "attn_logit_softcapping": 0.5},
    "gpt2": {"n_positions": 700},
}


def network(family, **options):
    torch.manual_seed(0)
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, **SIZES | options, **ends, initializer_range=0.2
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@cache
def compiled(family, quantize=None):
    original = network(family, **FAMILIES[family])
    return treadle.LanguageModel(original, quantize=quantize), original


def text(length, seed=0):
    return np.random.default_rng(seed).integers(0, 97, length).tolist()


def logits_of(original, tokens):
    with torch.no_grad():
        return original.eval()(torch.tensor([tokens])).logits[0].numpy()


def assert_near(got, expected, tolerance=1e-4):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_interleaved_texts_in_pieces_give_transformers_logits(family):
    lm, original = compiled(family)
    texts, sequences = [text(700, seed) for seed in (0, 1)], [lm.sequence(), lm.sequence()]
    expected = [logits_of(original, tokens) for tokens in texts]
    for counts in (1, 2), (63, 1), (1, 400), (300, 1), (1, 1), (334, 295):
        spans = [slice(len(x), len(x) + count) for x, count in zip(sequences, counts, strict=True)]
        pieces = [tokens[span] for tokens, span in zip(texts, spans, strict=True)]
        for got, whole, span in zip(
            lm.feed(sequences, pieces, all_logits=True), expected, spans, strict=True
        ):
            assert_near(got, whole[span])
    assert_near(lm.sequence().feed(texts[0]), expected[0][-1])


def test_the_model_is_left_as_it_was():
    original = network("qwen2", **GROUPED | {"num_hidden_layers": 1}).to(torch.bfloat16).train()
    lm = treadle.LanguageModel(original, quantize="int8")
    assert original.training
    assert (original.dtype, original.config._attn_implementation) == (torch.bfloat16, "eager")
    got = lm.sequence().feed(text(80), all_logits=True)
    assert_near(got, logits_of(original.float(), text(80)), 0.06)


def test_forks_and_cuts_go_on_apart():
    lm, original = compiled("qwen2")
    start, first = text(130), lm.sequence()
    first.feed(start)
    second, third = first.fork(), first.fork()
    third.truncate(70)
    for sequence, seed in (first, 1), (third, 2), (second, 3), (first, 4), (third, 5):
        before = list(sequence.tokens)
        assert_near(sequence.feed(text(9, seed)), logits_of(original, before + text(9, seed))[-1])
    assert third.tokens == (*start[:70], *text(9, 2), *text(9, 5))
    assert first._pages.pages[1] is second._pages.pages[1]
    third.truncate(0)
    assert not third._pages.pages


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "empty"),
        ([3, 97], "97 is not in a vocabulary of 97"),
        ([-1], "-1 is not in"),
        ([1.5], "an integer"),
        ([[1, 2]], "an integer"),
        ("Hi", "list of integers"),
        (text(696), "701 tokens are beyond the model's context of 700"),
        (text(64), "cannot grow to 69 tokens"),
    ],
)
def test_bad_tokens_leave_every_sequence_as_it_was(tokens, message, monkeypatch):
    lm, original = compiled("qwen2")
    sequences = [lm.sequence(), lm.sequence()]
    lm.feed(sequences, [text(5)] * 2)
    monkeypatch.setattr(paging, "aligned_empty", lambda *_: np.empty(1 << 60, "uint8"))
    with pytest.raises(treadle.Error, match=message):
        lm.feed(sequences, [[4], tokens])
    for sequence in sequences:
        assert_near(sequence.feed([7]), logits_of(original, [*text(5), 7])[-1])


def test_a_sequence_is_fed_once_in_a_step_and_only_by_its_own_model():
    (lm, _), (other, _) = compiled("qwen2"), compiled("mistral")
    with pytest.raises(treadle.Error, match="of its own"):
        lm.feed([lm.sequence()] * 2, [[1], [2]])
    with pytest.raises(treadle.Error, match="belongs to"):
        lm.feed([other.sequence()], [[1]])


def test_threads_each_drive_their_own_sequence():
    lm, original = compiled("qwen2")

    def read(seed):
        sequence = lm.sequence()
        return np.stack([sequence.feed([token]) for token in text(70, seed)])

    with ThreadPoolExecutor(4) as threads:
        for seed, got in enumerate(threads.map(read, range(4))):
            assert_near(got, logits_of(original, text(70, seed)))


def test_a_saved_model_loads_as_a_language_model(tmp_path):
    lm, _ = compiled("qwen2")
    lm.save(path := tmp_path / "model.treadle")
    np.testing.assert_array_equal(treadle.load(path).sequence().feed([5]), lm.sequence().feed([5]))


@pytest.mark.parametrize(
    ("family", "options", "why"),
    [
        ("lfm2", GROUPED | {"full_attn_idxs": [1]}, "outside attention"),
        (
            "llama4_text",
            GROUPED
            | {
                "attention_chunk_size": 64,
                "moe_layers": [],
                "head_dim": 16,
                "intermediate_size_mlp": 64,
            },
            "sliding window",
        ),
        ("bloom", {}, "Bloom"),
        ("mamba", {}, "Mamba"),
    ],
)
def test_an_architecture_that_cannot_be_served_says_why(family, options, why):
    with pytest.raises(treadle.Error, match=f"cannot serve.*{why}"):
        treadle.LanguageModel(network(family, **options))
