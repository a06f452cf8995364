"""Matrix products."""

import numpy as np

from table import bound, case, ints, sweep
from treadle.relax import op

for a, b in [
    ((7, 19), (19, 33)),
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((2, 1, 3, 5), (4, 5, 1)),
    ((2, 0), (0, 3)),
    ((0, 2), (2, 3)),
]:
    case(f"matmul-{a}-{b}", op.matmul, np.matmul, a, b)
BYTES = ints(-128, 127, 3, 9, dtype="int8"), ints(-128, 127, 9, 4, dtype="int8")
case("matmul-wider", bound(op.matmul, "int32"), lambda a, b: np.int64(a) @ b, *BYTES)
case("linear", op.linear, lambda x, w, b: x @ w.T + b, (2, 3, 9), (17, 9), (17,))


def einsum(subscripts):
    return lambda *x: op.einsum(x, subscripts), lambda *x: np.einsum(subscripts, *x)


sweep("einsum", *einsum("bij,bkj->bik"), lambda n: [(2, 3, n), (2, 4, n)])
sweep("outer", op.outer, np.outer, lambda n: [(n,), (3,)])
for subscripts, *operands in [
    ("ii", (4, 4)),
    ("ji", (2, 3)),
    ("iji->ji", (3, 2, 3)),
    ("ij, ij -> i", (1, 4), (2, 4)),
    ("..., ...", (), (2, 3)),
    ("ij,kl,jk", (2, 3), (4, 5), (3, 4)),
    ("ab,cd,a->d", (2, 3), (4, 5), (2,)),
    ("...ik,...jk,...hk->i...jh", (3, 2, 4), (1, 5, 3, 2, 4), (2, 1, 3, 6, 4)),
]:
    case(f"einsum-{subscripts}", *einsum(subscripts), *operands)
case("einsum-half", *einsum("i,i"), *[np.ones(3000, "float16")] * 2)
case("matmul-half", op.matmul, np.matmul, np.ones((2, 3000), "float16"), np.ones(3000, "float16"))
sweep("matmul", op.matmul, np.matmul, lambda n: [(n, n), (n, 3)])
