"""`torch.compile`, with Treadle as its back end."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from tvm.relax.frontend.torch.dynamo import dynamo_capture_subgraphs, relax_dynamo

import treadle
import tvm
from treadle.inspection.quantization import relative_error
from treadle.integrations.torch_backend import backend


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["treadle"]
    assert EntryPoint("treadle", value, "torch_dynamo_backends").load() is backend


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_sizes_and_weights_may_change(freeze):
    network = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU()).eval()
    compiled = torch.compile(network, backend=backend, options={"freeze": freeze})
    for rows in 2, 3, 5:
        x = torch.randn(rows, 4)
        assert_close(compiled(x), network(x))
    network[0].weight.mul_(-2)
    assert_close(compiled(x), network(x))


def test_writes_views_and_breaks_are_as_in_pytorch():
    def step(x, total):
        total += x.sum(0)
        y = x.T * 2
        if y.sum() > 0:
            y = y + 1
        return y, y[0], x[1]

    x, totals = torch.rand(3, 4), [torch.ones(4), torch.ones(4)]
    results = torch.compile(step, backend=backend)(x, totals[0])
    assert_close(results, step(x, totals[1]), check_stride=True)
    assert_close(*totals)
    assert results[1].data_ptr() == results[0].data_ptr()
    assert results[2].data_ptr() == x[1].data_ptr()


def test_gradients_are_right():
    network, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4)
    runs = torch.compile(network, backend=backend), network
    assert_close(*(torch.autograd.grad(run(x).sum(), [*network.parameters()]) for run in runs))


def test_an_unknown_option_is_named():
    with pytest.raises(RuntimeError, match="no option 'frieze'"):
        torch.compile(lambda x: x + 1, backend=backend, options={"frieze": True})(torch.ones(2))


@torch.no_grad()
def test_relax_dynamo_applies_a_pipeline():
    seen, x = [], torch.randn(3)

    @tvm.transform.module_pass(opt_level=0)
    def look(mod, context):
        seen.append(mod.script())
        return mod

    assert_close(torch.compile(lambda x: x.sin(), backend=relax_dynamo(look))(x), x.sin())
    assert "R.sin" in seen[0]


def test_each_subgraph_is_captured():
    def broken(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    mod, x = dynamo_capture_subgraphs(broken, torch.ones(3)), torch.randn(3)
    assert sorted(var.name_hint for var in mod.functions) == ["subgraph_0", "subgraph_1"]
    machine = tvm.relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    assert_close(torch.from_dlpack(machine["subgraph_1"](x)), x * 2)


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


def test_an_unknown_format_is_named():
    with pytest.raises(RuntimeError, match="not 'int3'"):
        quantized(lambda x: x.T, quantize="int3")(torch.ones(2, 2))
