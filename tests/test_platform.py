"""Real models from end to end, through the installed command, on the systems other than Linux."""

import json
import shutil
import subprocess
import sysconfig

import numpy as np
import onnxruntime
import pytest
from models import WORKLOADS

import treadle

pytestmark = [pytest.mark.only_on("win32", "darwin"), pytest.mark.download]

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", "2")


def command(*arguments):
    program = shutil.which("treadle", path=sysconfig.get_path("scripts"))
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_model_matches_onnx_runtime_compiled_cached_and_saved(name, tmp_path, monkeypatch):
    path, feed = WORKLOADS[name].path(), WORKLOADS[name].inputs()
    [expected] = onnxruntime.InferenceSession(path).run(None, feed)

    def check(result):
        np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())

    np.savez(inputs := tmp_path / "inputs.npz", **feed)
    command("compile", path, "-o", saved := tmp_path / "модель 1.treadle")
    command("run", saved, "--input", inputs, "-o", outputs := tmp_path / "outputs.npz")
    check(*np.load(outputs).values())
    for mmap in False, True:
        check(*treadle.load(saved, mmap=mmap).run(feed).values())
    with monkeypatch.context() as patch:
        patch.setattr("treadle.driver.build.link", lambda *_, **__: pytest.fail("it is not cached"))
        check(*treadle.compile(path).run(feed).values())
    check(*treadle.InferenceSession(path).run(None, feed))


def test_the_command_generates_the_text_that_transformers_does(tmp_path):
    transformers = pytest.importorskip("transformers")
    prompt = "%PATH% and $PATH: 你好，你好，你好"  # to be neither expanded nor lost in a code page
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    network = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype="float32")
    given = tokenizer(prompt, return_tensors="pt")
    [tokens] = network.generate(**given, max_new_tokens=12, do_sample=False)
    expected = tokenizer.decode(tokens[given.input_ids.shape[1] :], skip_special_tokens=True)
    assert not expected.isascii()

    options = prompt, "--raw", "-n", 12, "--temperature", 0
    assert json.loads(command("generate", CHECKPOINT, *options, "--json"))["text"] == expected
    treadle.LanguageModel(CHECKPOINT).save(saved := tmp_path / "model.treadle")
    assert command("generate", saved, *options) == f"{expected}\n"
