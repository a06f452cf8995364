"""Model files, and the weights that they keep in other files."""

import hashlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import treadle
from treadle.cli import main
from treadle.frontend.onnx import from_onnx, read_model


@pytest.fixture
def path(parse, tmp_path):
    """A model of `x * [3, 4] + [5, 6]`, with an initialiser and an attribute in `weights`."""
    model = parse("""(float[2] x) => (float[] y) <float w = {0}> {
        b = Constant<value = float {0}>()
        p = Mul(x, w)
        y = Add(p, b)
    }""")
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([3, 4]), "w"))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32([5, 6]), "b"))
    (folder := tmp_path / "model").mkdir()
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


def assert_works(source):
    assert treadle.compile(source, cache=False)(np.float32([1, 2])).tolist() == [8, 14]


def test_external_data(path):
    assert_works(path)
    with pytest.raises(treadle.Error, match="'w' is in another file"):
        from_onnx(onnx.load(path, load_external_data=False))


def test_a_model_is_unaffected_by_what_happens_to_its_files(path):
    model = treadle.compile(path, cache=False)
    for file in path.parent.iterdir():
        file.write_bytes(b"")
    assert model(np.float32([1, 2])).tolist() == [8, 14]


@pytest.mark.parametrize("shared", [[], ["weights"], ["model.onnx"], ["model.onnx", "weights"]])
def test_the_hub_gives_the_weights_too(path, tmp_path, monkeypatch, shared):
    repository = tmp_path / "hub" / "models--owner--repo"

    def download(repository_id, name, repo_type, revision):
        """As the hub's cache does it: a link to a blob, which may be a link to a shared one."""
        digest = hashlib.sha256(name.encode()).hexdigest()
        chain = [repository / "snapshots" / revision / name, repository / "blobs" / digest]
        chain += [tmp_path / "hub" / "blobs" / digest[:2] / digest] * (Path(name).name in shared)
        for file in chain:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
        shutil.copy(tmp_path / name, chain[-1])
        for link, target in itertools.pairwise(chain):
            link.symlink_to(os.path.relpath(target, link.parent))
        return chain[0]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_works(address := "hf://owner/repo@0123/model/model.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["run", address, "--check"])
    assert_works(local := repository / "snapshots/0123/model/model.onnx")
    (link := local.with_name("weights")).unlink()
    link.symlink_to(shutil.copy(path.with_name("weights"), tmp_path / "hub" / "token"))
    with pytest.raises(treadle.Error, match="a link to outside the model's folder"):
        read_model(local)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "missing", "'missing': there is no such file"),
        ("location", "", "there is no such file"),
        ("location", "../outside", "outside the model's folder"),
        ("location", "{root}/outside", "outside the model's folder"),
        ("location", "link", "a link to outside the model's folder"),
        ("offset", "12", "it has 16 bytes, so not 8 from the offset 12"),
        ("offset", "-4", "from the offset -4"),
        ("length", "many", "'many'"),
        ("length", "4", "is corrupt"),
    ],
)
def test_bad_external_data_is_named(path, tmp_path, key, value, message):
    (path.parent / "link").symlink_to(shutil.copy(path.parent / "weights", tmp_path / "outside"))
    model = onnx.load(path, load_external_data=False)
    [entry] = [entry for entry in model.graph.initializer[0].external_data if entry.key == key]
    entry.value = value.format(root=tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(treadle.Error, match=f"'w' .*{message}"):
        from_onnx(read_model(path))


def test_every_truncation_is_refused(path):
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(treadle.Error, match=r"model\.onnx is not an ONNX model, or is trunc"):
            read_model(path)
