"""Operators that make tensors."""

import numpy as np

from table import bound, case, extents, sweep
from treadle import relax
from treadle.relax import op


def sized(make):
    return lambda x, *rest: make(extents(x), *rest)


case("full", sized(op.full), np.full_like, (2, 3), (), batched=1)
case("full_like", op.full_like, np.full_like, (2, 3), (), batched=1)
case("zeros", sized(bound(op.zeros, "int8")), np.zeros_like, (2, 3), batched=1)
case("ones", sized(bound(op.ones, "bool")), np.ones_like, (2, 3), batched=1)
case("zeros_like", op.zeros_like, np.zeros_like, (2, 3), batched=1)
case("ones_like", op.ones_like, np.ones_like, ())
sweep("ones_like", op.ones_like, np.ones_like, lambda n: [(n,)], (0, 1))
sweep(
    "arange",
    sized(lambda n: op.arange(n[0], 0, -2)),
    lambda x: np.arange(len(x), 0, -2),
    lambda n: [(n,)],
)
case("arange-float", lambda _: op.arange(1, 3, 0.3), lambda _: np.arange(1, 3, 0.3), ())
case("tril", bound(op.tril, -1), bound(np.tril, -1), (2, 3, 4))
case("triu", op.triu, np.triu, (4, 3))
case(
    "shape_to_tensor",
    sized(lambda n: op.shape_to_tensor(relax.ShapeExpr(n))),
    lambda x: np.array(x.shape),
    (2, 3, 5),
    batched=1,
)
sweep("eye", sized(lambda n: op.eye(*n, 1)), lambda x: np.eye(*x.shape, 1), lambda n: [(n, 4)])
sweep(
    "eye_like", bound(op.eye_like, -1, "bool"), lambda x: np.eye(*x.shape, -1), lambda n: [(3, n)]
)
sweep("size", op.size, np.size, lambda n: [(3, n)])
sweep(
    "hamming_window",
    sized(lambda n: op.hamming_window(n[0], False, 0.54, 0.46, "float32")),
    lambda x: np.hamming(len(x)),
    lambda n: [(n,)],
)
case(
    "hamming_window-periodic",
    lambda _: op.hamming_window(8, True, 0.54, 0.46, "float64"),
    lambda _: np.hamming(9)[:8],
    (),
)
sweep("shape_of", lambda x: op.ones(op.shape_of(x), "int8"), np.ones_like, lambda n: [(n, 2)])
