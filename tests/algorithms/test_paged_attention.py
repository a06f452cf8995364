"""Attention over a paged cache, against the whole sequence's in float64."""

import numpy as np
import pytest
from compiled_cases import fenced, target  # noqa: F401

import treadle
from treadle import relax, tir
from treadle.algorithms.paged_attention import PagedAttention
from treadle.runtime.paging import Pages, Run, tables


class Attention:
    """The second of two layers."""

    def __init__(self, target, heads, groups, depth, features, **options):  # noqa: F811
        self.operator = PagedAttention(0.3, **options)
        self.sizes = (heads, depth), (groups, depth), (groups, features)
        tokens, tiles, pages = (tir.SizeVar(name, "int64") for name in "ntp")
        infos = [([tokens, *size], "float32") for size in self.sizes]
        infos += [([tiles, 5], "int64"), ([pages], "int64")]
        params = [relax.Var(f"x{k}", relax.TensorStructInfo(*x)) for k, x in enumerate(infos)]
        builder = relax.BlockBuilder()
        with builder.function("main", params):
            builder.emit_func_output(
                self.operator(*params[:3], relax.const([1], "int64"), *params[3:])
            )
        self.model = treadle.compile(builder.get(), target=target, cache=False)
        layout = self.operator.layout(*(x.struct_info.extents for x in params[1:3]))
        self.empty = Pages(2 * groups * layout.head_bytes)

    def draw(self, length, seed):
        random = np.random.default_rng(seed)
        shapes = ((length, *size) for size in self.sizes)
        return [
            random.standard_normal(shape).astype("float16").astype("float32") for shape in shapes
        ]

    def step(self, runs, texts):
        for pages, start, _ in runs:
            for page in pages.pages[-(-start // 64) :]:
                page[...] = 255  # which is NaN
        pieces = [
            [x[run.start : run.end] for x in text] for run, text in zip(runs, texts, strict=True)
        ]
        operands = (fenced(np.concatenate(each)) for each in zip(*pieces, strict=True))
        return self.model(*operands, *tables(runs))

    def expected(self, query, key, value):
        cap, group = self.operator.cap, query.shape[1] // key.shape[1]
        scores = (
            0.3 * query.transpose(1, 0, 2).astype(float) @ key.repeat(group, 1).transpose(1, 2, 0)
        )
        back = np.subtract.outer(*[np.arange(len(query))] * 2)
        seen = (back >= 0) & (back < (self.operator.window or np.inf))
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
        weights /= weights.sum(-1, keepdims=True)
        return (weights @ value.repeat(group, 1).transpose(1, 0, 2)).transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((6, 2, 64, 64), {}),
        ((6, 2, 64, 64), {"cache_dtype": "float16"}),
        ((2, 2, 8, 8), {"window": 70}),
        ((7, 1, 20, 40), {"window": 5, "cap": 2.0, "cache_dtype": "float16"}),
        ((4, 1, 80, 80), {"cap": 30.0}),
    ],
    ids=str,
)
def test_two_sequences_in_pieces(target, sizes, options):  # noqa: F811
    attention = Attention(target, *sizes, **options)
    texts = [attention.draw(600, seed) for seed in (0, 1)]
    expected = [attention.expected(*text) for text in texts]
    held = [attention.empty] * 2
    for counts in (1, 63), (2, 1), (253, 1), (1, 446), (1, 1), (300, 1), (1, 1), (25, 7):
        grown = [pages.grown(count) for pages, count in zip(held, counts, strict=True)]
        runs = [Run(new, old.length, new.length) for old, new in zip(held, grown, strict=True)]
        wanted = [x[run.start : run.end] for x, run in zip(expected, runs, strict=True)]
        np.testing.assert_allclose(attention.step(runs, texts), np.concatenate(wanted), atol=1e-5)
        held = grown


def test_a_nan_reaches_only_the_queries_that_see_it(target):  # noqa: F811
    attention = Attention(target, 2, 2, 16, 16, window=10)
    text = attention.draw(80, 0)
    text[1][20, 0], text[2][61, 1] = np.nan, np.nan
    got = attention.step([Run(attention.empty.grown(80), 0, 80)], [text])
    lost = [np.flatnonzero(np.isnan(got[:, head]).any(-1)).tolist() for head in (0, 1)]
    assert lost == [list(range(20, 30)), list(range(61, 71))]


def test_the_error_does_not_grow_with_the_length(target):  # noqa: F811
    """Every page is the same one, whose keys are equal and whose values are all 0.7."""
    attention, length = Attention(target, 1, 1, 16, 16), 1 << 19
    text = [np.full((length, 1, 16), value, "float32") for value in (0, 0, 0.7)]
    attention.step([Run(first := attention.empty.grown(64), 0, 64)], [text])
    long = Pages(first.page_bytes, first.pages * (length // 64), length)
    for count in 1, 2:
        got = attention.step([Run(long, length - count, length)], [text])
        np.testing.assert_allclose(got, 0.7, rtol=2e-6)
