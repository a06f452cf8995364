"""MPI's world as a group, and how a job ends when one of its ranks does.

No rank blocks inside MPI. It polls, so that it can give up its core, and can notice that the rank
which it waits for has failed or left. A rank that does either tells all the others so.
"""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.errors import UnsupportedError
from treadle.runtime import host, threads
from treadle.runtime.distributed.group import Group, Parcels
from treadle.runtime.systems import system

A = TypeVar("A")
R = TypeVar("R")

_SPIN_SECONDS, _NAP_SECONDS = 0.02, 0.001
_GRACE_SECONDS = 5.0
"""How long a rank that has failed waits to hear that all the others have too."""
_MESSAGE_BYTES = 1 << 30
"""Longer arrays go in pieces, since many libraries count in 32 bits."""
_NATIVE = {np.dtype(name) for name in ("float32", "float64", "int32", "int64")}


class _Notice(NamedTuple):
    collectives: int
    """How many the rank has taken part in."""
    failure: str | None
    """None if the rank is leaving in good order."""


class _Witness:
    """A shell that prints a message if this process dies, since MPICH's launcher names no rank.

    It holds the launcher's connection open, so the job is torn down only once it has spoken.
    """

    def __init__(self, message: str) -> None:
        script = 'read -r _ || { echo "$0" >&2; sleep 0.2; }'
        self._shell = None
        if connection := os.environ.get("PMI_FD"):
            command = ["/bin/sh", "-c", script, message]
            self._shell = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[int(connection)]
            )

    def dismiss(self) -> None:
        if self._shell is not None:
            self._shell.communicate(b"\n")
            self._shell = None


class World(Group):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._data, self._control = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._data.Get_rank(), self._data.Get_size()
        self.team_size = self.size
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._teams = {tuple(range(self.size)): self._data}
        self._collectives = 0
        self._notices: dict[int, _Notice] = {}
        self._lock = threading.RLock()
        self._share_cores()
        self._witness = _Witness(self._obituary(self.rank, "it was killed, or crashed"))
        atexit.register(self._leave)

    def _share_cores(self) -> None:
        """Ranks that may run on the same cores of a host divide them."""
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        here = self._mpi.Get_processor_name()
        everyone = self._data.allgather((here, mine))
        rivals = sum(name == here and not cores.isdisjoint(mine) for name, cores in everyone)
        threads.limit_default(max(1, host.usable_cores() // rivals))

    # Collectives

    def exchange(self, outgoing: Parcels, incoming: Parcels) -> None:
        self._wait(
            [
                start(piece, peer)
                for start, parcels in [(self._data.Irecv, incoming), (self._data.Isend, outgoing)]
                for peer, array in parcels.items()
                for piece in _pieces(array.reshape(-1).view(np.uint8))
            ]
        )

    def native_sum(self, part: NDArray[Any], total: NDArray[Any], ranks: Sequence[int]) -> bool:
        if part.dtype not in _NATIVE:
            return False
        if (team := self._teams.get(key := tuple(ranks))) is None:
            self.barrier()  # so that all are there for the call that blocks
            team = self._teams[key] = self._data.Split(ranks[0], self.rank)
        pairs = zip(_pieces(part.reshape(-1)), _pieces(total.reshape(-1)), strict=True)
        self._wait([team.Iallreduce(given, result) for given, result in pairs])
        return True

    def _wait(self, requests: list[Any]) -> None:
        self._collectives += 1
        is_done, patience = self._mpi.Request.Testall, time.monotonic() + _SPIN_SECONDS
        while not is_done(requests):
            if time.monotonic() < patience:
                os.sched_yield()
                continue
            self._listen()
            for rank, notice in self._notices.items():
                if notice.collectives < self._collectives:
                    self._abort(rank, notice.failure or "it ended while the others still needed it")
            # A nap would slow a long transfer, whose every step needs a poll.
            if not any(is_done(requests) for _ in range(100)):
                time.sleep(_NAP_SECONDS)

    # Failing and leaving

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error inside is raised if every rank has one at the same point, or ends the job."""
        try:
            yield
        except Exception as error:
            self._fail(error)
            raise

    def guarded(self, function: Callable[[A], R]) -> Callable[[A], R]:
        """A function that all ranks run `together`, and the threads of each in turn."""

        def call(argument: A) -> R:
            with self._lock, self.together():
                return function(argument)

        return call

    def barrier(self) -> None:
        self._wait([self._data.Ibarrier()])

    def _fail(self, error: BaseException) -> None:
        failure = f"{type(error).__name__}: {error}"
        notices = self._confer(failure, time.monotonic() + _GRACE_SECONDS)
        alike = [x for x in notices if x.failure and x.collectives == self._collectives]
        if len(alike) < len(self._others):
            self._abort(self.rank, failure)

    def _leave(self) -> None:
        if not self._mpi.Is_finalized():
            if (uncaught := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
                self._fail(uncaught)
            self._confer(None, float("inf"))
        self._witness.dismiss()

    def _confer(self, failure: str | None, deadline: float) -> list[_Notice]:
        """Tell every other rank, and give what they have told this one by the deadline."""
        notice = _Notice(self._collectives, failure)
        sending = [self._control.isend(tuple(notice), rank) for rank in self._others]
        while time.monotonic() < deadline:
            self._listen()
            if self._mpi.Request.Testall(sending) and len(self._notices) == len(self._others):
                break
            time.sleep(_NAP_SECONDS)
        heard, self._notices = self._notices, {}
        for rank, other in heard.items():
            if other.failure and not failure:
                self._abort(rank, other.failure)
        return list(heard.values())

    def _listen(self) -> None:
        for rank in self._others:
            if rank not in self._notices and (message := self._control.improbe(rank)):
                self._notices[rank] = _Notice(*message.recv())

    def _obituary(self, rank: int, reason: str) -> str:
        return f"error: rank {rank} of {self.size} failed: {reason}"

    def _abort(self, rank: int, reason: str) -> NoReturn:
        sys.stdout.flush()
        print(self._obituary(rank, reason), file=sys.stderr, flush=True)
        self._witness.dismiss()
        time.sleep(0.1)  # for the launcher to pass that on
        self._mpi.COMM_WORLD.Abort(1)
        raise SystemExit(1)


def _pieces(flat: NDArray[Any]) -> list[NDArray[Any]]:
    step = _MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


@cache
def world() -> World:
    """The first call starts MPI, and every rank must make it."""
    system.require_posix("running on a mesh")
    try:
        mpi = import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"running on a mesh needs MPI: pip install 'treadle[mpi]' ({error})"
        ) from error
    return World(mpi)
