"""Calls the functions of an executable that uses a GPU, and decides which GPU that is.

A place is a device as a program names it. "cuda:1" is that device. "cuda" is the one at home: that
of the arguments, or else the lowest that the virtual machine was given, or else the first.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle.errors import Error
from treadle.runtime import primitives
from treadle.runtime.calling import (
    ArrayFunction,
    flat_arguments,
    flattened,
    machine_arguments,
    nested,
)
from treadle.runtime.device import Device, device, wrong_device
from treadle.runtime.gpu.commands import Space
from treadle.runtime.gpu.memory import Block
from treadle.runtime.gpu.program import MOVE
from treadle.runtime.gpu.recording import tag
from treadle.runtime.gpu.resident import Resident
from treadle.runtime.gpu.stretch import DeviceFunction, HostFunction
from treadle.runtime.gpu.tensor import DeviceTensor
from treadle.runtime.interpreter import Interpreter, Native, wrong_count
from treadle.runtime.native import Library
from treadle.runtime.program import Routine, Stretch, ValueSpec
from treadle.runtime.stretch import Memory, packed
from treadle.runtime.tensor import Tensor, adopted_if_on_gpu

if TYPE_CHECKING:
    from treadle.runtime.executable import Executable

_Homes = Mapping[str, Device]
"""The device at home, for each kind of GPU that the executable uses."""


class Dispatcher:
    """Keeps an interpreter for each choice of homes, and a resident for each device."""

    def __init__(self, executable: Executable, library: Library) -> None:
        # Not the executable itself, which holds this: a cycle would keep the GPU's memory.
        self._routines, self._stretches = executable.functions, executable.stretches
        self._constants, self._library = executable.constants, library
        self._code = {code.kind: code for code in executable.device_code}
        self._memory = Memory(self._constants)
        self._weights = packed([tag(Space.WEIGHT, n) for n in range(len(self._constants))])
        self._residents: dict[Device, Resident] = {}
        self._interpreters: dict[tuple[Device, ...], Interpreter] = {}
        self._lock = threading.Lock()

    def on_arrays(self, name: str) -> ArrayFunction:
        """As `calling.on_arrays`. If any input is on a GPU, the outputs stay where they belong."""
        routine, defaults = self._routines[name], self._homes(())
        takes_objects = any(spec.kind == "object" for spec in routine.inputs)

        def call(values: Sequence[Any]) -> list[Any]:
            inputs = list(map(_argument, routine.inputs, values))
            homes = _homes_of(routine, inputs, defaults)
            interpreter = self._interpreter(homes)
            outputs = _called(interpreter, name, routine, inputs)
            given = {x.pointer.block for x in inputs if isinstance(x, DeviceTensor)}
            if not given:
                return [x.numpy() if isinstance(x, Tensor) else x for x in outputs]
            # What a Python function gave, it may also have kept.
            taken = None if takes_objects or interpreter.calls_python else given
            return [
                _owned(x, _device_at(homes, spec, x), taken) if isinstance(x, Tensor) else x
                for spec, x in zip(routine.outputs, outputs, strict=True)
            ]

        return call

    def on_tensors(self, name: str, devices: Sequence[Device]) -> Callable[..., Any]:
        """As `calling.on_tensors`. A `Tensor` has been put somewhere, and must be in its place."""
        routine, defaults = self._routines[name], self._homes(devices)
        layout = routine.output_layout

        def call(*args: Any) -> Any:
            if len(args) != len(routine.parameters):
                raise wrong_count(name, routine, len(args))
            given = flat_arguments(routine, args)
            for spec, value in zip(routine.inputs, given, strict=True):
                if type(value) is Tensor and spec.device not in ("", "cpu"):
                    raise wrong_device(f"input {spec.name!r}", value.device, spec.device)
            inputs = list(map(_argument, routine.inputs, given))
            homes = _homes_of(routine, inputs, defaults)
            outputs = _called(self._interpreter(homes), name, routine, inputs)
            for position, (spec, value) in enumerate(zip(routine.outputs, outputs, strict=True)):
                if isinstance(value, Tensor):
                    outputs[position] = _moved(value, _device_at(homes, spec, value))
            return None if layout is None else nested(layout, outputs)

        return call

    def _homes(self, devices: Sequence[Device]) -> _Homes:
        """It fails now, and not at the first call, if a driver or a device is missing."""
        given = {one.type: one for one in sorted(devices, key=lambda one: -one.index)}
        homes = {kind: given.get(kind, Device(kind)) for kind in self._code}
        for home in homes.values():
            home.require()
        return homes

    def _interpreter(self, homes: _Homes) -> Interpreter:
        if (key := tuple(homes.values())) not in self._interpreters:
            with self._lock:
                natives = [self._native(stretch, homes) for stretch in self._stretches]
                table = _primitives(homes)
                interpreter = Interpreter(self._routines, natives, self._constants, table)
                self._interpreters.setdefault(key, interpreter)
        return self._interpreters[key]

    def _native(self, stretch: Stretch, homes: _Homes) -> Native:
        if stretch.device == "cpu":
            return HostFunction(stretch, self._library, self._memory)
        where = _resolved(homes, stretch.device)
        if where not in self._residents:
            self._residents[where] = Resident(self._code[where.type], self._constants, where.driver)
        return DeviceFunction(stretch, self._library, self._weights, self._residents[where])


def _argument(spec: ValueSpec, value: Any) -> Any:
    """An array on the host stays as it is, for the stretch to tell if it can be written to."""
    try:
        return adopted_if_on_gpu(value) if spec.kind == "tensor" else value
    except Error as error:
        raise type(error)(f"input {spec.name!r}: {error}") from None


def _called(interpreter: Interpreter, name: str, routine: Routine, inputs: list[Any]) -> list[Any]:
    if (number := routine.sole_stretch) is not None:
        return interpreter.natives[number].values(inputs)
    result = interpreter.call(name, machine_arguments(routine, inputs))
    return list(flattened(routine.output_layout, result, "the result"))


def _homes_of(routine: Routine, inputs: Sequence[Any], defaults: _Homes) -> _Homes:
    chosen: dict[str, Device] = {}
    for spec, value in zip(routine.inputs, inputs, strict=True):
        if not (isinstance(value, DeviceTensor) and spec.device):
            continue
        if spec.device == value.device.type and spec.device in defaults:
            wanted = chosen.setdefault(spec.device, value.device)
        else:
            wanted = device(spec.device)
        if value.device != wanted:
            raise wrong_device(f"input {spec.name!r}", value.device, wanted)
    return {**defaults, **chosen}


def _resolved(homes: _Homes, place: str) -> Device:
    return homes.get(place) or device(place)


def _device_at(homes: _Homes, spec: ValueSpec, value: Tensor) -> Device:
    """Where an output belongs."""
    return _resolved(homes, spec.device) if spec.device else value.device


def _moved(value: Tensor, target: Device) -> Tensor:
    return value if value.device == target else value.copyto(target)


def _owned(value: Tensor, target: Device, taken: set[Block] | None) -> Any:
    """An output that shares no memory with those `taken`, or with anything if they are unknown."""
    if target.type == "cpu":
        return value.numpy()
    if taken is None or not isinstance(value, DeviceTensor) or value.pointer.block in taken:
        return value.copyto(target)
    taken.add(value.pointer.block)
    return _moved(value, target)


def _primitives(homes: _Homes) -> Mapping[str, Callable[..., Any]]:
    """With several kinds of GPU, explicit storage is on the host, which each of them can read."""
    first, *others = homes.values()
    return {
        **primitives.PRIMITIVES,
        **primitives.allocators(Device() if others else first),
        MOVE: lambda place, data: _moved(primitives.as_tensor(data), _resolved(homes, place)),
    }
