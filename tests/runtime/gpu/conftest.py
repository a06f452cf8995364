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


@pytest.fixture
def simulator(request):
    if "simulated" not in request.fixturenames:
        pytest.skip("CUDA's driver is not the simulated one")
    return request.getfixturevalue("simulated")


@pytest.fixture
def pretend(simulator, monkeypatch):
    """Gives the simulated machine another `arch` or driver's `release`, and opens it anew."""

    def change(**facts):
        monkeypatch.setattr("treadle.runtime.device._drivers", {})
        for name, value in facts.items():
            monkeypatch.setattr(simulator, name, value)

    return change
