"""Kernels that are compiled in other processes, and kernels that the cache shares."""

import logging
import os
import subprocess
import sys
from concurrent.futures import Future

import numpy as np
import pytest
from tvm.script import relax as R
from tvm.script import tir as T

import treadle
import tvm
from treadle.backend import kernel_code
from treadle.codegen import workers
from treadle.codegen.workers import worker_pool
from treadle.driver.build import build
from treadle.runtime import host, store
from tvm import relax

X = np.linspace(-1, 1, 24, dtype="float32").reshape(3, 8)


@pytest.fixture(autouse=True)
def a_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_MOST_WORKERS", 2)
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))


@pytest.fixture
def compiled_here(monkeypatch):
    """The kernels that this process has compiled."""
    names, compile_here = [], kernel_code.KernelCode._here
    monkeypatch.setattr(
        kernel_code.KernelCode, "_here", lambda self, x: names.append(x) or compile_here(self, x)
    )
    return names


def network(name="x", scale=1.0, last=relax.op.tanh):
    x = relax.Var(name, R.Tensor((tvm.tir.Var(f"{name}_rows", "int64"), 8), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        dense = relax.op.matmul(x, relax.const(np.eye(8, dtype="float32") * scale))
        builder.emit_func_output((relax.op.nn.softmax(dense), last(x)))
    return builder.get()


def check(model, scale=1.0, last=np.tanh):
    powers = np.exp(X * scale)
    np.testing.assert_allclose(model(X), [powers / powers.sum(1)[:, None], last(X)], rtol=1e-5)


def test_workers_give_the_same_code_and_outlast_a_refused_kernel(compiled_here, monkeypatch):
    @T.prim_func
    def launches(a: T.Buffer(4, "int32")):
        for i in T.thread_binding(4, "threadIdx.x"):
            a[i] = i

    with tvm.transform.PassContext(disabled_pass=["tir.VectorizeLoop"]):
        expected = build(network())
        compiled_here.clear()
        monkeypatch.setattr(Future, "cancel", lambda self: False)  # so the worker gets them all
        with worker_pool():
            with pytest.raises(treadle.Error, match="bound to a GPU thread"):
                build(launches)
            found = build(network())
    assert compiled_here == ["launches"]
    assert found.objects == expected.objects
    check(treadle.Model(found))


@pytest.mark.only_on("linux", "darwin")
@pytest.mark.parametrize("program", ["/bin/false", "/bin/echo", "/no/such/python"])
def test_the_work_of_a_dead_worker_is_done_here(monkeypatch, program):
    monkeypatch.setattr(sys, "executable", program)
    monkeypatch.setattr(Future, "cancel", lambda self: not workers.current_pool().size)
    with worker_pool():
        check(treadle.compile(network(), cache=False))


def test_what_a_worker_logs_is_logged_here(caplog):
    with workers.worker() as worker, caplog.at_level(logging.INFO):
        worker.call(logging.getLogger("treadle.autoschedule").info, "%d%% refused", 5)
    assert caplog.record_tuples == [("treadle.autoschedule", logging.INFO, "5% refused")]


def test_models_share_the_kernels_that_differ_only_in_names(compiled_here):
    check(treadle.compile(network()))
    compiled_here.clear()
    other = treadle.compile(network("y", 2.0, relax.op.exp))
    assert compiled_here == ["exp"]
    check(other, 2.0, np.exp)
    assert b"treadle.softmax" in other._executable.render("ll")


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"cache": False}, {}),
        ({"target": "llvm -mcpu=generic"}, {}),
        ({}, {"config": {"tir.instrument_bound_checkers": True}}),
        ({}, {"opt_level": 0}),
    ],
)
def test_a_kernel_is_not_shared_with_another_kind_of_build(compiled_here, options, context):
    treadle.compile(network())
    compiled_here.clear()
    with tvm.transform.PassContext(**context):
        check(treadle.compile(network(scale=2.0), **options), 2.0)
    assert "tanh" in compiled_here


def test_a_damaged_kernel_is_compiled_again(tmp_path):
    treadle.compile(network())
    parts = list(tmp_path.glob("parts/*/*"))
    assert len(parts) >= 3
    for number, part in enumerate(parts):
        part.write_bytes([b"", part.read_bytes()[:-1], b"x" + part.read_bytes()[1:]][number % 3])
    check(treadle.compile(network(scale=2.0)), 2.0)


def test_the_kernels_stay_within_their_share_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PARTS_CAPACITY", 0)
    for number in range(600):
        store.keep(b"code", number)
    assert len(list(tmp_path.glob("parts/*/*"))) <= 256


def test_a_forked_process_leaves_its_parents_pool_alone(monkeypatch):
    with worker_pool() as parents:
        monkeypatch.setattr(os, "getpid", lambda: parents.owner + 1)
        with worker_pool() as own:
            assert own is not parents


def test_a_thread_compiles_after_the_main_one_has_returned():
    program = """if True:
        import numpy, threading

        def serve():
            threading.main_thread().join()
            import treadle
            from treadle import relax

            x = relax.Var("x", relax.TensorStructInfo([2], "float32"))
            builder = relax.BlockBuilder()
            with builder.function("main", [x]):
                y = x
                for _ in range(100):
                    y = builder.emit(relax.op.add(y, x))
                builder.emit_func_output(relax.op.negative(y))
            print(treadle.compile(builder.get(), cache=False)(numpy.float32([1, 2])))

        threading.Thread(target=serve).start()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[-101. -202.]\n", "")
