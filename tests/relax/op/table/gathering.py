"""Reads and writes at positions that come from data."""

import numpy as np

from table import bools, bound, case, floats, ints, sweep
from treadle.relax import op

UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
PAIRS = ints(-3, 3, 3, 6, 2)


def scattered(data, where, updates, reduction="update"):
    result = data.copy()
    if reduction == "update":
        result[where] = updates
    elif reduction == "mean":
        count = scattered(np.ones(data.shape), where, 1, "add")
        result = scattered(data, where, updates, "add") / count
    else:
        UFUNCS[reduction].at(result, where, updates)
    return result


def elements(indices, axis):
    where = list(np.indices(indices.shape))
    where[axis] = indices
    return tuple(where)


def slices(indices, batch_dims=0):
    return (*np.indices(indices.shape[:-1])[:batch_dims], *np.moveaxis(indices, -1, 0))


def gather_elements(x, at, axis):
    return x[elements(at, axis)]


def scatter_elements(x, at, new, axis, reduction="update"):
    return scattered(x, elements(at, axis), new, reduction)


def scatter_nd(x, at, new, reduction="update"):
    return scattered(x, slices(at), new, reduction)


sweep(
    "gather_elements",
    bound(op.gather_elements, -1),
    bound(gather_elements, -1),
    lambda n: [(6, 4), ints(-4, 4, n, 7)],
)
case(
    "gather_elements-from-the-end",
    bound(op.gather_elements, 1),
    lambda *_: np.repeat([[3], [7], [11]], 4, 1),
    np.arange(12).reshape(3, 4),
    np.full((3, 4), -1),
)
sweep(
    "gather_nd", op.gather_nd, lambda x, at: x[slices(at)], lambda n: [(3, 4, n), PAIRS], fixed=[2]
)
case(
    "gather_nd-batch",
    bound(op.gather_nd, 1),
    lambda x, at: x[slices(at, 1)],
    (2, 3, 4),
    ints(0, 3, 2, 5, 1, dtype="uint8"),
)
sweep(
    "index_tensor",
    lambda x, *at: op.index_tensor(x, at),
    lambda x, *at: x[at],
    lambda n: [(3, 4, n), ints(-3, 3, 2, 6), ints(-4, 4, 6, dtype="int64")],
)
sweep(
    "take",
    bound(op.take, 0),
    bound(np.take, 0),
    lambda n: [(3, n), ints(-3, 3, n, dtype="int8")],
)
sweep(
    "one_hot",
    bound(op.one_hot, 2.5, -1.0, 4, 0),
    lambda at: np.where(np.arange(4)[:, None] == at, 2.5, -1),
    lambda n: [ints(-1, 6, n)],
)

sweep(
    "scatter_elements",
    bound(op.scatter_elements, 1),
    bound(scatter_elements, 1),
    lambda n: [(6, 3), ints(-3, 3, n, 4), (n, 4)],
)
sweep("scatter_nd", op.scatter_nd, scatter_nd, lambda n: [(3, 4, n), PAIRS, (3, 6, n)], fixed=[2])
for reduction in [*UFUNCS, "mean"]:
    build, reference = (bound(f, 0, reduction) for f in (op.scatter_elements, scatter_elements))
    updates = np.append(floats(8), np.float32("nan"))
    case(f"scatter_elements-{reduction}", build, reference, (4,), ints(-4, 4, 9), updates)
case(
    "scatter_nd-add-half",
    bound(op.scatter_nd, "add"),
    bound(scatter_nd, "add"),
    np.zeros(2, "float16"),
    np.zeros((3000, 1), "int64"),
    np.ones(3000, "float16"),
)
sweep(
    "index_put",
    lambda x, a, b, new: op.index_put(x, (a, b), new),
    lambda x, a, b, new: scattered(x, (a, b), new),
    lambda n: [(3, 4, n), ints(-3, 3, 2, 6), ints(-4, 4, 6), (n,)],
)
for data, new in [(floats(3, 2), floats(7, 2)), (bools(3, 2), bools(7, 2))]:
    case(
        f"index_put-accumulate-{data.dtype}",
        lambda x, at, new: op.index_put(x, (at,), new, True),
        bound(scattered, "add"),
        data,
        ints(-3, 3, 7),
        new,
    )
