"""A kernel's arguments fit in the 1,024 bytes that every OpenCL device grants."""

from functools import reduce

import numpy as np
import pytest
import torch
from tvm.relax import op

import treadle
import tvm
from tvm import te

COUNT = 70


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        (lambda *x: op.concat(x, -1), lambda *x: torch.cat(x, -1)),
        (lambda *x: op.stack(x, -2), lambda *x: torch.stack(x, -2)),
        (lambda *x: reduce(op.add, x), lambda *x: sum(x)),
    ],
    ids=["concat", "stack", "sum"],
)
def test_many_tensors_go_to_several_kernels(case, target, body, reference, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")  # PoCL would take seconds
    made = case(body, *[("n", 3)] * COUNT)
    made.matches(reference, {"n": 2})
    [code] = made.model._executable.device_code
    assert (len(code.kernels) > 1) == (target == "opencl")


def test_a_users_kernel_with_too_many_is_refused(opencl):
    count = opencl.driver.own.max_parameter_size // 16
    terms = [te.placeholder((2,), name=f"x{n}") for n in range(count)]
    total = te.compute((2,), lambda i: sum(x[i] for x in terms))
    built = tvm.compile(te.create_prim_func([*terms, total]), "opencl")
    with pytest.raises(treadle.Error, match=r"bytes of arguments, and .* grants .*: split it"):
        built(*np.zeros((count + 1, 2), "float32"))
