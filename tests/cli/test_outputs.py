"""No command writes over a file that it reads."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

SCRIPT = """
import os, sys
import numpy as np
from tvm.script import relax as R

sys.path.append(os.getcwd())
import sizes_of_the_model

TERM = np.load("term.npy")

@R.function
def main(x: R.Tensor((2,), "float32")):
    return x + R.const(TERM)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_TUNING_DIR", "tuning")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda repository, name, **options: tmp_path / name
    )
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        main (float[2] x) => (float[2] y) { y = Mul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([3, 4]), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    Path("model.py").write_text(SCRIPT)
    Path("sizes_of_the_model.py").write_text("WIDTH = 2")
    Path("tuning").mkdir()
    Path("tuning/records").touch()
    for name in "x", "term":
        np.save(name, np.float32([1, 2]))
    np.savez("feed", x=np.float32([1, 2]))
    os.symlink("model.onnx", "link.so")
    os.symlink("weights", "library.h")
    os.symlink(".", "here")
    os.link("model.onnx", "twin")
    command("compile model.onnx -o model.treadle")
    yield
    sys.modules.pop("sizes_of_the_model", None)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "compile model.onnx -o model.onnx",
        "compile model.onnx -o here/tuning/../model.onnx",
        "compile model.onnx -o link.so",
        "compile link.so -o model.onnx",
        "compile model.onnx -o twin",
        "compile model.onnx -o weights",
        "compile model.onnx -o library.so",
        "compile model.onnx -o tuning/records",
        "compile model.treadle -o model.treadle",
        "compile hf://owner/repo/model.onnx -o weights",
        "compile model.py -o model.py",
        "compile model.py -o term.npy",
        "compile model.py -o sizes_of_the_model.py",
        "run model.onnx -o weights",
        "run model.treadle -o model.treadle",
        "run model.treadle --input x=x.npy -o x.npy",
        "run model.treadle --input feed.npz -o feed.npz",
        "profile model.onnx --trace model.onnx",
        "profile model.onnx --input x=x.npy --trace here/x.npy",
        "show model.onnx --html weights",
        "show model.onnx --input x=feed.npz --html feed.npz",
    ],
)
def test_an_output_that_is_read_is_refused(command, line):
    before = contents()
    assert "would be overwritten, and the command reads it" in command(line, 1)
    assert contents() == before


def test_any_other_file_is_replaced(command):
    command("compile model.py -o model.treadle")
    command("run model.treadle --input x=x.npy -o feed.npz")
    assert np.load("feed.npz")["output"].tolist() == [2, 4]
    command(f"run model.treadle -o {os.devnull}")


def test_a_library_and_its_header_are_not_one_file(command):
    os.symlink("both.so", "both.h")
    assert "are links to one file" in command("compile model.treadle -o both.so", 1)


def test_the_archive_that_run_writes_is_an_input(command):
    command("run model.treadle --input feed.npz -o first.npz")
    command("run model.treadle --input x=first.npz -o second.npz")
    assert np.load("second.npz")["y"].tolist() == [9, 32]
    np.savez("several", y=np.float32([0, 0]), x=np.float32([1, 1]))
    for given in "several.npz", "x=several.npz":
        assert "min=3  mean=3.5  max=4" in command(f"run model.treadle --input {given}")
    np.savez("others", y=0, z=0)
    assert "holds ['y'], and the model's" in command("run model.treadle --input first.npz", 1)
    assert "no array named 'x'" in command("run model.treadle --input x=others.npz", 1)
    Path("cut.npz").write_bytes(Path("first.npz").read_bytes()[:-9])
    assert "is not a .npz file" in command("run model.treadle --input cut.npz", 1)
