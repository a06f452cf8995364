"""Tensors made of copies, and sums over those copies."""

import numpy as np

from table import bound, case, extents, sweep
from treadle.relax import op

sweep("repeat", bound(op.repeat, 3, -2), bound(np.repeat, 3, -2), lambda n: [(n, 2)])
case("repeat-flat", bound(op.repeat, 2), bound(np.repeat, 2), (2, 3))
case("repeat-never", bound(op.repeat, 0, 0), bound(np.repeat, 0, 0), (2, 3))
sweep("tile", bound(op.tile, (2, 3, 1)), bound(np.tile, (2, 3, 1)), lambda n: [(n, 2)])
case("tile-last", bound(op.tile, 2), bound(np.tile, 2), (2, 3))
sweep("stack", lambda *x: op.stack(x, -2), lambda *x: np.stack(x, -2), lambda n: [(n, 2)] * 3)
case("stack-scalars", lambda *x: op.stack(x), lambda *x: np.stack(x), (), ())
sweep(
    "meshgrid",
    lambda *x: op.meshgrid(x),
    bound(np.meshgrid, indexing="ij"),
    lambda n: [(n,), (3,)],
)
case("meshgrid-xy", lambda *x: op.meshgrid(x, "xy"), np.meshgrid, (2,), (), (4,))
sweep(
    "collapse_sum_to",
    lambda x: op.collapse_sum_to(x, [1, extents(x)[2]]),
    lambda x: x.sum((0, 1))[None],
    lambda n: [(2, n, 3)],
)
sweep("collapse_sum_like", op.collapse_sum_like, lambda x, _: x.sum(0), lambda n: [(3, n), (n,)])
case("collapse_sum_like-nothing", op.collapse_sum_like, lambda x, _: x, (2, 3), (2, 3))
