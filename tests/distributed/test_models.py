"""Imported models: `shard="auto"`, weights by name, and the command's report."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from sharded_programs import attention, mlp

import treadle
from treadle.cli import main
from treadle.driver.sharding import account_of
from treadle.driver.sources import import_source
from treadle.inspection.quantization import relative_error


def account(source, mesh, shard):
    return account_of(source, {}, "cpu", mesh, shard)


def split_weights(source, mesh, shard):
    weights = account(source, mesh, shard)["weights"]
    return {x["name"]: x["placement"] for x in weights if "S" in x["placement"]}


@pytest.fixture(scope="module")
def llama():
    """One layer with SmolLM2's heads: nine for queries, and three for keys."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "intermediate_size": 20, "vocab_size": 80, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, use_cache=False)
    network, ids = transformers.LlamaModel(config).eval(), torch.randint(80, (1, 6))
    expected = network(ids).last_hidden_state.detach().numpy()
    return import_source(torch.export.export(network, (ids,)), {}), ids.numpy(), expected


def test_a_decoder_layer_needs_two_all_reduces(llama, on_threads):
    mod, ids, expected = llama
    report = account(mod, 2, "auto")
    assert [x["kind"] for x in report["collectives"]] == ["all-reduce"] * 2
    split = split_weights(mod, 2, "auto")
    assert list(split.values()) == ["S[1]/3"] * 3 + ["S[0]/3", "S[1]", "S[1]", "S[0]"]
    assert "layers.0.self_attn.o_proj.weight.T" in split
    for result in on_threads(mod, [ids], 2, "auto"):
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_a_name_from_pytorch_splits_its_whole_block(llama):
    assert (
        split_weights(llama[0], 2, {"*.up_proj.weight": "S[0]"})["layers.0.mlp.up_proj.weight"]
        == "S[0]"
    )
    assert [
        x["kind"] for x in account(llama[0], 2, {"*.up_proj.weight": "S[0]"})["collectives"]
    ] == ["all-reduce"]


def test_auto_uses_the_axes_of_the_mesh_that_the_blocks_allow():
    perceptron, three_groups = (make((1,), annotated=False).mod for make in (mlp, attention))
    assert account(perceptron, (2, 2), "auto")["weights"][0]["placement"] == "S[1], S[1]"
    assert account(three_groups, (2, 2), "auto")["weights"][0]["placement"] == "R, S[1]/3"
    with pytest.raises(ValueError, match="finds no attention or MLP block"):
        account(three_groups, 4, "auto")


@pytest.fixture
def exported(tmp_path):
    """Two linear layers, as PyTorch's TorchScript exporter writes them."""
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]>
        main (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, a)  y = MatMul(h, b) }"""
    )
    for node, layer, shape in zip(model.graph.node, ["up", "down"], [(4, 6), (6, 4)], strict=True):
        node.name, node.input[1] = f"/block/{layer}/MatMul", f"onnx::MatMul_{shape[0]}"
        weight = onnx.numpy_helper.from_array(np.ones(shape, "float32"), node.input[1])
        model.graph.initializer.append(weight)
    onnx.save(model, path := tmp_path / "model.onnx")
    return path


def test_a_linear_weight_has_pytorchs_name_and_axes(exported):
    expected = {"block.up.weight.T": "S[1]", "block.down.weight.T": "S[0]"}
    assert split_weights(exported, 2, {"*.up.weight": "S[0]"}) == expected
    assert split_weights(exported, 2, {"*.up.weight.T": "S[1]"}) == expected


def test_the_report_needs_no_ranks(exported, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(f"show {exported} --stage sharding --mesh 3 --shard auto --dim n=5 --json".split())
    report = json.loads(capsys.readouterr().out)
    assert [x["bytes"] for x in report["collectives"]] == [5 * 4 * 4]
    assert report["memory"][2] == {"rank": 2, "weight_bytes": 64, "activation_bytes": 160}


@pytest.mark.parametrize(
    ("mesh", "shard", "message"),
    [
        (2, {"*.upp.weight": "S[0]"}, r"matches no weight; the nearest are \['block.up.weight.T'"),
        (2, {"*.up.weight": "S[2]"}, "block.up.weight.T.* no axis 2"),
        ((2, 2), {"*.up.weight": "S[0]"}, "one entry for each axis of the mesh"),
        (2, {"*": 0}, "a dict such as"),
        (2, None, 'is "auto", or a dict'),
        (None, "auto", "needs `mesh`"),
        ((2, 0), "auto", "positive extents"),
        (10**9, "auto", "at most"),
    ],
)
def test_bad_options_are_refused_before_any_rank_is_needed(exported, mesh, shard, message):
    with pytest.raises(treadle.Error, match=message):
        treadle.compile(exported, mesh=mesh, shard=shard)


def test_each_rank_quantises_its_own_part(on_threads):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 160), torch.nn.ReLU(), torch.nn.Linear(160, 64)
    network, x = torch.nn.Sequential(*layers), torch.randn(5, 64)
    mod = import_source(torch.export.export(network, (x,)), {}, "int8")
    for result in on_threads(mod, [x.numpy()], 2, "auto"):
        assert 0.001 < relative_error(result, network(x).detach()) < 0.02
