"""The command, and the bad input that it and the API both refuse."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import treadle
from treadle.cli.reference import difference

LOOKUP = """<ir_version: 9, opset_import: ["": 18]>
main (int64[batch, length] ids, float[batch, length] mask) => (float[batch, length] file)
    <float[3] table = {10, 20, 30}>
{
    [lookup] rows = Gather(table, ids)
    file = Mul(rows, mask)
}"""

SCRIPT = """
from tvm.script import ir as I, relax as R

@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("n", 3), "float32")):
        return R.add(x, x)
"""

IDS, MASK = np.array([[0, 2, 1]]), np.float32([[1, 1, 0]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(onnx.parser.parse_model(LOOKUP), "model.onnx")
    np.save("ids.npy", IDS)
    np.save("mask.npy", MASK)
    return tmp_path


def test_run_reads_and_writes_arrays(command):
    out = command("run model.onnx --input ids=ids.npy --input mask=mask.npy -o out.npz")
    assert "file  float32  [1, 3]  min=0  mean=13.33  max=30" in out
    np.testing.assert_array_equal(np.load("out.npz")["file"], [[10, 30, 0]])


@pytest.mark.parametrize(
    ("options", "shape"),
    [("", [1, 16]), ("--dim batch=4", [4, 16]), ("--input ids=ids.npy", [1, 3])],
)
def test_missing_inputs_are_generated(command, options, shape):
    report = json.loads(command(f"run model.onnx --check --json {options}"))
    assert [each["shape"] for each in report["inputs"] + report["outputs"]] == [shape] * 3
    assert report["check"]["passed"]


def test_a_failed_check_fails_the_command(command):
    assert "other values for file" in command("run model.onnx --check --tolerance -1", status=1)


def test_difference_is_strict_about_what_is_not_rounding():
    x = np.float32([np.nan, np.inf, -4, 1])
    assert difference(x, x) == 0
    assert difference(x + np.float32([0, 0, 0, 1]), x) == 0.25
    for other in (np.nan_to_num(x), x[None], x.astype(np.float64)):
        assert difference(other, x) == np.inf
    assert difference(np.array([10**9]), np.array([10**9 + 1])) == np.inf


def test_compile_then_bench_the_saved_model(command):
    report = json.loads(command("compile model.onnx --dim batch=2 -o model.treadle --json"))
    assert report["outputs"] == [{"name": "file", "dtype": "float32", "shape": [2, "length"]}]
    report = json.loads(command("bench model.treadle --dim length=5 --seconds 0 --json"))
    assert report["inputs"][0]["shape"] == [2, 5]
    assert report["latency"]["runs"] == 1
    assert "no size named 'batch'" in command("run model.treadle --dim batch=1", status=1)


def test_a_script_is_a_model(command, folder):
    (folder / "double.py").write_text(SCRIPT)
    assert json.loads(command("run double.py --dim n=2 --json"))["outputs"][0]["shape"] == [2, 3]


@pytest.mark.parametrize("name", ["run", "compile", "bench"])
def test_help_has_examples(command, name):
    assert f"treadle {name} model." in command(f"{name} --help")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dim batch", "NAME=N"),
        ("--dim batch=two", "must be a count"),
        ("--dim rows=2", "no size named 'rows'; it has batch, length"),
        ("--input ids=absent.npy", "absent.npy"),
        ("--input ids=model.onnx", "not a .npy file"),
        ("--target abacus", "abacus"),
        ("-o absent/out.npz", "cannot write"),
    ],
)
def test_bad_option(command, options, message):
    assert message in command(f"run model.onnx {options}", status=1)


@pytest.mark.parametrize("kind", ["missing", "truncated", "text", "folder"])
def test_bad_file(command, folder, kind):
    path = folder / "bad.onnx"
    if kind == "folder":
        path.mkdir()
    elif kind != "missing":
        path.write_bytes(
            (folder / "model.onnx").read_bytes()[:60] if kind == "truncated" else b"hi"
        )
    with pytest.raises(treadle.Error, match=r"bad\.onnx"):
        treadle.compile("bad.onnx")
    assert "bad.onnx" in command("run bad.onnx", status=1)


@pytest.mark.parametrize(
    ("feed", "words"),
    [
        ({"id": IDS, "mask": MASK}, ["id", "ids"]),
        ({"ids": IDS.astype(np.int32), "mask": MASK}, ["ids", "int64", "int32"]),
        ({"ids": IDS[0], "mask": MASK}, ["ids"]),
        ({"ids": IDS.repeat(7, axis=0), "mask": MASK.repeat(7, axis=0)}, ["ids", "1", "7"]),
        ({"ids": IDS, "mask": MASK[:, :2]}, ["mask", "length", "2", "3"]),
        ({"ids": IDS + 40, "mask": MASK}, ["lookup", "4[0-2]", "3"]),
        ({"ids": IDS - 40, "mask": MASK}, ["lookup", "3"]),
    ],
    ids=["name", "dtype", "rank", "extent", "disagreement", "token", "negative token"],
)
def test_bad_input(command, feed, words):
    model = treadle.compile("model.onnx", dims={"batch": 1})
    with pytest.raises(treadle.Error) as caught:
        model.run(feed)
    np.testing.assert_array_equal(model(IDS, MASK), [[10, 30, 0]])

    for name, array in feed.items():
        np.save(name, array)
    inputs = " ".join(f"--input {name}={name}.npy" for name in feed)
    for message in str(caught.value), command(f"run model.onnx --dim batch=1 {inputs}", status=1):
        assert all(re.search(rf"\b{word}\b", message) for word in words), message


def test_an_error_has_no_traceback():
    arguments = [sys.executable, "-m", "treadle.cli", "run", "absent.onnx"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"error: .*absent\.onnx.*\n", done.stderr)
