"""`torch.compile`, with Treadle as its back end."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from tvm.relax.frontend.torch.dynamo import dynamo_capture_subgraphs, relax_dynamo

import tvm
from treadle.integrations.torch_backend import backend


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))[
        "project"
    ]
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


@torch.no_grad()
def test_no_option_lets_a_weight_go_stale_or_makes_an_array_of_one(monkeypatch):
    network, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled = torch.compile(network, backend=backend, mode="reduce-overhead")
    monkeypatch.delattr("treadle.integrations.torch_backend.calling.as_array")
    assert_close(compiled(x), network(x))
    network.weight.data[0, 1] = 5
    network.bias.data = torch.ones(3)
    assert_close(compiled(x), network(x))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"frieze": True}}, "no option 'frieze'"),
        ({"options": {"quantize": "int3"}}, "not 'int3'"),
        ({"options": {"target": "abacus"}}, "abacus"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend=backend, **given)(torch.ones(2))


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
