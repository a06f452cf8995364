"""A worker of a disco session, with registers of values and a socket to each other worker."""

from __future__ import annotations

import selectors
import signal
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from treadle.errors import BadValueError, Error
from treadle.runtime import host, threads
from treadle.runtime.distributed.group import Group, Parcels, session_group


@dataclass(frozen=True)
class Register:
    number: int


@dataclass(frozen=True)
class Command:
    """Call a function, and keep its result in a register, or else send that back."""

    function: Register | Callable[..., Any]
    args: Sequence[Any]
    result: Register | None
    unused: Sequence[Register]


@dataclass(frozen=True)
class Reply:
    value: Any
    error: Exception | None
    exchanges: int
    """How many the worker has begun."""


class Worker(Group):
    def __init__(self, rank: int, links: Mapping[int, socket.socket], team_size: int) -> None:
        self.rank, self.size, self.team_size = rank, len(links) + 1, team_size
        self._links, self._exchanges = links, 0
        self._registers: dict[Register, Any] = {}
        for link in links.values():
            link.setblocking(False)

    def obey(self, command: Command) -> Reply:
        session_group.set(self)
        for register in command.unused:
            self._registers.pop(register, None)
        try:
            function, *args = map(self._fetched, [command.function, *command.args])
            value = function(*args)
        except Exception as error:
            return Reply(None, error, self._exchanges)
        if command.result is not None:
            self._registers[command.result], value = value, None
        return Reply(value, None, self._exchanges)

    def _fetched(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return tuple(map(self._fetched, value))
        return self._registers[value] if isinstance(value, Register) else value

    def exchange(self, outgoing: Parcels, incoming: Parcels) -> None:
        """The lengths go first, so that workers which disagree cannot misread each other."""
        self._exchanges += 1
        lengths = {peer: np.zeros(1, np.int64) for peer in incoming}
        self._transfer({peer: np.array([x.nbytes]) for peer, x in outgoing.items()}, lengths)
        for peer, [length] in lengths.items():
            if length != incoming[peer].nbytes:
                self.close()
                raise BadValueError(
                    f"worker {peer} sends {length} bytes, not {incoming[peer].nbytes}"
                )
        self._transfer(outgoing, incoming)

    def _transfer(self, outgoing: Parcels, incoming: Parcels) -> None:
        left = {
            (peer, event): array.reshape(-1).view(np.uint8).data
            for event, parcels in [
                (selectors.EVENT_WRITE, outgoing),
                (selectors.EVENT_READ, incoming),
            ]
            for peer, array in parcels.items()
            if array.size
        }
        while left:
            for peer, event in self._ready(left):
                link, rest = self._links[peer], left.pop((peer, event))
                move = link.recv_into if event == selectors.EVENT_READ else link.send
                try:
                    moved = move(rest)
                except BrokenPipeError:
                    moved = 0
                if not moved:
                    raise Error(f"worker {peer} is gone")
                if moved < len(rest):
                    left[peer, event] = rest[moved:]

    def _ready(self, wanted: Collection[tuple[int, int]]) -> list[tuple[int, int]]:
        masks: dict[int, int] = {}
        for peer, event in wanted:
            masks[peer] = masks.get(peer, 0) | event
        with selectors.DefaultSelector() as selector:
            for peer, mask in masks.items():
                selector.register(self._links[peer], mask, peer)
            ready = {key.data: mask for key, mask in selector.select()}
        return [(peer, event) for peer, event in wanted if ready.get(peer, 0) & event]

    def close(self) -> None:
        """This wakes whoever waits on a link, at either end."""
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        for link in self._links.values():
            link.close()


def serve(descriptor: int) -> None:
    """Obey the controller until it hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the controller decides what an interrupt ends
    with suppress(EOFError, ConnectionError), Connection(descriptor) as controller:
        rank, links, team_size, sys.path, entrypoint = controller.recv()
        worker = Worker(rank, {r: socket.socket(fileno=fd) for r, fd in links.items()}, team_size)
        threads.limit_default(max(1, host.usable_cores() // worker.size))
        import_module(entrypoint)
        while True:
            controller.send(worker.obey(controller.recv()))
