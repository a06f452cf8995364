"""The key-value cache and sampling."""

import numpy as np
import pytest

import tvm


def builtin(name):
    return tvm.get_global_func(f"vm.builtin.{name}")


def test_a_cache_grows_and_keeps_its_rows():
    rows = np.arange(40, dtype="float32").reshape(20, 2)
    append, view = builtin("attention_kv_cache_append"), builtin("attention_kv_cache_view")
    cache = builtin("attention_kv_cache_create")(rows[:1], (0, 2), 0)
    for start, end in (0, 1), (1, 1), (1, 9), (9, 20):
        cache = append(cache, rows[start:end])
        assert view(cache, (end, 2)).numpy().tolist() == rows[:end].tolist()
    builtin("attention_kv_cache_array_popn")([cache], 18)
    assert view(append(cache, rows[-1:])).numpy().tolist() == rows[[0, 1, -1]].tolist()
    for misuse in (
        lambda: view(cache, (4, 2)),
        lambda: append(cache, rows[:, :1]),
        lambda: append(cache, rows.astype("float64")),
        lambda: append(None, rows),
        lambda: builtin("attention_kv_cache_array_popn")([cache], 4),
    ):
        with pytest.raises(tvm.TVMError, match="cache"):
            misuse()
    builtin("attention_kv_cache_array_clear")([cache])
    assert view(cache).shape == (0, 2)


def test_each_token_gets_its_share_and_an_impossible_one_none():
    probabilities = np.float32([0, 0.25, 0, 0.75, 0])
    points = np.linspace(0, 1, 9, dtype="float32")[:, None]
    tokens = builtin("multinomial_from_uniform")(np.tile(probabilities, (9, 1)), points)
    assert tokens.numpy().tolist() == [[1]] * 2 + [[3]] * 7
    with pytest.raises(tvm.TVMError, match="probabilities are finite"):
        builtin("multinomial_from_uniform")(np.float32([[np.nan, 1]]), points[:1])


def test_top_p_keeps_only_the_likeliest():
    probabilities, points = np.array([[0.1, 0.3, 0.6]]), (np.arange(9) + 0.5) / 9
    from_prob, from_logits = builtin("sample_top_p_from_prob"), builtin("sample_top_p_from_logits")
    assert [from_prob(probabilities, 0.8, u) for u in points] == [2] * 6 + [1] * 3
    logits = 2 * np.log(probabilities) + 5000
    assert [from_logits(logits, 2.0, 0.8, u) for u in points] == [2] * 6 + [1] * 3
    assert from_logits(logits, 0, 1, 0.99) == 2
