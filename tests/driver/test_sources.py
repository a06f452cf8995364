"""What `treadle.compile` takes, and how it refuses the rest."""

import numpy as np
import onnx.parser
import pytest
import torch

import treadle
from treadle.driver.files import local_path

MODEL = onnx.parser.parse_model(
    """
    <ir_version: 8, opset_import: ["": 17]>
    twice (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }
    """
)
SCRIPT = """
from tvm.script import relax as R

@R.function
def twice(x: R.Tensor(("n", 2), "float32")):
    return x + x
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = MODEL.SerializeToString()
    (tmp_path / "model.onnx").write_bytes(content)
    (tmp_path / "truncated.onnx").write_bytes(content[:-20])
    for name, text in {
        "model.py": SCRIPT,
        "two.py": SCRIPT + SCRIPT.replace("twice", "again"),
        "none.py": "x = 1",
        "broken.py": "1 / 0",
        "leaves.py": "raise SystemExit",
        "text.onnx": "This is not a model.",
        "empty.onnx": "",
    }.items():
        (tmp_path / name).write_text(text)

    def download(repository, name, **options):
        if (repository, name) != ("owner/repo", "onnx/model.onnx"):
            raise OSError("404")
        return tmp_path / "model.onnx"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)


@pytest.mark.parametrize(
    "source", [MODEL, "model.onnx", "model.py", "hf://owner/repo/onnx/model.onnx"], ids=type
)
def test_each_kind_of_source_compiles_and_can_be_pinned(files, source):
    model = treadle.compile(source, dims={"n": np.int64(1)})
    assert model.inputs[0].shape == (1, 2)
    assert model(np.float32([[1, 2]])).tolist() == [[2, 4]]
    for dims in {"m": 1}, {"n": -1}, {"n": 1.5}, {"n": 2**70}, [("n", 1)]:
        with pytest.raises(treadle.Error):
            treadle.compile(source, dims=dims)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.onnx", "missing.onnx.*No such file"),
        ("missing.py", "missing.py.*No such file"),
        (".", "directory"),
        ("a\0b.onnx", "a.*b.onnx"),
        ("truncated.onnx", "truncated.onnx"),
        ("text.onnx", "text.onnx"),
        ("empty.onnx", "empty.onnx"),
        ("two.py", "defines 2 of Function"),
        ("none.py", "defines no IRModule"),
        ("broken.py", "ZeroDivisionError"),
        ("leaves.py", "SystemExit"),
        ("hf://owner/repo", "an address looks like"),
        ("hf://datasets/owner/repo", "an address looks like"),
        ("hf://owner/repo@refs/pr/3", "an address looks like"),
        ("hf://owner", "an address looks like"),
        ("hf://owner/repo@/model.onnx", "an address looks like"),
        ("hf://buckets/owner/repo/model.onnx", "names no file of a repository"),
        ("hf://owner/repo/other.onnx", "cannot download .* 404"),
        (b"bytes", "cannot compile a bytes"),
    ],
)
def test_a_bad_source_is_named(files, source, message):
    with pytest.raises(treadle.Error, match=message):
        treadle.compile(source)


@pytest.mark.parametrize(
    ("address", "file", "kind", "revision"),
    [
        ("owner/repo/a/b.onnx", "a/b.onnx", "model", None),
        ("owner/repo/b@1.onnx", "b@1.onnx", "model", None),
        ("models/owner/repo@v1.0/b.onnx", "b.onnx", "model", "v1.0"),
        ("datasets/owner/repo@refs/pr/3/a/b.onnx", "a/b.onnx", "dataset", "refs/pr/3"),
        ("spaces/owner/repo@a%2Fb/b.onnx", "b.onnx", "space", "a/b"),
    ],
)
def test_an_address_has_the_hubs_grammar(files, monkeypatch, address, file, kind, revision):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *a, **k: asked.append((a, k)) or "model.onnx"
    )
    local_path(f"hf://{address}")
    assert asked == [(("owner/repo", file), {"repo_type": kind, "revision": revision})]


def test_compile_and_load_each_turn_away_the_others_file(files):
    treadle.compile(MODEL).save("model.treadle")
    with pytest.raises(treadle.Error, match=r"already compiled: open it with treadle\.load"):
        treadle.compile("model.treadle")
    with pytest.raises(treadle.Error, match="is not a model that Treadle saved"):
        treadle.load("model.onnx")


def test_a_module_is_exported_for_its_examples():
    module, (x, y) = torch.nn.Bilinear(4, 4, 2), torch.randn(2, 3, 4)
    for examples in (x, x), {"input1": x.numpy(), "input2": y}:
        got = treadle.compile(module, examples)(x, y)
        np.testing.assert_allclose(got, module(x, y).detach(), atol=1e-5)
    with pytest.raises(TypeError, match="needs example inputs"):
        treadle.compile(module)
    with pytest.raises(TypeError, match="example inputs are for a torch"):
        treadle.compile("model.onnx", "cuda")
    with pytest.raises(treadle.Error, match="cannot trace this Bilinear"):
        treadle.compile(module, x)
