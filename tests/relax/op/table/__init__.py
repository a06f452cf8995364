"""The operator table. Each module here holds the rows of one family; `test_lowerings` runs them."""

import math
import pkgutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np
import torch

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1.5, 89.0, -89.0, np.inf, -np.inf, np.nan])
WIDE = np.float32([*SPECIAL, 1e-3, -0.27, 0.89, -0.45, -0.99, 0.06, 1.34, -4.9, 17.25])
FINITE = WIDE[np.isfinite(WIDE)]


@dataclass
class Row:
    name: str
    build: object
    reference: object
    operands: tuple
    fixed: tuple
    """The extents that stay constants where the others are symbolic."""
    is_edge: bool = False
    """Whether it is another row, cut to the size 0 or 1. Its operands are always fed."""

    def expected(self, operands=None):
        """The reference's results, in float64."""
        given = self.operands if operands is None else operands
        widened = [x.astype("float64") if x.dtype.kind == "f" else x for x in given]
        with np.errstate(all="ignore"):
            result = self.reference(*widened)
        return list(map(np.asarray, result if isinstance(result, list | tuple) else [result]))


_rows = []
_random = np.random.RandomState()


@cache
def families():
    """The rows of each module. Its random operands do not depend on the other modules."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        _random.seed(7)
        import_module(f"{__name__}.{module.name}")
        found[module.name], _rows[:] = list(_rows), []
    return found


def _arrays(operands):
    return tuple(x if isinstance(x, np.ndarray) else floats(*x) for x in operands)


def case(name, build, reference, *operands, fixed=(1,), batched=0):
    """Add a row. An operand is an array, or a shape for random float32.

    `build` makes a call from Relax values, and `reference` computes it from float64 arrays. Two
    more rows cut the leading axis of the first `batched` operands to the sizes 0 and 1.
    """
    arrays = _arrays(operands)
    _rows.append(Row(name, build, reference, arrays, fixed))
    for n in (0, 1) if batched else ():
        cut = *(x[:n] for x in arrays[:batched]), *arrays[batched:]
        _rows.append(Row(f"{name}-n{n}", build, reference, cut, (), is_edge=True))


def sweep(name, build, reference, operands, sizes=(0, 1, 5), fixed=()):
    """Add a row for each size, of which `operands` is a function. Here a symbolic size may be 1."""
    for n in sizes:
        _rows.append(Row(f"{name}-n{n}", build, reference, _arrays(operands(n)), fixed))


def floats(*shape):
    return np.asarray(_random.standard_normal(shape), "float32")


def ints(low, high, *shape, dtype="int32"):
    return np.asarray(_random.randint(low, max(high, low + 1), shape), dtype)


def bools(*shape):
    return ints(0, 2, *shape, dtype="bool")


def bound(function, *args, **attrs):
    """`function` with arguments that follow the operands."""
    return lambda *operands: function(*operands, *args, **attrs)


def extents(x):
    return x.struct_info.extents


erf = np.vectorize(math.erf, otypes=["float64"])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def in_torch(function, *args, **options):
    """A reference made of a function of PyTorch's tensors."""
    return lambda *arrays: function(*map(torch.tensor, arrays), *args, **options).numpy()
