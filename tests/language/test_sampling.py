"""The options, and the distribution that they give."""

import numpy as np
import pytest
import torch
import transformers

from treadle.errors import Error
from treadle.language.sampling import Sampler
from treadle.language.settings import settings_of

WARPERS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def draws(logits, count, earlier=(0,), **options):
    sampler = Sampler(settings_of({"seed": 0, "top_k": 0} | options, {}))
    return [sampler.choose(logits, earlier) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"repetition_penalty": 1.5, "temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
    ],
)
def test_the_distribution_is_transformers(options):
    logits = np.random.default_rng(0).normal(0, 3, 1100).astype(np.float32)
    logits[::7], logits[-1] = -np.inf, 8
    earlier, count = [1099, 1099, int(logits.argmax()), 3], 3000
    scores = torch.tensor(logits[None]).double()
    for name, value in options.items():
        scores = WARPERS[name](value)(torch.tensor([earlier]), scores)
    mean = count * scores.softmax(-1)[0].numpy()
    counts = np.bincount(draws(logits, count, earlier, **options), minlength=len(logits))
    assert not counts[mean == 0].any()
    assert (abs(counts - mean) <= 4 * np.sqrt(mean) + 2).all()


@pytest.mark.filterwarnings("error")
def test_extreme_settings():
    logits = np.float32([-np.inf, 1, 3, 2])
    assert set(draws(logits, 50, temperature=1e-320)) == {2}
    assert set(draws(logits, 50, temperature=1e300, top_k=99)) == {1, 2, 3}
    assert set(draws(logits, 50, min_p=1)) == set(draws(logits, 50, top_k=1)) == {2}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[1, np.nan, 2], [1, np.inf], [-np.inf] * 2])
def test_logits_that_name_no_token_are_an_error(logits, temperature):
    with pytest.raises(Error, match=r"the logits after 1 tokens hold (nan|-?inf)"):
        draws(np.float32(logits), 1, temperature=temperature)


@pytest.mark.parametrize(
    ("options", "defaults", "temperature"),
    [
        ({"seed": 1}, {"temperature": 0.6}, None),
        ({"temperature": 0.8}, {"do_sample": False}, 0.8),
        ({"top_p": 0.9}, {"temperature": 0.6}, 0.6),
        ({"top_k": 9}, {"temperature": 0}, 1),
        ({"temperature": None}, {"do_sample": True, "temperature": 0.6}, 0.6),
        ({}, {"do_sample": True, "temperature": 0}, None),
        ({"temperature": 0, "top_p": 0.9}, {"do_sample": True}, None),
        ({"do_sample": False, "top_p": 1}, {"do_sample": True, "typical_p": 0.5}, None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_whether_to_sample(options, defaults, temperature):
    settings = settings_of(options, defaults)
    assert (settings.temperature if settings.do_sample else None) == temperature


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": 0.8, "do_sample": False},
        {"top_k": 1.5},
        {"top_k": True},
        {"do_sample": "no"},
        {"repetition_penalty": 0},
        {"max_new_tokens": -1},
        {"stop": ["a", ""]},
        {"eos_token_id": "</s>"},
        {"num_beams": 2},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(Error, match=next(iter(options))):
        settings_of(options, {})
