"""A test that takes `gpu` runs on OpenCL and on CUDA, wherever there is such a device."""

from functools import cache

import pytest
from gpu_programs import Program

import tvm


@pytest.fixture(scope="session", params=["opencl", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    if not (device := tvm.device(request.param)).exist:
        pytest.skip(f"there is no {device}")
    return device


@pytest.fixture(scope="session")
def build():
    """`Program`, for a target."""
    return cache(lambda target: tvm.compile(Program, target))


@pytest.fixture
def machine(build, gpu):
    return tvm.relax.VirtualMachine(build(gpu.type), gpu)
