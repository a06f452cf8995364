"""Calls a stretch: checks the arguments, allocates the results, and makes one native call."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadDtypeError, BadTypeError, BadValueError, Error
from treadle.runtime.device import wrong_device
from treadle.runtime.interrupts import INTERRUPTED, reraise
from treadle.runtime.native import Fault, Library
from treadle.runtime.program import Stretch, ValueSpec
from treadle.runtime.registry import ShapeTuple
from treadle.runtime.tensor import Tensor, address, aligned_empty, as_array, device_of, handle_of

REMEMBERED_PLANS = 256
_INT64 = range(-(2**63), 2**63)
_ALIGN_RESULTS_FROM = 1 << 16
"""The size in bytes from which aligning a result saves more time than it takes."""
_NO_MEMORY = "there is not enough memory to run the model on inputs of this size"


@dataclass(frozen=True, slots=True)
class _Plan:
    """All that follows from the sizes of the inputs."""

    words: bytes
    arena_bytes: int
    shapes: list[tuple[int, ...]]
    """The words of each output."""
    outputs: list[Callable[[], Any]]
    """Each gives a new tensor to fill, or the value of a shape or a scalar."""


class _Workspace:
    """What one call has to itself."""

    __slots__ = ("_arena", "arena_address", "arena_bytes", "fault", "fault_address")

    def __init__(self, arena_bytes: int) -> None:
        self._arena, self.fault = aligned_empty([arena_bytes], np.dtype(np.uint8)), Fault()
        self.arena_bytes = arena_bytes
        # ctypes passes a reference on as it is, and would convert any other pointer at each call.
        self.arena_address = ctypes.byref(ctypes.c_char.from_address(address(self._arena)))
        self.fault_address = ctypes.byref(self.fault)


class Memory:
    """The weights of an executable, and the workspaces that its stretches take turns to use."""

    def __init__(self, constants: Sequence[NDArray[Any]]) -> None:
        self._constants = constants
        self.constant_addresses = packed(list(map(address, constants)))
        self.idle: list[_Workspace] = []

    def take_workspace(self, arena_bytes: int) -> _Workspace:
        try:
            if (idle := self.idle.pop()).arena_bytes >= arena_bytes:
                return idle
            del idle  # before its successor is allocated
        except IndexError:
            pass
        return _Workspace(arena_bytes)


class NativeFunction:
    """Any number of threads may call this at once."""

    def __init__(self, stretch: Stretch, library: Library, memory: Memory) -> None:
        self.stretch, self.memory = stretch, memory
        # With no parameters declared, ctypes converts nothing: each argument is a pointer already.
        self._run = stretch.run and library.function(stretch.run, ctypes.c_int32)
        planner = Planner(stretch, library.function(stretch.plan, ctypes.c_int32))
        self.plan = lru_cache(REMEMBERED_PLANS)(planner)
        self._inputs = [
            (position, DataType(spec.dtype).numpy if spec.kind == "tensor" else None)
            for position, spec in enumerate(stretch.inputs)
        ]
        tensors = sum(spec.kind == "tensor" for spec in stretch.inputs + stretch.outputs)
        self._packed_addresses = struct.Struct(f"{tensors}P").pack

    def call(self, values: Sequence[Any]) -> list[Any]:
        """From one value for each input to one for each output.

        This is most of the time of a small model, so the usual case takes as few steps as it can.
        """
        written, ndarray = self.stretch.written, np.ndarray
        words, addresses, copies, results = [], [], [], []
        for position, dtype in self._inputs:
            value = values[position]
            if dtype is None:
                words.append(words_of(self.stretch.inputs[position], value, position in written))
                continue
            if type(value) is Tensor:
                value = value.array
            is_usual = type(value) is ndarray and value.dtype == dtype and value.flags.c_contiguous
            if not is_usual or position in written:
                copies.append(value := dense_input(self.stretch, position, dtype, value))
            words.append(value.shape)
            addresses.append(address(value))
        plan = self.plan(*words)
        try:
            for output in plan.outputs:
                results.append(result := output())
                if type(result) is ndarray:
                    addresses.append(address(result))
        except (MemoryError, ValueError):
            raise Error(_NO_MEMORY) from None
        self.launch(plan, addresses)
        return results

    def launch(self, plan: _Plan, addresses: Sequence[int]) -> None:
        """Run on dense tensors of the plan's shapes and the stretch's dtypes, inputs first."""
        if not self._run:
            return
        try:
            space = (memory := self.memory).take_workspace(plan.arena_bytes)
        except (MemoryError, ValueError):
            raise Error(_NO_MEMORY) from None
        pointers, constants = self._packed_addresses(*addresses), memory.constant_addresses
        if self._run(space.fault_address, plan.words, pointers, constants, space.arena_address):
            if space.fault.message == INTERRUPTED.encode():
                reraise()
            raise space.fault.error()
        memory.idle.append(space)

    def values(self, values: Sequence[Any]) -> list[Any]:
        """As `call`, but gives `Tensor`s for arrays."""
        if self.stretch.returns_number:
            return [self.call(values)[0].item()]
        return [Tensor(x) if type(x) is np.ndarray else x for x in self.call(values)]


def dense_input(stretch: Stretch, position: int, dtype: np.dtype[Any], value: Any) -> NDArray[Any]:
    """An input on the host as kernels read it, which may take a copy."""
    spec = stretch.inputs[position]
    if isinstance(value, Tensor):
        _require_host(spec, value)
    try:
        array = as_array(value)
    except Error as error:
        _require_host(spec, value)
        raise BadTypeError(f"{spec.name}: {error}") from None
    if array.dtype not in (dtype, dtype.newbyteorder()):
        raise BadDtypeError(f"{spec.name} must be {spec.dtype}, but is {array.dtype}")
    try:
        dense = np.asarray(array, dtype, order="C")
    except MemoryError:
        raise Error(f"there is not enough memory for a dense copy of {spec.name}") from None
    if position in stretch.written and not (dense is array and array.flags.writeable):
        raise BadValueError(f"{spec.name} is written to, so it must be contiguous and writable")
    return dense


def _require_host(spec: ValueSpec, value: Any) -> None:
    if (where := device_of(value)).type != "cpu":
        raise wrong_device(spec.name, where, "the CPU")


@dataclass(frozen=True, eq=False)
class Planner:
    stretch: Stretch
    native: Any

    def __call__(self, *inputs: tuple[int, ...]) -> _Plan:
        """Takes the words of each input."""
        for spec, shape in zip(self.stretch.inputs, inputs, strict=True):
            if spec.kind == "tensor" and len(shape) != len(spec.shape):
                raise BadValueError(
                    f"{spec.name} must have rank {len(spec.shape)}, shape "
                    f"({', '.join(map(str, spec.shape))}), but has rank {len(shape)}, shape {shape}"
                )
        counts = [1 if spec.kind == "scalar" else len(spec.shape) for spec in self.stretch.outputs]
        fault, planned = Fault(), (ctypes.c_int64 * (1 + sum(counts)))()
        given = packed([word for words in inputs for word in words])
        if self.native(ctypes.byref(fault), given, planned):
            raise fault.error()
        remaining = iter(planned[1:])
        shapes = [tuple(islice(remaining, count)) for count in counts]
        return _Plan(given, planned[0], shapes, list(map(_output, self.stretch.outputs, shapes)))


def packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def words_of(spec: ValueSpec, value: Any, is_written: bool = False) -> tuple[int, ...]:
    """A float travels as the bits of a double, and an array for a handle as its address."""
    if type(value) is int and spec.dtype == "int64" and spec.kind == "scalar" and value in _INT64:
        return (value,)  # a size, which one stretch hands to the next
    value = value.item() if isinstance(value, np.generic) else value
    if spec.dtype == "handle":
        value = handle_of(value, spec.name, is_written)
    elif spec.dtype == "bool" and isinstance(value, int):
        value = int(value != 0)
    try:
        if spec.kind == "shape":
            extents = struct.unpack(f"{len(spec.shape)}q", packed(value))
            if min(extents, default=0) >= 0:
                return extents
        elif DataType(spec.dtype).is_float:
            return struct.unpack("q", struct.pack("d", value))
        elif DataType(spec.dtype).limits[0] <= value <= DataType(spec.dtype).limits[1]:
            return struct.unpack("q", struct.pack("q" if value < 0 else "Q", value))
    except (struct.error, TypeError, ValueError, OverflowError):
        pass
    shape = f"a shape of {len(spec.shape)} extents that are not negative"
    expected = shape if spec.kind == "shape" else f"a scalar of {spec.dtype}"
    is_kind = isinstance(value, tuple | list) if spec.kind == "shape" else type(value) is int
    error = BadValueError if is_kind else BadTypeError
    raise error(f"{spec.name} must be {expected}, but is {value!r}")


def _output(spec: ValueSpec, words: tuple[int, ...]) -> Callable[[], Any]:
    if spec.kind == "shape":
        return partial(ShapeTuple, words)
    dtype = DataType(spec.dtype)
    if spec.kind == "tensor":
        is_large = math.prod(words) * dtype.itemsize >= _ALIGN_RESULTS_FROM
        return partial(aligned_empty if is_large else np.empty, words, dtype.numpy)
    [value] = struct.unpack(
        "d" if dtype.is_float else "q" if dtype.is_signed else "Q", packed(words)
    )
    return lambda: bool(value) if dtype.is_bool else value
