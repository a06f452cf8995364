"""TVM's way: one module for all workers, which a disco session runs."""

import os

import numpy as np
import pytest
from sharded_programs import Program, attention, mlp
from tvm.runtime import disco

import tvm
from tvm import relax

transform = relax.distributed.transform


def run_lowered(session, program, path, before=()):
    """Worker 0 alone has the inputs. Gives what each worker returns."""
    steps = [*before, transform.PropagateSharding(), transform.LowerDistIR()]
    tvm.compile(tvm.transform.Sequential(steps)(program.mod), "llvm").export_library(path)
    inputs = [session.copy_to_worker_0(x, session.empty(x.shape, x.dtype)) for x in program.inputs]
    results = session.load_vm_module(path)["main"](*inputs)
    return [results.debug_get_from_remote(n) for n in range(session.num_workers)]


@pytest.mark.parametrize(
    "before", [[], [relax.transform.LegalizeOps()]], ids=["operators", "kernels"]
)
@pytest.mark.parametrize(("make", "size"), [(mlp, 3), (attention, 2)])
def test_one_module_serves_workers_whose_parts_differ(tmp_path, make, size, before):
    program = make((size,))
    for results in run_lowered(disco.ThreadedSession(size), program, tmp_path / "m.so", before):
        program.check(results)


def test_processes_get_equal_parts_by_scatter(tmp_path):
    p = Program((2,))
    inner = p.split(p.matmul(p.input(3, 4), p.input(4, 6)), 1)
    p.finish(p.matmul(inner, p.input(6, 5)))
    for results in run_lowered(disco.ProcessSession(2), p, tmp_path / "m.so"):
        p.check(results)


def test_collectives_keep_to_their_group():
    session, rows = (
        disco.ThreadedSession(4, num_groups=2),
        np.int32([[1, -2], [2, -5], [3, 0], [8, 1]]),
    )
    own, out, joined = (
        session.scatter(rows),
        session.empty([2], "int32"),
        session.empty([8], "int32"),
    )
    session.allreduce(own, out, "avg")
    assert [out.debug_get_from_remote(n).numpy().tolist() for n in (1, 2)] == [[1, -3], [5, 0]]
    session.allgather(own, joined, in_group=False)
    assert joined.debug_get_from_remote(3).numpy().tolist() == rows.ravel().tolist()
    first = session.empty([4], "int32", worker0_only=True)
    session.gather_to_worker0(own, first)
    assert first.debug_get_from_remote(2).numpy().tolist() == [3, 0, 8, 1]
    assert first.debug_get_from_remote(3) is None


def test_a_session_outlives_an_error_that_all_workers_have():
    session = disco.ThreadedSession(2)
    with pytest.raises(ValueError, match=r"worker \d failed: no function is registered"):
        session.get_global_func("absent")
    assert session.broadcast(np.float32([3])).debug_get_from_remote(1).numpy() == 3


def test_a_worker_that_dies_is_named_and_the_rest_are_stopped():
    session = disco.ProcessSession(2, entrypoint="os")
    pids = list(map(session.call_packed(os.getpid).debug_get_from_remote, range(2)))
    os.kill(pids[1], 9)
    with pytest.raises(tvm.TVMError, match="worker 1 failed: its process ended with status -9"):
        session.empty([1], "float32")
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    with pytest.raises(tvm.TVMError, match="shut down"):
        session.empty([1], "float32")


def test_several_hosts_are_for_mpi():
    with pytest.raises(NotImplementedError, match="mpiexec"):
        disco.SocketSession(2, 1, 1, "localhost", 0)
