"""Concurrent callers, the size of the pool, `fork` and exit."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import treadle
from treadle.runtime import threads

PRELUDE = """
import os, sys, threading, numpy as np, treadle
model = treadle.load(sys.argv[1])
inputs = np.arange(4 * 256).reshape(4, 256) % 11, np.ones((4, 256, 1), "float32")
expected = model(*inputs)[1]
def is_right():
    return np.allclose(model(*inputs)[1], expected, rtol=1e-5)
def keep_calling():
    while True:
        model(*inputs)
"""


@pytest.fixture
def set_num_threads():
    before = threads.num_threads()
    yield treadle.set_num_threads
    treadle.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_callers_at_once_each_get_their_own_answer_or_error(model, encoder, set_num_threads, count):
    set_num_threads(count)

    def call(seed):
        ids, mask = encoder.inputs(1 + seed % 3, 40 + seed, seed)
        if seed % 4:
            return encoder.check(model(ids, mask), ids, mask)
        ids[-1, -1] = 100 + seed
        with pytest.raises(treadle.Error, match=f"but is {100 + seed}$"):
            model(ids, mask)
        return None

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(60)))


@pytest.mark.parametrize("count", [0, -1, 257, 2.0, "2", None])
def test_a_bad_number_of_threads_is_refused(count):
    before = threads.num_threads()
    with pytest.raises(treadle.Error, match="the number of threads"):
        treadle.set_num_threads(count)
    assert threads.num_threads() == before


def test_the_environment_gives_the_default(monkeypatch):
    monkeypatch.setattr(threads, "_threads", None)
    monkeypatch.delenv("TREADLE_NUM_THREADS", raising=False)
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    assert threads.num_threads() == 3
    monkeypatch.setenv("TREADLE_NUM_THREADS", "7")
    assert threads.num_threads() == 7
    monkeypatch.setenv("TREADLE_NUM_THREADS", "many")
    with pytest.raises(
        treadle.Error, match="TREADLE_NUM_THREADS must be from 1 to 256, not 'many'"
    ):
        threads.num_threads()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_pool_grows_when_it_is_asked_to(python, saved):
    script = """
before = len(os.listdir("/proc/self/task"))
treadle.set_num_threads(3)
print(is_right(), len(os.listdir("/proc/self/task")) - before)
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="1") == "True 2"


def test_a_child_works_though_its_parent_was_in_the_middle_of_a_call(python, saved):
    script = """
import signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(5):
    if not (child := os.fork()):
        signal.alarm(60)
        fresh = treadle.load(sys.argv[1])
        os._exit(0 if is_right() and np.allclose(fresh(*inputs)[1], expected, rtol=1e-5) else 1)
    assert os.waitpid(child, 0)[1] == 0
print(is_right())
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="3") == "True"


def test_the_interpreter_exits_cleanly_while_a_model_runs(python, saved):
    script = """
for _ in range(2):
    threading.Thread(target=keep_calling, daemon=True).start()
print(is_right())
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="3") == "True"
