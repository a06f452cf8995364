"""Making a library: the command, the header, and what is refused."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tvm.script import relax as R
from tvm.script import tir as T

import treadle
from treadle.cli import main

ROOT = Path(__file__).parents[3]
NEGATION = "(float[n] x) => (float[n] y) { y = Neg(x) }"
STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Werror"


def compile_command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["compile", *map(str, arguments)])
    assert stop.value.code == 0


def test_names_stay_text(parse, export):
    name = '*/ "#error \\\n??/ %s%d é <b>'
    model = parse("(float[n] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }")
    graph, node = model.graph, model.graph.node[0]
    graph.input[0].name = node.input[0] = node.name = name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    graph.output[0].name = node.output[0] = name * 2
    library = export(model, "-1 'a,$b\".so", "model__1__a__b_")
    assert (library.inputs, library.outputs) == ([name, "at"], [name * 2])
    assert library(np.float32([5, 6]), np.array([1])) == [[6]]
    with pytest.raises(RuntimeError) as error:
        library(np.float32([5, 6]), np.array([7]))
    assert repr(name) in str(error.value)
    header = library.path.with_suffix(".h")
    for language in ["-xc", "-std=c99"], ["-xc++", "-std=c++11"]:
        subprocess.run(["cc", *language, *STRICT, "-fsyntax-only", header], check=True)


def test_the_command_exports_a_saved_model_over_its_last_export(parse, tmp_path, capsys):
    treadle.compile(parse(NEGATION)).save(tmp_path / "saved.treadle")
    for _ in range(2):
        compile_command(tmp_path / "saved.treadle", "-o", tmp_path / "neg.so", "--json")
        assert json.loads(capsys.readouterr().out)["compile"]["header"] == str(tmp_path / "neg.h")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["neg.h", "neg.so", "saved.treadle"]
    with pytest.raises(treadle.Error, match="is a shared library"):
        treadle.load(tmp_path / "neg.so")


@pytest.mark.parametrize(
    ("name", "compiler", "message"),
    [
        ("mine.so", "cc", "mine.h would be overwritten"),
        ("old.dll", "cc", "ends in .so"),
        ("absent/old.so", "cc", "cannot write"),
        ("old.so", "./absent", "needs a C compiler"),
        ("old.so", "cc -labsent", "cannot link"),
    ],
)
def test_a_failed_export_changes_nothing(parse, tmp_path, monkeypatch, name, compiler, message):
    before = {tmp_path / "mine.h": "int mine;", tmp_path / "old.so": "old"}
    for path, text in before.items():
        path.write_text(text)
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(treadle.Error, match=message):
        treadle.export_library(treadle.compile(parse(NEGATION)), tmp_path / name)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_what_needs_python_is_refused(export):
    @R.function(pure=False)
    def calls(x: R.Tensor((2,), "float32")):
        return R.call_packed("mine", x, sinfo_args=R.Tensor((2,), "float32"))

    @R.function
    def takes_a_shape(s: R.Shape(["n"])):
        n = T.int64()
        return R.ones((n,), "float32")

    for function, message in (calls, "Python for the function 'mine'"), (takes_a_shape, "'s'"):
        with pytest.raises(treadle.Error, match=message):
            export(function.with_attr("global_symbol", "main"))


def test_the_manual_s_program_runs(parse, export):
    folder = export(parse("(float[b, 4] x) => (float[b, 4] y) { y = Neg(x) }")).path.parent
    [program] = re.findall(r"(?s)```c\n(.*?)```", (ROOT / "docs/deploy.md").read_text("utf-8"))
    (folder / "main.c").write_text(program)
    subprocess.run(["cc", *STRICT, "main.c", "./model.so"], cwd=folder, check=True)
    assert subprocess.check_output("./a.out", cwd=folder) == b"-1\n"


@pytest.mark.download
def test_the_example_runs_minilm(tmp_path):
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    compile_command(source, "-o", tmp_path / "minilm.so")
    command = ["cc", *STRICT, "-I.", ROOT / "examples/embed.c", "./minilm.so", "-lm", "-o", "embed"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ids = np.array([[101, 7592, 2088, 102]])
    printed = subprocess.check_output(["./embed", *map(str, ids[0])], cwd=tmp_path, env={})
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    total = onnxruntime.InferenceSession(source).run(None, feed)[0].sum((0, 1))
    np.testing.assert_allclose(
        np.float32(printed.split()), total / np.linalg.norm(total), atol=1e-5
    )
