"""Operators that move elements."""

import numpy as np

from table import bound, case, extents, ints, sweep
from treadle.relax import op

case("reshape", lambda x: op.reshape(x, [-1, extents(x)[0]]), bound(np.reshape, [-1, 2]), (2, 3, 4))
case("reshape-uneven", bound(op.reshape, [4, -1]), bound(np.reshape, [4, -1]), (2, 3, 6))
case("reshape-scalar", bound(op.reshape, []), bound(np.reshape, []), (1, 1))
case("reshape-empty", bound(op.reshape, [3, -1]), bound(np.reshape, [3, 0]), (0, 2))
case("flatten", op.flatten, np.ravel, (2, 3, 4))
case("expand_dims", bound(op.expand_dims, [-1, 0]), bound(np.expand_dims, (-1, 0)), (2, 3))
case("squeeze", bound(op.squeeze, [2, 0]), bound(np.squeeze, (2, 0)), (1, 3, 1, 1))
sweep("squeeze", bound(op.squeeze, 1), bound(np.squeeze, 1), lambda n: [(n, 1)], (0,), [1])
case("permute_dims", bound(op.permute_dims, [1, 2, 0]), bound(np.transpose, [1, 2, 0]), (2, 3, 4))
case("permute_dims-reverse", op.permute_dims, np.transpose, (9, 17))
case("broadcast_to", bound(op.broadcast_to, [2, 3, 4]), bound(np.broadcast_to, [2, 3, 4]), (3, 1))
case("flip", bound(op.flip, -2), bound(np.flip, -2), (3, 4))
case("concat", lambda *x: op.concat(x, -1), lambda *x: np.hstack(x), (2, 3), (2, 0), (2, 1), (2, 9))
case("split", bound(op.split, 3, 1), bound(np.split, [3, 6], 1), (2, 7))
case("split-at", bound(op.split, [1, 4, 9]), bound(np.split, [1, 4, 9]), (5, 2))
for begin, end, step in [(1, 2**63 - 1, 2), (-2, -99, -1), (99, -(2**63), -3), (4, 2, 1)]:
    build = bound(op.strided_slice, [-1], [begin], [end], [step])
    case(f"slice-{begin}", build, lambda x, s=slice(begin, end, step): x[:, s], (2, 7))
case("take", bound(op.take, 1), bound(np.take, 1), (2, 5, 3), ints(-5, 5, 2, 4, dtype="int64"))
case("take-primitive", bound(op.take, -1, 0), lambda x: x[-1], (2, 5))
for mode in ["wrap", "clip"]:
    build, reference = bound(op.take, mode=mode), bound(np.take, mode=mode)
    case(f"take-{mode}", build, reference, (5,), ints(-12, 12, 9))
case(
    "take-nan", bound(op.take, mode="nan"), lambda x, _: np.r_[x[1], np.nan], (2,), np.int8([1, 2])
)


def slice_scatter(x, new, start, end, step):
    x[:, start:end:step] = new
    return x


sweep(
    "slice_scatter",
    bound(op.slice_scatter, 1, -1, 3, 1),
    bound(slice_scatter, 1, -1, 3),
    lambda n: [(n, 9), (n, 3)],
)
case(
    "slice_scatter-backward",
    bound(op.slice_scatter, 99, -99, -2, -1),
    bound(slice_scatter, 99, -99, -2),
    (2, 7),
    (2, 4),
)
sweep(
    "layout_transform",
    bound(op.layout_transform, lambda a, b: (b // 4, a, b % 4), 7),
    lambda x: np.stack(np.split(np.pad(x, [(0, 0), (0, 2)], constant_values=7), 2, 1)),
    lambda n: [(n, 6)],
)
case("layout_transform-flat", bound(op.layout_transform, lambda a, b: (b, a)), np.transpose, (2, 3))
for sign in [1, -1]:
    case(
        f"slice-symbolic-stride-{sign}",
        lambda x, by, sign=sign: op.strided_slice(
            x, [0], [5], [sign * 99], [sign * extents(by)[0]]
        ),
        lambda x, by, sign=sign: x[5 : sign * 99 : sign * len(by)],
        (11,),
        (2,),
    )

for name, args, reference in [
    ("flatten", (), np.ravel),
    ("expand_dims", (1,), np.expand_dims),
    ("permute_dims", (), np.transpose),
    ("flip", (0,), np.flip),
    ("split", ([1, 3],), np.split),
    ("tril", (), np.tril),
    ("triu", (1,), np.triu),
]:
    sweep(
        name, bound(getattr(op, name), *args), bound(reference, *args), lambda n: [(n, 2)], (0, 1)
    )
sweep("concat", lambda *x: op.concat(x), lambda *x: np.vstack(x), lambda n: [(n, n), (2, n)])
sweep(
    "slice", bound(op.strided_slice, [0], [-2], [-9], [-1]), lambda x: x[-2:-9:-1], lambda n: [(n,)]
)
sweep(
    "broadcast_to",
    lambda x, like: op.broadcast_to(x, extents(like)),
    lambda x, like: np.broadcast_to(x, like.shape),
    lambda n: [(n,), (3, n)],
)
