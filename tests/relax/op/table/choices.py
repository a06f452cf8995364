"""Operators that loop over data: sampling, suppression of boxes, and ragged attention."""

from itertools import pairwise, product

import numpy as np
import torch
from torch.nn import functional

from table import bound, case, floats, ints, sweep
from treadle.relax import op


def multinomial(prob, samples, rows):
    return (prob.cumsum(1)[rows[:, 0]] <= samples).sum(1, keepdims=True)


def distributions(*shape):
    weights = floats(*shape) ** 2
    return weights / weights.sum(-1, keepdims=True)


sweep(
    "multinomial",
    op.multinomial_from_uniform,
    multinomial,
    lambda n: [distributions(3, 40), np.float32(ints(0, 99, n, 1) / 100), ints(0, 3, n, 1)],
)
case(
    "multinomial-never-the-impossible",
    bound(op.multinomial_from_uniform, "int32"),
    lambda *_: np.array([[1], [3], [3]]),
    np.float32([[0, 0.5, 0, 0.5, 0]]),
    np.float32([[0], [0.5], [1]]),
    np.zeros((3, 1), "int64"),
)


def overlap(a, b):
    (low_a, high_a), (low_b, high_b) = (np.sort(box.reshape(2, 2), 0) for box in (a, b))
    shared = np.clip(np.minimum(high_a, high_b) - np.maximum(low_a, low_b), 0, None).prod()
    return shared / ((high_a - low_a).prod() + (high_b - low_b).prod() - shared)


def suppression(boxes, scores, most, iou, least):
    rows = []
    for b, c in product(*map(range, scores.shape[:2])):
        kept = []
        for n in np.argsort(-scores[b, c], kind="stable"):
            is_clear = not any(overlap(boxes[b, n], boxes[b, m]) > iou for m in kept)
            kept += [n] if is_clear and scores[b, c, n] > least and len(kept) < most else []
        rows += [[b, c, n] for n in kept]
    return np.reshape(rows + [[-1] * 3] * (scores.size - len(rows)), (-1, 3)), [len(rows)]


sweep(
    "suppression",
    op.vision.all_class_non_max_suppression,
    suppression,
    lambda n: [
        (2, n, 4),
        np.float32(ints(-2, 9, 2, 3, n)),
        np.array(6),
        np.array(0.1, "float32"),
        np.array(0, "float32"),
    ],
    sizes=(0, 1, 23),
)


def ragged(q, k, v, query_starts, _, key_starts, __, causal_mask=None, window_size=None):
    result = np.zeros((*q.shape[:3], v.shape[3]))
    for rows, keys in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        spans = (q, rows), (k, keys), (v, keys)
        parts = [torch.tensor(x[:, slice(*span)]).transpose(1, 2) for x, span in spans]
        seen = torch.ones(parts[0].shape[2], parts[1].shape[2], dtype=bool)
        own = seen.shape[1] - seen.shape[0] if causal_mask == "BottomRight" else 0
        seen = seen.tril(own).triu(own + 1 - (window_size or 99)) if causal_mask else seen
        mixed = functional.scaled_dot_product_attention(*parts, seen, enable_gqa=True)
        result[:, slice(*rows)] = mixed.transpose(1, 2).numpy()
    return result


for attrs in [{}, {"causal_mask": "TopLeft"}, {"causal_mask": "BottomRight", "window_size": 2}]:
    case(
        f"attention_var_len-{attrs.get('causal_mask')}",
        bound(op.nn.attention_var_len, **attrs),
        bound(ragged, **attrs),
        *[(1, 9, 4, 8), (1, 11, 2, 8), (1, 11, 2, 6)],
        *[np.int32([0, 3, 3, 4, 8]), np.array(4, "int32")],
        *[np.int32([0, 5, 6, 8, 11]), np.array(5, "int32")],
    )
sweep(
    "attention_var_len",
    op.nn.attention_var_len,
    ragged,
    lambda n: [*[(1, n, 2, 8)] * 3, *[np.int32([0, n]), np.array(n, "int32")] * 2],
    sizes=(0, 1),
)
