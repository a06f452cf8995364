"""TVM's disco: a controller that tells several workers on this host to make the same call.

A call returns when every worker has finished it, so there is never anything to synchronise.
"""

from __future__ import annotations

import itertools
import operator
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from importlib import import_module
from multiprocessing import Pipe
from typing import Any

from treadle.errors import BadIndexError, BadValueError, Error, UnsupportedError
from treadle.runtime.device import Device
from treadle.runtime.distributed import collectives
from treadle.runtime.distributed.collectives import current_group
from treadle.runtime.distributed.worker import Command, Register, Reply, Worker
from treadle.runtime.machine import VirtualMachine
from treadle.runtime.module import load_module
from treadle.runtime.registry import ShapeTuple, get_global_func
from treadle.runtime.systems import system
from treadle.runtime.tensor import Tensor, empty, tensor

MAX_WORKERS = 16
"""Each pair of workers has a socket. More of them belong on MPI."""
_GRACE_SECONDS = 5.0
_SERVE = "import sys; from treadle.runtime.distributed.worker import serve; serve(int(sys.argv[1]))"


class DRef:
    """A value of which each worker has its own."""

    def __init__(self, session: Session, register: Register) -> None:
        self.session, self.register = session, register
        weakref.finalize(self, session._unused.append, register)

    def debug_get_from_remote(self, worker_id: int) -> Any:
        return self.session._ask(worker_id, _copied, self)

    def debug_copy_from(self, worker_id: int, value: Any) -> None:
        self.session._ask(worker_id, _fill, self, value)


class DPackedFunc(DRef):
    def __call__(self, *args: Any) -> DRef:
        return self.session.call_packed(self, *args)


class DModule(DRef):
    def __getitem__(self, name: str) -> DPackedFunc:
        return DPackedFunc(self.session, self.session._keep(operator.getitem, self, name))


class Session:
    """`num_groups` divides the workers into teams, within which `in_group` keeps a collective."""

    def __init__(self, num_workers: int, num_groups: int = 1) -> None:
        if not 1 <= num_workers <= MAX_WORKERS:
            raise BadValueError(f"a session has 1 to {MAX_WORKERS} workers, not {num_workers}")
        if num_groups < 1 or num_workers % num_groups:
            raise BadValueError(f"{num_workers} workers do not make {num_groups} equal groups")
        self.num_workers, self._team_size = num_workers, num_workers // num_groups
        self._numbers = itertools.count()
        self._unused: list[Register] = []
        self._cleanup = ExitStack()
        self._close = weakref.finalize(self, self._cleanup.close)
        self._threads = [ThreadPoolExecutor(1) for _ in range(num_workers)]
        for thread in self._threads:
            self._cleanup.callback(thread.shutdown, wait=False)
        links: list[dict[int, socket.socket]] = [{} for _ in range(num_workers)]
        for a, b in itertools.combinations(range(num_workers), 2):
            links[a][b], links[b][a] = socket.socketpair()
        self._workers = list(map(self._start, range(num_workers), links))

    def _start(self, rank: int, links: dict[int, socket.socket]) -> Callable[[Command], Reply]:
        raise UnsupportedError("a session is a ThreadedSession or a ProcessSession")

    def shutdown(self) -> None:
        self._close()

    # Commands

    def _run(
        self, ranks: Iterable[int], function: Any, args: Sequence[Any], result: Register | None
    ) -> list[Reply]:
        if not self._close.alive:
            raise Error("the session is shut down")
        unused = [self._unused.pop() for _ in range(len(self._unused) if result else 0)]
        command = Command(self._plain(function), self._plain(args), result, unused)
        running = {self._threads[r].submit(self._workers[r], command): r for r in ranks}
        try:
            finished = _finished(running)
        except BaseException:
            self.shutdown()
            raise
        replies = {running[future]: future.result() for future in finished}
        failures = [(rank, reply.error) for rank, reply in replies.items() if reply.error]
        if not failures:
            return list(replies.values())
        if len(replies) < len(running) or len({x.exchanges for x in replies.values()}) > 1:
            self.shutdown()  # the workers are out of step
        rank, error = failures[0]
        kind = type(error) if isinstance(error, Error) else Error
        raise kind(f"worker {rank} failed: {error}") from error

    def _plain(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return tuple(map(self._plain, value))
        if isinstance(value, DRef) and value.session is not self:
            raise BadValueError("a DRef belongs to the session that made it")
        return value.register if isinstance(value, DRef) else value

    def _keep(self, function: Any, *args: Any) -> Register:
        self._run(range(self.num_workers), function, args, result := Register(next(self._numbers)))
        return result

    def _ask(self, rank: int, function: Any, *args: Any) -> Any:
        if not 0 <= rank < self.num_workers:
            raise BadIndexError(f"there is no worker {rank} among {self.num_workers}")
        return self._run([rank], function, args, None)[0].value

    def call_packed(self, func: DRef | Callable[..., Any], *args: Any) -> DRef:
        return DRef(self, self._keep(func, *args))

    def get_global_func(self, name: str) -> DPackedFunc:
        return DPackedFunc(self, self._keep(get_global_func, name))

    def import_python_module(self, module_name: str) -> None:
        self.call_packed(import_module, module_name)

    def load_vm_module(self, path: str | os.PathLike[str], device: Device | None = None) -> DModule:
        return DModule(self, self._keep(_load_machine, os.path.abspath(path), device or Device()))

    def sync_worker_0(self) -> None:
        pass

    def _sync_worker(self, worker_id: int) -> None:
        pass

    # Tensors

    def empty(
        self,
        shape: Sequence[int],
        dtype: str,
        device: Device | None = None,
        worker0_only: bool = False,
        in_group: bool = True,
    ) -> DRef:
        """With `worker0_only`, the others hold None."""
        step = 1 if not worker0_only else self._team_size if in_group else self.num_workers
        return self.call_packed(_empty, tuple(shape), str(dtype), device or Device(), step)

    def copy_to_worker_0(self, host_array: Any, remote_array: DRef | None = None) -> DRef:
        remote = remote_array or self.empty(host_array.shape, host_array.dtype, worker0_only=True)
        remote.debug_copy_from(0, host_array)
        return remote

    def copy_from_worker_0(self, host_array: Tensor, remote_array: DRef) -> None:
        host_array.copyfrom(remote_array.debug_get_from_remote(0))

    # Collectives

    def init_ccl(self, ccl: str, *device_ids: int) -> None:
        """The collectives need no setting up, so this only refuses those of a GPU."""
        if ccl in ("nccl", "rccl"):
            raise UnsupportedError(f"workers run on the processor, so there is no {ccl}")

    def _collective(self, name: str, *args: Any) -> None:
        self.get_global_func(name)(*args)

    def broadcast_from_worker0(self, src: DRef, dst: DRef, in_group: bool = True) -> None:
        self._collective(collectives.BROADCAST, src, in_group, dst)

    def scatter_from_worker0(self, from_array: DRef, to_array: DRef, in_group: bool = True) -> None:
        self._collective(collectives.SCATTER, from_array, in_group, to_array)

    def gather_to_worker0(self, from_array: DRef, to_array: DRef, in_group: bool = True) -> None:
        self._collective(collectives.GATHER, from_array, in_group, to_array)

    def allgather(self, src: DRef, dst: DRef, in_group: bool = True) -> None:
        self._collective(collectives.ALLGATHER, src, in_group, dst)

    def allreduce(self, src: DRef, dst: DRef, op: str = "sum", in_group: bool = True) -> None:
        if op not in collectives.REDUCTIONS:
            raise BadValueError(f"`op` is one of {collectives.REDUCTIONS}, not {op!r}")
        kind = ShapeTuple([collectives.REDUCTIONS.index(op)])
        self._collective(collectives.ALLREDUCE, src, kind, in_group, dst)

    def broadcast(self, src: Any, dst: DRef | None = None, in_group: bool = True) -> DRef:
        """Give every worker a copy of the controller's array."""
        dst = dst or self.empty(src.shape, src.dtype)
        self.broadcast_from_worker0(self.copy_to_worker_0(src), dst, in_group=False)
        return dst

    def scatter(self, src: Any, dst: DRef | None = None, in_group: bool = True) -> DRef:
        """Give each worker one row of the controller's array."""
        dst = dst or self.empty(src.shape[1:], src.dtype)
        self.scatter_from_worker0(self.copy_to_worker_0(src), dst, in_group=False)
        return dst


def _finished(running: Iterable[Future[Reply]]) -> list[Future[Reply]]:
    """Wait for all; but once one has failed, only briefly, as the others may wait for it."""
    waiting, finished = set(running), list[Future[Reply]]()
    while waiting:
        has_failed = any(future.result().error for future in finished)
        done, waiting = wait(waiting, _GRACE_SECONDS if has_failed else None, FIRST_COMPLETED)
        if not done:
            break
        finished += done
    return finished


class ThreadedSession(Session):
    """Its workers are threads of this process, so they see the functions that it registers."""

    def _start(self, rank: int, links: dict[int, socket.socket]) -> Callable[[Command], Reply]:
        worker = Worker(rank, links, self._team_size)
        self._cleanup.callback(worker.close)
        return worker.obey


class ProcessSession(Session):
    """Each worker is a new Python process, which first imports the module `entrypoint`."""

    def __init__(
        self, num_workers: int, num_groups: int = 1, entrypoint: str = "tvm.exec.disco_worker"
    ) -> None:
        system.require_posix("a ProcessSession")
        self._entrypoint = entrypoint
        super().__init__(num_workers, num_groups)

    def _start(self, rank: int, links: dict[int, socket.socket]) -> Callable[[Command], Reply]:
        ours, theirs = Pipe()
        descriptors = {peer: link.fileno() for peer, link in links.items()}
        process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *descriptors.values()],
        )
        for step in ours.close, process.wait, process.kill:
            self._cleanup.callback(step)
        theirs.close()
        for link in links.values():
            link.close()
        ours.send((rank, descriptors, self._team_size, sys.path, self._entrypoint))

        def obey(command: Command) -> Reply:
            try:
                ours.send(command)
                reply: Reply = ours.recv()
            except (EOFError, OSError):
                return Reply(None, Error(f"its process ended with status {process.wait()}"), -1)
            return reply

        return obey


class SocketSession(Session):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(
            "workers on several hosts run on MPI: start the program with `mpiexec`, and use "
            "treadle.compile(module), or relax.VirtualMachine on each rank"
        )


# What workers run


def _copied(value: Any) -> Any:
    if isinstance(value, tuple) and not isinstance(value, ShapeTuple):
        return tuple(map(_copied, value))
    return tensor(value) if isinstance(value, Tensor) else value


def _fill(target: Any, source: Any) -> None:
    if not isinstance(target, Tensor):
        raise BadValueError(f"only a tensor can be filled, and the worker holds {target!r}")
    target.copyfrom(source)


def _empty(shape: Sequence[int], dtype: str, device: Device, step: int) -> Tensor | None:
    return None if current_group().rank % step else empty(shape, dtype, device)


def _load_machine(path: str, device: Device) -> VirtualMachine:
    return VirtualMachine(load_module(path), device)
