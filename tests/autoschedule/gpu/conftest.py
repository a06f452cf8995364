import pytest


@pytest.fixture
def target(gpu):
    return gpu.type
