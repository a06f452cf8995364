"""A slice of the graph fuzzer: the default pipeline gives what no optimisation gives."""

import pytest
from graph_fuzzer import STAGES, RandomGraph


@pytest.mark.parametrize("seed", [*range(12), 744])  # the last has a product of no rows
def test_the_default_pipeline(seed):
    RandomGraph(seed).check()


@pytest.mark.parametrize(("seed", "stage"), list(enumerate(STAGES, 100)))
def test_a_module_at_any_stage(seed, stage):
    graph = RandomGraph(seed)
    graph.stage = stage
    graph.check()


@pytest.mark.parametrize("seed", [14, 15, 16, 115])
def test_on_a_gpu(seed, gpu):
    graph = RandomGraph(seed)
    graph.target = gpu.type
    graph.check()
