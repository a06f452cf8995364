"""The command, and the bad input that it and the API both refuse."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from typer.main import get_command

import treadle
from treadle.cli.commands import app
from treadle.tuning.comparison import difference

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
    refusal = command("run model.treadle --dim length=5 --input ids=ids.npy", status=1)
    assert "length is set to 5, but is 3 in the input 'ids'" in refusal


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("double.py", SCRIPT.encode()),
        ("DOUBLE.PY", SCRIPT.encode()),
        ("windows.py", SCRIPT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("tabs.py", SCRIPT.replace("    ", "\t").rstrip().encode()),
        ("latin.py", f"# coding: latin-1\n# é{SCRIPT}".encode("latin-1")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_script_is_a_model(command, folder, name, content):
    (folder / name).write_bytes(content)
    np.save("x.npy", np.float32([[1, 2, 3]]))
    assert "[1, 3]  min=2  mean=4  max=6" in command(f"run {name} --input x=x.npy")


def script(parameters, result):
    text = (
        f"from tvm.script import relax as R\n@R.function\ndef main({parameters}): return {result}"
    )
    Path("script.py").write_text(text, "utf-8")
    return "script.py"


def test_shapes_and_scalars_are_inputs_and_outputs(command):
    name = script("s: R.Shape(['a', 2]), k: R.Prim('int64'), x: R.Tensor(['a'], 'int8')", "s, k, x")
    np.save("s.npy", [7, 2])
    np.save("k.npy", -3)
    command(f"run {name} --input s=s.npy --input k=k.npy -o out.npz")
    shape, scalar, tensor = np.load("out.npz").values()
    assert (shape.tolist(), scalar, tensor.shape) == ([7, 2], -3, (7,))
    assert "min=2  mean=3.5  max=5" in command(f"run {name} --dim a=5")


def test_bfloat16_survives_a_file(command):
    np.save("x.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    name = script("x: R.Tensor([2], 'bfloat16')", "x + x")
    assert "min=-4  mean=-0.5  max=3" in command(f"run {name} --input x=x.npy")


def test_inputs_that_cannot_be_guessed_are_asked_for(command):
    name = script("x: R.Tensor(dtype='int64')", "x")
    assert "'x' to generate it: give an --input" in command(f"run {name}", status=1)
    assert "max=2" in command(f"run {name} --input x=ids.npy")
    name = script("x: R.Tensor(['n'], 'int8'), y: R.Tensor(['n * 2'], 'int8')", "x")
    assert "were generated: 'x' [16], 'y' [16]" in command(f"bench {name}", status=1)


def test_a_name_is_printed_as_text_in_any_locale(folder):
    model = onnx.load("model.onnx")
    model.graph.output[0].name = model.graph.node[1].output[0] = "größe\x1b[2J\n"
    onnx.save(model, "model.onnx")
    done = subprocess.run(
        [sys.executable, "-m", "treadle.cli", "run", "model.onnx"],
        env={**os.environ, "PYTHONIOENCODING": "ascii", "PATH": ""},
        capture_output=True,
        check=True,
    )
    assert rb"'gr\xf6\xdfe\x1b[2J\n'  float32" in done.stdout


def test_an_error_that_names_a_node_has_no_control_codes(command):
    model = onnx.load("model.onnx")
    model.graph.node[0].name = "look%s\x1b[2Jup"
    onnx.save(model, "model.onnx")
    np.save("ids.npy", IDS + 40)
    assert r"look%s\x1b[2Jup" in command("run model.onnx --input ids=ids.npy", status=1)


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_command_has_json_and_examples_that_parse(command, name):
    text, parser = command(f"{name} --help"), get_command(app).commands[name]
    assert "--json" in text
    assert f"treadle {name} model." in text
    assert "\x1b" not in text
    for example in re.findall(r"^ +treadle (.*)", text, re.MULTILINE):
        assert parser.make_context(name, shlex.split(example)[1:]).params["source"]


def test_the_manual_has_every_command_and_option():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
    for name, parser in get_command(app).commands.items():
        assert f"| `{name}` |" in manual
        for option in parser.params[1:]:
            spellings = "|".join([*option.opts, *option.secondary_opts])
            assert re.search(rf"[ `]({spellings})[ `]", manual), (name, spellings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dim batch", "NAME=N"),
        ("--dim batch=two", "must be a count"),
        ("--dim rows=2", "no size named 'rows'; it has batch, length"),
        ("--input ids=absent.npy", "absent.npy"),
        ("--input ids=model.onnx", "not a .npy file"),
        ("--check --tolerance nan", "not negative"),
        ("--threads 300", "from 1 to 256"),
        ("--target abacus", "abacus"),
        ("-o absent/out.npz", "cannot write"),
    ],
)
def test_bad_option(command, options, message):
    assert message in command(f"run model.onnx {options}", status=1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:-1],
        lambda whole: whole.replace(b"3)", b"3 "),
        lambda whole: whole.replace(b"3), }" + b" " * 14, b"3" * 15 + b"), }"),
    ],
    ids=["empty", "truncated", "unbalanced", "vast"],
)
def test_bad_array_file(command, folder, damage):
    (folder / "ids.npy").write_bytes(damage((folder / "ids.npy").read_bytes()))
    assert "ids.npy is not a .npy file" in command("run model.onnx --input ids=ids.npy", status=1)


def test_unsupported_operators_are_listed_together(command):
    text = LOOKUP.replace("Gather", "Scoop").replace("Mul", "Blend")
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    with pytest.raises(treadle.Error) as caught:
        treadle.compile("model.onnx")
    for message in str(caught.value), command("compile model.onnx", status=1):
        assert all(word in message for word in ("Scoop", "lookup", "Blend"))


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


def test_a_saved_model_is_run_without_the_compiler(command, python):
    command("compile model.onnx -o model.treadle")
    script = """
import atexit, sys
from treadle.cli import main
atexit.register(lambda: print(*{"treadle.tir", "treadle.driver", "onnx"} & set(sys.modules), "end"))
main(["run", "model.treadle", "--input", "ids=ids.npy", "--input", "mask=mask.npy"])
"""
    assert python(script, PATH="").endswith("max=30\nend")


def test_each_run_that_is_timed_starts_from_the_initial_state(command, tmp_path):
    source = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        main (float[2] x, float[p] past) => (float[] y, float[] present) {
            present = Concat<axis = 0>(past, x)
            y = Add(present, x)
        }""")
    onnx.save(source, path := tmp_path / "model.onnx")
    command(f"compile {path} --state pres*=past* -o {tmp_path}/model.treadle", status=1)
    command(f"compile {path} --state present=past -o {tmp_path}/model.treadle")
    for model in f"{path} --state auto", tmp_path / "model.treadle":
        report = json.loads(command(f"bench {model} --seconds 0.01 --json"))
        assert [entry["name"] for entry in report["inputs"]] == ["x"]
