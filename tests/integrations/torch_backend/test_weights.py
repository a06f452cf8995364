"""The options `freeze` and `quantize`."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import treadle
from treadle.inspection.quantization import relative_error
from treadle.integrations.torch_backend import backend, sharing


def frozen(network):
    return torch.compile(network, backend=backend, options={"freeze": True}, dynamic=False)


@torch.no_grad()
def test_graphs_share_their_frozen_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sharing, "_in_use", held := type(sharing._in_use)())
    network = nn.Sequential(nn.Linear(512, 1024), nn.Unflatten(1, (64, 16)), nn.Conv1d(64, 64, 1))
    sizes = []
    for rows in 1, 7:
        x = torch.randn(rows, 512)
        assert_close(frozen(network)(x), network(x))
        sizes.append(sum(array.nbytes for array in held.values()))
    matrix = network[0].weight.nbytes
    assert matrix < sizes[0] <= sizes[1] < 1.1 * matrix
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < matrix / 2
    torch.compiler.reset()
    gc.collect()
    assert not held


@torch.inference_mode()
def test_weights_that_were_made_in_inference_mode_are_frozen():
    network, x = nn.Linear(100, 3, bias=False), torch.ones(1, 100)
    assert_close(before := (compiled := frozen(network))(x), network(x))
    network.weight[0, 0] += 1  # which breaks the promise, and so shows that there is a copy
    assert_close(compiled(x), before)
    network.load_state_dict({"weight": torch.randn(3, 100)})
    assert_close(compiled(x), network(x))


@torch.no_grad()
def test_the_step_of_a_fused_optimiser_is_noticed():
    network, x = nn.Linear(4, 3, bias=False), torch.ones(1, 4)
    (compiled := frozen(network))(x)
    network.weight.grad = torch.ones(3, 4)
    torch.optim.SGD(network.parameters(), 0.5, fused=True).step()
    assert_close(compiled(x), network(x))


def quantized(network, **options):
    return torch.compile(network, backend=backend, options={"quantize": "int8", **options})


def assert_is_quantized(compiled, network):
    x = torch.randn(3, 128)
    assert 0.001 < relative_error(compiled(x), network(x)) < 0.015


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_quantised_weights_are_never_stale(mode):
    with mode():
        network = nn.Linear(128, 130)
        assert_is_quantized(compiled := quantized(network), network)
        network.weight.data[0, 1] = 2
        assert_is_quantized(compiled, network)
        network.weight = nn.Parameter(-network.weight)
        assert_is_quantized(compiled, network)


@torch.no_grad()
def test_each_instance_is_quantised_once_until_it_changes(monkeypatch):
    builds = []

    def counted(*args, **options):
        builds.append(options)
        return treadle.compile(*args, **options)

    monkeypatch.setattr("treadle.integrations.torch_backend.part.compile", counted)
    networks = [nn.Sequential(nn.Linear(128, 32)) for _ in range(2)]
    for network in networks * 2:
        assert_is_quantized(quantized(network, freeze=True), network)
    assert len(builds) == 2
    network[0].weight.neg_()
    assert_is_quantized(quantized(network, freeze=True), network)
