"""A pytest plugin that gives its process three simulated GPUs: `pytest -p cuda_simulator -m cuda`.

It stands in for NVIDIA's `libcuda.so.1`, so cuda-bindings and NVRTC are the real ones. `driver.py`
holds each call to its documentation, and `modules.py` runs the kernels' CUDA C on the CPU.

PYTEST_DONT_REWRITE, since `__main__` imports this before pytest can.
"""

import gc

import pytest

from cuda_simulator import driver, modules
from treadle.backend import nvrtc


def install():
    compile_cuda = nvrtc.compile_cuda

    def remembering(source, arch):
        binaries = compile_cuda(source, arch)
        modules.remember(source, arch, binaries)
        return binaries

    nvrtc.compile_cuda = remembering
    driver.install()


def pytest_configure(config):
    install()


@pytest.fixture(autouse=True)
def simulated():
    """The driver's state. A test fails if it breaks a rule, or leaves a context current."""
    state = driver.STATE
    state.calls.clear()
    yield state
    gc.collect(1)
    state.failures.clear()
    for stream in state.streams.values():
        stream.run()
    complaints, state.complaints = state.complaints, []
    assert not complaints
    assert not state.thread.contexts
