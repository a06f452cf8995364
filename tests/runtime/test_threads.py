"""Concurrent callers, the size of the pool, `fork` and exit."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_all_start_methods

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm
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


@pytest.mark.only_on("linux")  # it counts threads in /proc
def test_the_pool_grows_when_it_is_asked_to(python, saved):
    script = """
before = len(os.listdir("/proc/self/task"))
treadle.set_num_threads(3)
print(is_right(), len(os.listdir("/proc/self/task")) - before)
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="1") == "True 2"


@pytest.mark.only_on("linux")  # it counts threads in /proc
def test_an_executable_with_its_own_number_of_threads_changes_no_other(python, saved):
    script = """
from dataclasses import replace
from treadle.runtime import artifact
def workers_started(threads):
    before = len(os.listdir("/proc/self/task"))
    own = treadle.Model(replace(artifact.read(sys.argv[1]), threads=threads))
    assert np.allclose(own(*inputs)[1], expected, rtol=1e-5)
    return len(os.listdir("/proc/self/task")) - before
print(workers_started(3), workers_started(None), workers_started(3), end=" ")
treadle.set_num_threads(2)
print(workers_started(1), workers_started(None))
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="1") == "2 0 0 0 1"


@pytest.mark.only_on("linux", "darwin")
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


def test_python_runs_while_a_kernel_does():
    @T.prim_func
    def churn(A: T.Buffer((2, 1 << 16), "float32"), rounds: T.int64):
        for _, row, i in T.grid(rounds, 2, 1 << 16):
            A[row, i] = A[1 - row, i] + T.float32(1)

    kernel, seen_midway = tvm.compile(churn), False
    with ThreadPoolExecutor(1) as pool:
        for rounds in 30, 300, 3000, 30000:
            counters = np.zeros((2, 1 << 16), "float32")
            call = pool.submit(kernel, counters, rounds)
            while not call.done():
                seen_midway |= bool(0 < counters[1, 0] < 2 * rounds)
            if seen_midway:
                break
    assert seen_midway


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*get_all_start_methods()}))
def test_multiprocessing_takes_a_model_to_its_workers(python, saved, method):
    script = """
import multiprocessing, warnings
warnings.simplefilter("ignore", DeprecationWarning)
with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
    results = pool.starmap(model, [inputs] * 3)
print([np.allclose(result[1], expected, rtol=1e-5) for result in results], is_right())
"""
    printed = python(PRELUDE + script, saved, method, TREADLE_NUM_THREADS="2")
    assert printed == "[True, True, True] True"


def test_ctrl_c_stops_a_loop_of_calls_and_does_no_harm(python, saved):
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
for delay in range(20):
    try:
        threading.Timer(delay / 2000, signal.raise_signal, [signal.SIGINT]).start()
        keep_calling()
    except KeyboardInterrupt:
        assert is_right()
print("done")
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="3") == "done"


@pytest.mark.only_on("linux")  # it reads the states of threads in /proc
def test_idle_workers_go_to_sleep_and_wake(python, saved):
    script = """
import pathlib, time
def others():
    tasks = [t for t in pathlib.Path("/proc/self/task").iterdir() if t.name != str(os.getpid())]
    lines = [line for task in tasks for line in (task / "status").read_text().splitlines()]
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]
def settled():
    while True:
        before, _, after = others(), time.sleep(0.05), others()
        if before == after and "running" not in str(after):
            return after
asleep = settled()
print(is_right(), settled() != asleep)
"""
    assert python(PRELUDE + script, saved, TREADLE_NUM_THREADS="3") == "True True"


def test_ctrl_c_waits_until_llvm_has_been_left(python):
    script = """
import signal
from treadle.runtime.native import uninterrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with uninterrupted():
        signal.raise_signal(signal.SIGINT)
        print("finished")
    print("went on")
except KeyboardInterrupt:
    print("stopped", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert python(script) == "finished\nstopped True"
