from functools import cache

import pytest
from gpu_programs import Program

import tvm


@pytest.fixture(scope="session")
def build():
    """`Program`, for a target."""
    return cache(lambda target: tvm.compile(Program, target))


@pytest.fixture
def machine(build, gpu):
    return tvm.relax.VirtualMachine(build(gpu.type), gpu)
