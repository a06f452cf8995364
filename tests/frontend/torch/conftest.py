import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from treadle.frontend.torch.tensors import as_array


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture(scope="session")
def export():
    """Exports a function. `varying` has the symbolic axes of each argument."""

    def run(function, *args, varying=None):
        shapes = None if varying is None else {"args": tuple(varying)}
        return torch.export.export(Function(function), args, dynamic_shapes=shapes)

    return run


@pytest.fixture(scope="session")
def assert_same():
    """Compares results with PyTorch's: shapes, dtypes and integers exactly."""

    def check(actual, expected, label=""):
        for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            got, wanted = (
                as_array(x) if torch.is_tensor(x) else np.array(x) for x in (got, wanted)
            )
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), label
            tolerance = 0 if got.dtype.kind in "biu" else 2e-2 if got.itemsize == 2 else 2e-5
            got, wanted = got.astype("float64"), wanted.astype("float64")
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=label)

    return check
