"""Tiny versions of the zoo's architectures against PyTorch, by both routes."""

import pytest
from zoo import ROUTES, ZOO, Trial


@pytest.mark.filterwarnings("ignore")  # the exporters'
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ZOO)
def test_tiny_architecture(name, route):
    trial = Trial.of(ZOO[name], ZOO[name].network(is_tiny=True), route)
    assert max(trial.errors()) < 1e-4
