"""`treadle check`, on compilers that these tests break in one place each."""

import json
from pathlib import Path

import onnx.parser
import pytest
import torch

from treadle import tir
from treadle.cli import main
from treadle.frontend.building.builder import Builder
from treadle.ir.expr import Op
from treadle.ir.transform import Pass
from treadle.ir.traversal import rewrite
from treadle.lowering.pipeline import Step
from treadle.relax import op

MODEL = """<ir_version: 9, opset_import: ["": 18]>
main (float[n, 8] x) => (float[n, 8] y, float[n, 8] fine)
{
    [unused] waste = Tanh(x)
    [wave] a = Sin(x)
    [pack] s = SequenceConstruct(a, x)
    [place] zero = Constant<value_int = 0>()
    [unpack] b = SequenceAt(s, zero)
    [size] fine = Abs(x)
    [sum] c = Add(b, fine)
    [squash] d = Tanh(c)
    [negate] e = Neg(d)
    [again] y = Tanh(e)
}"""
ODD_NAME = '<b>"squash"\n\x1b[31m'
TANH, ATAN = Op.get("tir.tanh"), Op.get("tir.atan")


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[7].name = ODD_NAME
    onnx.save(model, "model.onnx")


def spoiled(kernel):
    def swap(part):
        return part.replace(op=ATAN) if isinstance(part, tir.Call) and part.op is TANH else None

    return rewrite(kernel, swap)


@pytest.fixture
def spoil(monkeypatch):
    """Makes a pass or a step of lowering turn tanh into atan, in kernels with a certain name."""
    run, apply = Pass.__call__, Step.apply

    def arrange(culprit, prefix=""):
        def run_badly(step, mod):
            mod = run(step, mod)
            for var, func in list(mod.functions.items()) * (step.info.name == culprit):
                if isinstance(func, tir.PrimFunc) and var.name_hint.startswith(prefix):
                    mod[var] = spoiled(func)
            return mod

        def apply_badly(step, func):
            return spoiled(apply(step, func)) if step.info.name == culprit else apply(step, func)

        monkeypatch.setattr(Pass, "__call__", run_badly)
        monkeypatch.setattr(Step, "apply", apply_badly)

    return arrange


@pytest.fixture
def failure(capsys):
    def run(model):
        with pytest.raises(SystemExit) as stop:
            main(["check", model, "--json"])
        out, err = capsys.readouterr()
        assert stop.value.code == 1
        return json.loads(out), err

    return run


def test_a_right_model_passes(command):
    report = json.loads(command("check model.onnx --size n=3 --json"))
    assert [(row["name"], row["shape"]) for row in report["outputs"]] == [
        ("y", [3, 8]),
        ("fine", [3, 8]),
    ]
    assert report["check"]["passed"]
    assert report["check"]["difference"] < 1e-6
    assert "first_node" not in report


@pytest.mark.parametrize(
    ("culprit", "prefix"),
    [
        ("AnnotateTIROpPattern", ""),
        ("FuseTIR", "fused"),  # it shows only while the node's operand is not an output
        ("ApplyDefaultSchedules", ""),
        ("tir.VectorizeLoop", ""),
    ],
)
def test_the_first_node_and_pass_are_named(spoil, failure, culprit, prefix):
    spoil(culprit, prefix)
    report, message = failure("model.onnx")
    assert (report["first_node"]["name"], report["first_node"]["operator"]) == (ODD_NAME, "Tanh")
    assert report["first_pass"]["name"] == culprit
    assert message.splitlines() == [
        "error: ONNX Runtime gives other values for 'y'",
        f"the first node that differs is {ODD_NAME!r} (Tanh)",
        f"the first pass that changed the answer is {culprit}",
    ]


def test_a_wrong_converter_is_no_fault_of_a_pass(monkeypatch, failure):
    call = Builder.call
    monkeypatch.setattr(
        Builder, "call", lambda b, build, *args: call(b, {op.sin: op.cos}.get(build, build), *args)
    )
    report, message = failure("model.onnx")
    assert (report["first_node"]["name"], report["first_pass"]["name"]) == ("wave", "imported")
    assert "no pass changed the answer" in message


def test_a_fault_of_the_cached_build_alone_is_said_to_be_that(spoil, failure, monkeypatch, command):
    run = Pass.__call__
    spoil("FuseTIR")
    assert "for 'y'; `treadle check` finds" in command("run model.onnx --check", 1)
    command("run model.onnx --check --tolerance 0.5")
    monkeypatch.setattr(Pass, "__call__", run)
    assert "a fresh build agrees" in failure("model.onnx")[1]
    command("check model.onnx --no-cache")


def test_a_script_is_compared_with_its_unoptimised_build(spoil, failure):
    Path("model.py").write_text(
        "from tvm.script import relax as R\n"
        "@R.function\n"
        "def main(x: R.Tensor([9], 'float32')): return R.tanh(x + x)"
    )
    spoil("FuseTIR")
    report, _ = failure("model.py")
    assert report["check"]["reference"] == "the unoptimised build"
    assert report["first_pass"]["name"] == "FuseTIR"


def test_an_exported_program_is_compared_with_pytorch(spoil, failure, command):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(8, 8)

        def forward(self, x, scale):
            left, right = self.project(x).relu_().chunk(2, dim=1)
            return {
                "y": (left * scale + right).tanh().neg(),
                "none": None,
                "top": x.max(1).indices,
            }

    shapes = {0: torch.export.Dim("n")}, None
    program = torch.export.export(Network(), (torch.ones(3, 8), 2), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    assert "reference=PyTorch" in command("run model.pt2 --check --no-cache")
    spoil("FuseTIR", "fused")
    report, _ = failure("model.pt2")
    assert (report["first_node"]["name"], report["first_pass"]["name"]) == ("tanh", "FuseTIR")


def test_a_short_float_has_a_looser_tolerance(command):
    onnx.save(onnx.parser.parse_model(MODEL.replace("float[", "float16[")), "model.onnx")
    assert "tolerance=0.01  passed=True" in command("check model.onnx")


@pytest.fixture
def quantized():
    """`Sin` magnifies the last bit of `Tanh`, so some elements of `q` round the other way."""
    text = """<ir_version: 9, opset_import: ["": 19]>
    main (float[64, 64] x) => (int8[64, 64] q, float[64, 64] y)
    <float gain = {1000}, float scale = {0.008}, int8 zero = {0}> {
        t = Tanh(x)
        m = Mul(t, gain)
        s = Sin(m)
        [round] q = QuantizeLinear(s, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        [last] y = Cos(d)
    }"""
    onnx.save(onnx.parser.parse_model(text), "quantized.onnx")
    return "quantized.onnx"


def test_a_step_in_a_quantised_tensor_is_rounding(quantized, command, capsys):
    verdict = json.loads(command(f"check {quantized} --json"))["check"]
    assert verdict["passed"]
    assert 1e-3 < verdict["difference"] < verdict["tolerance"] < 0.03
    with pytest.raises(SystemExit):
        main(["run", quantized, "--check", "--tolerance", "1e-4"])


def test_a_fault_within_the_cost_of_rounding_is_still_found(quantized, monkeypatch, failure):
    call = Builder.call

    def slightly_off(b, f, *args, **attrs):
        result = call(b, f, *args, **attrs)
        return call(b, op.multiply, result, 1.002) if f is op.cos else result

    monkeypatch.setattr(Builder, "call", slightly_off)
    report, _ = failure(quantized)
    assert 0 < report["check"]["difference"] < 0.01
    assert report["first_node"]["difference"] < 0.01
    assert report["check"]["tolerance"] == 1e-4


def test_a_saved_model_is_refused(command):
    command("compile model.onnx -o model.treadle")
    for line in "check model.treadle", "run model.treadle --check":
        assert "give the model that it came from" in command(line, 1)
