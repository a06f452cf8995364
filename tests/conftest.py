import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import treadle
from treadle.errors import UnsupportedError
from treadle.runtime.device import Device


def pytest_collection_finish():
    """Walking PyTorch and the collected tests again and again would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("only_on"):
        if sys.platform not in mark.args:
            pytest.skip(f"only on {' and '.join(mark.args)}")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TREADLE_TUNING_DIR", raising=False)
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_workers():
    """The tests keep every core busy already, so workers would only add the cost of starting."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.codegen.workers._MOST_WORKERS", 0)
        yield


def device_or_skip(kind):
    device = Device(kind)
    try:
        device.require()
    except UnsupportedError as error:
        pytest.skip(str(error))
    return device


@pytest.fixture(scope="session")
def opencl():
    return device_or_skip("opencl")


@pytest.fixture(scope="session", params=["opencl", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """A test that takes this runs on OpenCL and on CUDA, wherever there is such a device."""
    return device_or_skip(request.param)


@pytest.fixture(scope="session")
def python():
    """Runs a script in a new process, which must end well and in silence. Gives what it prints."""

    def run(script, *arguments, **environment):
        done = subprocess.run(
            [sys.executable, "-c", script, *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny language model: its `folder`, transformers' `model` and `tokenizer`, and our `lm`."""
    import tiny_checkpoint

    model, tokenizer = tiny_checkpoint.save(folder := tmp_path_factory.mktemp("checkpoint"))
    lm = treadle.LanguageModel(folder)
    return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer, lm=lm)
