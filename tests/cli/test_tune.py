"""`treadle tune`, from the command line to the next compilation. The tests say what is faster."""

import json
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

import treadle
from treadle.tuning import confirmation
from treadle.tuning.bench import Bench

MODEL = """<ir_version: 9, opset_import: ["": 18]>
main (float[rows, 16] x, float[16, 40] w) => (float[rows, 40] y) { y = MatMul(x, w) }"""


@pytest.fixture
def rigged(tmp_path, monkeypatch):
    """Each candidate beats the default. Ctrl-C comes during the third."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    seen, whole = set(), SimpleNamespace(ratio=0.5)
    won = SimpleNamespace(ratio=0.5, is_won=lambda margin: True)

    def race(bench, subject, records, rounds):
        assert subject.sizes == (50,)
        if records[0].steps not in seen and len(seen) == 3:
            raise KeyboardInterrupt
        seen.add(records[0].steps)
        return [[0.5 if record.choices else 1.0] * rounds for record in records]

    monkeypatch.setattr(Bench, "race", race)
    monkeypatch.setattr(confirmation, "Race", lambda *times: won)
    monkeypatch.setattr(confirmation._Heats, "ratio", lambda heats: whole.ratio)
    return whole


def compiled():
    treadle.compile("model.onnx").save("model.treadle")
    with open("model.treadle", "rb") as file:
        return file.read()


def test_what_is_found_before_ctrl_c_is_confirmed_and_then_compiled(rigged, command):
    before = compiled()
    report = json.loads(command("tune model.onnx --budget 30 --size rows=50 --json"))
    assert report["tuning"].items() >= {"trials": 3, "kept": 1, "interrupted": True}.items()
    assert report["latency"]["speedup"] == 2
    assert compiled() != before
    model, random = treadle.load("model.treadle"), np.random.default_rng(0)
    for rows in 0, 1, 50, 333:
        x, w = random.random((rows, 16), np.float32), random.random((16, 40), np.float32)
        np.testing.assert_allclose(model(x, w), x @ w, rtol=1e-5)


def test_a_winner_that_the_model_does_not_bear_out_changes_nothing(rigged, command):
    before, rigged.ratio = compiled(), 1.01
    assert "the whole model is no faster" in command("tune model.onnx --budget 30 --size rows=50")
    assert compiled() == before


@pytest.mark.parametrize("budget", ["0", "nan", "inf"])
def test_a_budget_is_a_positive_number(command, budget):
    assert "positive number of seconds" in command(f"tune model.onnx --budget {budget}", 1)
