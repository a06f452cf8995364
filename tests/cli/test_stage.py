"""`treadle show`."""

import json

import onnx.parser
import pytest

from treadle.ir.structural import assert_structural_equal
from treadle.script import from_source
from tvm import tir

MODEL = """<ir_version: 9, opset_import: ["": 18]>
main (float[4, 24] x) => (float[4, 24] y) { a = Softmax(x)  b = Transpose(a)  y = Relu(x) }"""


@pytest.fixture
def texts(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    return lambda options: json.loads(command(f"show model.onnx --json {options}"))["texts"]


def test_every_listed_stage_can_be_shown(texts, command):
    names = [row["name"] for row in json.loads(command("show model.onnx --list --json"))["stages"]]
    assert len(names) == len(set(names))
    shown = {name: "".join(texts(f"--stage {name}").values()) for name in names}
    assert "softmax" in shown["imported"]
    assert "softmax" not in shown["DeadCodeElimination"]
    assert "T.vectorized" in shown["tir.FlattenBuffer"]
    assert "T.vectorized" not in shown["tir.VectorizeLoop"]
    assert " x float>" in shown["llvm"]
    assert "relu" in shown["asm"]


def test_every_stage_of_a_gpu_can_be_shown(texts, command):
    listed = json.loads(command("show model.onnx --target cuda --list --json"))["stages"]
    shown = {
        name: "".join(texts(f"--target cuda --stage {name}").values())
        for name in (row["name"] for row in listed)
    }
    assert "threadIdx.x" in shown["scheduled"]
    assert "T.block" not in shown["tir.ThreadSync"]
    assert "__global__ void" in shown["source"]


def test_the_trace_turns_the_kernel_into_the_scheduled_one(texts):
    [(name, trace)] = texts("--stage trace").items()
    before, after = (
        from_source(texts(f"--stage {stage} --kernel {name}")[name])
        for stage in ("kernels", "scheduled")
    )
    namespace, sch = {"tir": tir}, tir.Schedule(before)
    exec(trace, namespace)
    namespace["apply_trace"](sch)
    assert_structural_equal(sch.mod["main"].body, after.body, map_free_vars=True)


def test_an_unknown_stage_or_kernel_is_answered_with_the_known_ones(texts, command):
    assert "there are imported, " in command("show model.onnx --stage nothing", 1)
    assert "there are relu" in command("show model.onnx --stage asm --kernel main", 1)
