"""`generate` and `stream`, against transformers."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_checkpoint import CONTEXT

import treadle
from treadle.language.sequences import Decoder
from treadle.runtime.model import GENERATION, TOKENIZER
from treadle.runtime.paging import Pages

IDS = [0, 40, 41, 42, 43]
CHAT = [{"role": "user", "content": "the quick fox"}]


@pytest.fixture
def lm(checkpoint):
    return checkpoint.lm


@pytest.fixture
def fed(monkeypatch):
    """For each call of the decoder, how many tokens each sequence was given."""
    calls, feed = [], Decoder.feed

    def spy(self, sequences, texts, *rest):
        calls.extend([list(map(len, texts))] if texts else [])
        return feed(self, sequences, texts, *rest)

    monkeypatch.setattr(Decoder, "feed", spy)
    return calls


def expected(checkpoint, tokens, **options):
    return checkpoint.model.generate(torch.tensor([tokens]), **options)[0, len(tokens) :].tolist()


def with_defaults(lm, **defaults):
    """The same code, as if from a checkpoint with these defaults and no tokenizer."""
    attachments = dict(lm._decoder.executable.attachments)
    attachments[GENERATION] = json.dumps({"defaults": defaults}).encode()
    del attachments[TOKENIZER]
    return treadle.LanguageModel.of(replace(lm._decoder.executable, attachments=attachments), None)


@pytest.mark.parametrize("penalty", [1.0, 1.7, 0.6])
def test_greedy_tokens_are_transformers(checkpoint, lm, penalty):
    options = {"max_new_tokens": 70, "repetition_penalty": penalty}
    tokens = expected(checkpoint, IDS, **options)
    assert lm.generate(IDS, **options) == tokens == list(lm.stream(np.array(IDS), **options))


@pytest.mark.parametrize("prompt", ["once upon a time, naïve 🦊", CHAT])
def test_text_is_transformers(checkpoint, lm, prompt):
    tokenizer = checkpoint.tokenizer
    if isinstance(prompt, str):
        tokens = tokenizer(prompt)["input_ids"]
    else:
        tokens = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    new = expected(checkpoint, tokens, max_new_tokens=40)
    pieces = list(stream := lm.stream(prompt, max_new_tokens=40))
    assert (stream.prompt_tokens, stream.tokens, tokens.count(0)) == (tokens, new, 1)
    assert "".join(pieces) == tokenizer.decode(new, skip_special_tokens=True)
    assert "".join(pieces) == lm.generate(prompt, max_new_tokens=40)
    assert all(pieces)


def test_a_list_shares_each_step_and_the_finished_drop_out(checkpoint, lm, fed):
    ends = [lm.generate(IDS, max_new_tokens=3)[-1], 1]
    options = {"max_new_tokens": 5, "eos_token_id": ends}
    fed.clear()
    short, long = lm.generate([IDS, IDS[:2]], **options)
    assert fed == [[5, 2], [1, 1], [1, 1], [1], [1]]
    assert [short, long] == [expected(checkpoint, x, **options) for x in (IDS, IDS[:2])]


def test_a_seed_gives_a_prompt_one_text_in_any_company(lm):
    prompts, options = ["the dog", CHAT, IDS], {"max_new_tokens": 20, "temperature": 1.5}
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda x: lm.generate(x, seed=3, **options), prompts))
    assert lm.generate(prompts, seed=3, **options) == alone
    assert lm.generate(prompts[::-1], seed=3, **options) == alone[::-1]
    assert lm.generate(IDS, seed=4, **options) != alone[2]
    assert len(set(map(tuple, lm.generate([IDS] * 4, eos_token_id=[], **options)))) == 4


def test_each_way_to_end(checkpoint, lm):
    def ending(prompt, **options):
        pieces = list(stream := lm.stream(prompt, **options))
        return pieces, stream.finish_reason

    assert ending(IDS, max_new_tokens=0) == ([], "length")
    tokens, reason = ending([40] * (CONTEXT - 2), max_new_tokens=9)
    assert (len(tokens), reason) == (3, "context")
    first = lm.stream("the dog", max_new_tokens=30)
    text = "".join(first)
    assert ending("the dog", eos_token_id=first.tokens[0]) == ([], "eos")
    stop = next(text[k : k + 3] for k in range(5, 99) if "\ufffd" not in text[k : k + 3])
    pieces, reason = ending("the dog", stop=["never", stop])
    assert ("".join(pieces), reason) == (text[: text.index(stop)], "stop")


def test_a_stop_string_may_be_a_special_token(lm, monkeypatch):
    monkeypatch.setattr("treadle.language.sampling.Sampler.choose", lambda *_: 2)
    assert list(stream := lm.stream("the", stop="<|turn|>")) == []
    assert stream.tokens == [2]


def test_the_checkpoints_defaults(checkpoint, lm):
    options = {"max_new_tokens": 12, "eos_token_id": 10**6}
    greedy = expected(checkpoint, IDS, **options)
    other = with_defaults(lm, do_sample=True, temperature=3.0, max_length=len(IDS) + 12)
    sampled = other.generate(IDS, seed=0)
    assert sampled == lm.generate(IDS, temperature=3.0, seed=0, **options) != greedy
    assert other.generate(IDS, do_sample=False) == other.generate(IDS, temperature=0) == greedy
    assert len(other.generate(IDS, max_new_tokens=20)) == 20
    for prompt, message in ([40] * 17, "no room"), ("the", "no tokenizer"):
        with pytest.raises(treadle.Error, match=message):
            other.generate(prompt)
    other = with_defaults(lm, no_repeat_ngram_size=3, num_beams=1)
    with pytest.raises(treadle.Error, match="does not implement no_repeat_ngram_size=3"):
        other.generate(IDS)
    assert other.generate(IDS, no_repeat_ngram_size=None, **options) == greedy


def test_a_sequence_is_fed_only_what_it_lacks(lm, fed):
    sequence = lm.sequence()
    answer = lm.generate(IDS, sequence=sequence, max_new_tokens=4)
    assert list(sequence.tokens) == IDS + answer[:-1]
    for prompt, count in ([*IDS, *answer, 7, 8], 3), ([*IDS[:3], 9], 1), (IDS[:3], 1), ([5, 6], 2):
        fresh = lm.generate(prompt, max_new_tokens=4)
        fed.clear()
        assert lm.generate(prompt, sequence=sequence, max_new_tokens=4) == fresh
        assert fed[0] == [count]


def test_a_sequence_outlives_an_abandoned_or_interrupted_stream(lm, monkeypatch):
    sequence, whole = lm.sequence(), lm.generate(IDS, max_new_tokens=8)
    abandoned = lm.stream(IDS, sequence=sequence)
    assert [next(abandoned) for _ in range(3)] == whole[:3]
    interrupted = lm.stream(IDS, sequence=sequence)
    assert [next(interrupted) for _ in range(2)] == whole[:2]
    with pytest.raises(treadle.Error, match="has changed"):
        next(abandoned)

    def interrupt(inputs, step=lm._decoder._step):
        step(inputs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(lm._decoder, "_step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(interrupted)
    assert list(sequence.tokens) == IDS + whole[:1]
    assert lm.generate(IDS + whole[:2], sequence=sequence, max_new_tokens=6) == whole[2:]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "cannot be empty"),
        ([], {}, "cannot be empty"),
        (None, {}, "not a NoneType"),
        (b"the", {}, "not a bytes"),
        (CHAT[0], {}, "not a dict"),
        ("a\udc80", {}, "not valid Unicode"),
        ([0, 10**6], {}, "not in a vocabulary"),
        ([0.0, 40.0, 3], {}, "is an integer"),
        ([0] * (CONTEXT + 1), {}, "beyond the model's context"),
        ("fox " * CONTEXT, {}, "beyond the model's context"),
        ([{"role": "user"}], {}, "a 'role' and a 'content'"),
        ([{"role": "robot", "content": "beep"}], {}, "no robots"),
        (["the", "dog"], {}, "one prompt"),
        (IDS, {"stop": "x"}, "no text"),
        ("the", {"top_p": 2}, "top_p must be"),
        ("the", {"chat_template_kwargs": {"a": 1}}, "chat messages"),
    ],
)
def test_bad_input_leaves_the_sequence_as_it_was(lm, prompt, options, message):
    (sequence := lm.sequence()).feed(IDS)
    for call in lm.generate, lm.stream:
        with pytest.raises(treadle.Error, match=message):
            call(prompt, sequence=sequence, **options)
    assert list(sequence.tokens) == IDS


def test_a_cache_that_cannot_grow_leaves_the_sequence_as_it_was(lm, monkeypatch):
    (sequence := lm.sequence()).feed(IDS)
    logits = sequence.fork().feed([7])
    with monkeypatch.context() as patch:
        patch.setattr(Pages, "_page", lambda _: np.empty(1 << 60, np.uint8))
        with pytest.raises(treadle.Error, match="cannot grow"):
            lm.generate([0] * 100, sequence=sequence)
    np.testing.assert_array_equal(sequence.feed([7]), logits)


def test_a_saved_or_cached_model_needs_neither_pytorch_nor_the_compiler(
    checkpoint, lm, python, tmp_path
):
    script = f"""
import sys, treadle
for lm in treadle.load(sys.argv[1]), treadle.LanguageModel(sys.argv[2]):
    print(ascii(lm.generate({CHAT}, max_new_tokens=9)))
heavy = "torch", "transformers", "treadle.driver", "treadle.relax", "treadle.tir"
assert not sys.modules.keys() & heavy
"""
    lm.save(path := tmp_path / "lm.treadle")
    text = pickle.loads(pickle.dumps(lm)).generate(CHAT, max_new_tokens=9)
    assert python(script, path, checkpoint.folder).split("\n") == [ascii(text)] * 2
