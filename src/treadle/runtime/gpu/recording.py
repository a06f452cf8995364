"""Records what a stretch asks of a GPU.

The stretch's native code runs once for a set of sizes. Its pointers are tags that say which memory
is meant, and the functions that it calls by name write down commands.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from treadle.errors import BadValueError, Error, UnsupportedError
from treadle.runtime.gpu import program
from treadle.runtime.gpu.commands import Address, Command, Copy, Graph, Image, Launch, Space
from treadle.runtime.gpu.program import DeviceKernel
from treadle.runtime.native import FAULT_VALUES, formatted
from treadle.runtime.registry import register_global_func
from treadle.runtime.tensor import ALIGNMENT

FAULT_RECORD = struct.Struct(f"=ii{FAULT_VALUES}q")

_OFFSET_BITS, _NUMBER_BITS = 40, 20
_CODES = {"float32": "f", "float64": "d"}

_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def tag(space: Space, number: int = 0, offset: int = 0) -> int:
    """A pointer for native code to add to and pass on."""
    return (space << _NUMBER_BITS | number) << _OFFSET_BITS | offset


class Recording:
    def __init__(self, kernels: Mapping[str, DeviceKernel], arena_bytes: int) -> None:
        self.commands: list[Command] = []
        self.arena_bytes = 0
        """With the scratch memory, which lies after the stretch's own tensors."""
        self._kernels, self._where = kernels, ""
        self._checked: list[Launch] = []
        """The launches that can fail. The site of each is its position, from 1."""
        self._images: list[Image] = []
        self._tops = [self._reach(arena_bytes)]
        """Where the free part of the arena starts, under each live allocation and over all."""

    @contextmanager
    def in_progress(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    # What native code calls. `program.py` says what each means.

    def mark(self, where: str) -> None:
        self._where = where

    def launch(self, name: str, *words: Any) -> None:
        blocks, threads, shared_bytes, given = words[:3], words[3:6], words[6], words[7:]
        if min(*blocks, *threads) <= 0:
            return
        kernel, site = self._kernels[name], struct.pack("i", len(self._checked) + 1)
        own = (self._argument(*pair) for pair in zip(kernel.parameters, given, strict=True))
        arguments = Address(Space.FAULT), site, *own
        launch = Launch(name, blocks, threads, shared_bytes, arguments, self._where)
        self.commands.append(launch)
        if kernel.messages:
            self._checked.append(launch)

    def copy(self, target: ctypes.c_void_p, source: ctypes.c_void_p, size: int) -> None:
        if size > 0:
            self.commands.append(Copy(self._memory(target), self._memory(source), size))

    def allocate(self, size: int) -> int:
        start = self._tops[-1]
        self._tops.append(self._reach(start + max(size, 0)))
        return tag(Space.ARENA, 0, start)

    def allocate_image(self, dtype: str, height: int, width: int) -> int:
        self._images.append(Image(dtype, height, width, len(self._tops)))
        self._tops.append(self._tops[-1])
        return tag(Space.IMAGE, len(self._images) - 1)

    def release(self) -> None:
        self._tops.pop()

    def _reach(self, end: int) -> int:
        end += -end % ALIGNMENT
        if end >> _OFFSET_BITS:
            raise Error("there is not enough memory to run the model on inputs of this size")
        self.arena_bytes = max(self.arena_bytes, end)
        return end

    def _argument(self, kind: str, value: Any) -> Address | Image | bytes:
        if kind in (program.POINTER, program.IMAGE):
            return self._memory(value)
        if kind in _CODES:
            return struct.pack(_CODES[kind], value)
        return struct.pack("Q", value % 2**64)

    def _memory(self, pointer: ctypes.c_void_p) -> Address | Image:
        rest, offset = divmod(pointer.value or 0, 1 << _OFFSET_BITS)
        space, number = divmod(rest, 1 << _NUMBER_BITS)
        if pointer.value and not Space.NULL < space < Space.FAULT:
            raise BadValueError("a kernel on a GPU takes tensors, and cannot take a bare address")
        if space == Space.IMAGE:
            return self._images[number]
        return Address(Space(space), number, offset)

    # What the runtime asks of a finished recording.

    @property
    def can_fail(self) -> bool:
        return bool(self._checked)

    def error(self, record: bytes) -> Error | None:
        """What a fault record says."""
        site, position, *values = FAULT_RECORD.unpack(record)
        if not site:
            return None
        launch = self._checked[site - 1]
        text = formatted(self._kernels[launch.kernel].messages[position], values)
        return BadValueError(f"{launch.where}: {text}" if launch.where else text)

    def make_graph(self, sizes: Sequence[int], inputs: int) -> None:
        """Join the commands into one, which works on copies of the operands in the arena.

        A graph keeps the addresses that it was made with. `sizes` has those of the operands.
        """
        staged: dict[int, Address] = {}

        def moved(memory: Any) -> Any:
            if not (isinstance(memory, Address) and memory.space is Space.OPERAND):
                return memory
            if memory.number not in staged:
                staged[memory.number] = Address(Space.ARENA, 0, self.arena_bytes)
                self._reach(self.arena_bytes + sizes[memory.number])
            return Address(Space.ARENA, 0, staged[memory.number].offset + memory.offset)

        def fixed(command: Command) -> Command:
            if isinstance(command, Copy):
                return Copy(moved(command.target), moved(command.source), command.size)
            assert isinstance(command, Launch)
            return replace(command, arguments=tuple(map(moved, command.arguments)))

        graph = Graph(tuple(map(fixed, self.commands)))
        pairs = [(n, Address(Space.OPERAND, n), twin) for n, twin in staged.items() if sizes[n]]
        self.commands = [
            *(Copy(twin, operand, sizes[n]) for n, operand, twin in pairs if n < inputs),
            graph,
            *(Copy(operand, twin, sizes[n]) for n, operand, twin in pairs if n >= inputs),
        ]


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if (recording := _current.get()) is None:
            raise UnsupportedError("a kernel on the CPU cannot call one on a GPU")
        return method(recording, *args)

    return call


for _name, _method in {
    program.MARK: Recording.mark,
    program.LAUNCH: Recording.launch,
    program.COPY: Recording.copy,
    program.ALLOCATE: Recording.allocate,
    program.ALLOCATE_IMAGE: Recording.allocate_image,
    program.RELEASE: Recording.release,
}.items():
    register_global_func(_name, _recorded(_method))  # type: ignore[arg-type]
