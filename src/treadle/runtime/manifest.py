"""The JSON part of an artifact, which says what its pieces are and how to call them.

The reader passes over keys that it does not know, and raises `ValueError` for all else that the
writer could not have written.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from typing import Any, get_args

import numpy as np

from treadle.dtype import DataType
from treadle.runtime.device import GPUS
from treadle.runtime.executable import Executable
from treadle.runtime.gpu.program import CUBIN, IMAGE, POINTER, PTX, DeviceCode, DeviceKernel
from treadle.runtime.program import Instruction, Kind, Routine, StateSpec, Stretch, ValueSpec
from treadle.runtime.tensor import ALIGNMENT

_MAX_REGISTERS = 1 << 32
_ONLY_WITH_GPU = "device", "measured"
_PARAMETERS = frozenset([POINTER, IMAGE, "int64", "float32", "float64"])


def written(executable: Executable, place: Callable[[Any], list[int]]) -> bytes:
    """`place` stores some bytes as a piece, and gives its offset and size."""
    omitted = [] if executable.device_code else [*_ONLY_WITH_GPU]
    omitted += [] if executable.keeps_state else ["state"]

    def plain(record: Any) -> dict[str, Any]:
        return asdict(record, dict_factory=lambda kept: {k: v for k, v in kept if k not in omitted})

    manifest: dict[str, Any] = {
        "triple": executable.triple,
        "features": list(executable.features),
        "stretches": list(map(plain, executable.stretches)),
        "functions": {name: plain(f) for name, f in executable.functions.items()},
        "objects": list(map(place, executable.objects)),
        "pool": place(executable.pool),
        "constants": [place(c.reshape(-1).view(np.uint8)) for c in executable.constants],
    }
    if executable.has_intrinsics:
        manifest["has_intrinsics"] = True
    if executable.attachments:
        manifest["attachments"] = {name: place(x) for name, x in executable.attachments.items()}
    if executable.device_code:
        manifest["device_code"] = [
            {
                "kind": code.kind,
                "source": place(code.source.encode()),
                "kernels": {name: asdict(kernel) for name, kernel in code.kernels.items()},
                "arch": code.arch,
                "binaries": {form: place(content) for form, content in code.binaries.items()},
                "replays_graphs": code.replays_graphs,
            }
            for code in executable.device_code
        ]
    return json.dumps(manifest, allow_nan=False).encode()


def read(text: bytes, data: memoryview) -> Executable:
    def piece(place: Any) -> memoryview:
        start, size = _each(int, place)
        _require(start % ALIGNMENT == 0 and 0 <= start <= start + size <= len(data), "a piece")
        return data[start : start + size]

    record = json.loads(text)
    executable = Executable(
        _get(record, "triple", str),
        _each(str, _get(record, "features")),
        [bytes(piece(place)) for place in _get(record, "objects")],
        bytes(piece(_get(record, "pool"))),
        list(map(_stretch, _get(record, "stretches"))),
        {name: _routine(f) for name, f in _get(record, "functions", dict).items()},
        [np.frombuffer(piece(place), np.uint8) for place in _get(record, "constants")],
        device_code=[_device_code(code, piece) for code in _optional(record, "device_code", [])],
        has_intrinsics=_optional(record, "has_intrinsics", False),
        attachments={
            name: bytes(piece(at)) for name, at in _optional(record, "attachments", {}).items()
        },
    )
    kinds = {"cpu", *(code.kind for code in executable.device_code)}
    _require(all(s.device.partition(":")[0] in kinds for s in executable.stretches), "'device'")
    for routine in executable.functions.values():
        _require(_keeps_well(routine, executable), "'state'")
        for position, instruction in enumerate(routine.code):
            later = range(position + 1, len(routine.code))
            _require(_refers_well(instruction, later, executable), f"a {instruction.op!r}")
    return executable


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is not valid")


def _get(record: Any, key: str, kind: Any = list) -> Any:
    _require(
        isinstance(record, dict) and key in record and isinstance(record[key], kind), repr(key)
    )
    return record[key]


def _optional(record: Any, key: str, default: Any) -> Any:
    return _get(record, key, type(default)) if key in record else default


def _each(kind: Any, items: Any) -> tuple[Any, ...]:
    kinds = get_args(kind) or [kind]  # compared exactly, since a bool would pass for an int
    _require(isinstance(items, list) and all(type(item) in kinds for item in items), "a list")
    return tuple(items)


def _positions(record: Any, key: str, count: int) -> tuple[int, ...]:
    positions = _each(int, _get(record, key))
    _require(all(0 <= position < count for position in positions), repr(key))
    return positions


def _specs(record: Any, key: str) -> tuple[ValueSpec, ...]:
    specs = []
    for spec in _get(record, key):
        name, dtype, kind = (_get(spec, key, str) for key in ("name", "dtype", "kind"))
        _require(kind in get_args(Kind), f"the kind {kind!r}")
        shape, device = _each(int | str, _get(spec, "shape")), _optional(spec, "device", "cpu")
        specs.append(ValueSpec(name, dtype, shape, kind, device))
    return tuple(specs)


def _stretch(record: Any) -> Stretch:
    plan, run = _get(record, "plan", str), _get(record, "run", str | None)
    _require(bool(plan) and f"{plan}{run}".isprintable(), "a symbol")
    inputs, outputs = _specs(record, "inputs"), _specs(record, "outputs")
    changed = _positions(record, "written", len(inputs))
    is_number, device = _get(record, "returns_number", bool), _optional(record, "device", "cpu")
    measured = _positions(record, "measured", len(inputs)) if "measured" in record else ()
    return Stretch(plan, run, inputs, outputs, changed, is_number, device, measured)


def _device_code(record: Any, piece: Callable[[Any], memoryview]) -> DeviceCode:
    kind, source = _get(record, "kind", str), str(piece(_get(record, "source")), "utf-8")
    _require(kind in GPUS, f"the kind of GPU {kind!r}")
    kernels = {
        name: DeviceKernel(_each(str, _get(one, "parameters")), _each(str, _get(one, "messages")))
        for name, one in _get(record, "kernels", dict).items()
    }
    _require(all(_PARAMETERS.issuperset(one.parameters) for one in kernels.values()), "a kernel")
    binaries = {form: bytes(piece(at)) for form, at in _get(record, "binaries", dict).items()}
    _require(kind != "cuda" or binaries.keys() >= {CUBIN, PTX}, "'binaries'")
    arch, replays_graphs = _get(record, "arch", str), _get(record, "replays_graphs", bool)
    return DeviceCode(kind, source, kernels, arch, binaries, replays_graphs)


def _routine(record: Any) -> Routine:
    parameters, registers = _each(str, _get(record, "parameters")), _get(record, "registers", int)
    _require(len(parameters) <= registers < _MAX_REGISTERS, "'registers'")
    code = tuple(
        Instruction(
            _get(one, "op", str),
            _positions(one, "operands", registers),
            _positions(one, "results", registers),
            tuple(_get(one, "details")),
        )
        for one in _get(record, "code")
    )
    _require(bool(code) and code[-1].op in ("return", "tail_call"), "the end of a function")
    inputs, taken = _specs(record, "inputs"), _get(record, "input_layout")
    outputs, given = _specs(record, "outputs"), _get(record, "output_layout", int | list | None)
    _require(len(taken) == len(parameters) and _covers(taken, inputs), "'input_layout'")
    _require(_covers([] if given is None else given, outputs), "'output_layout'")
    state = tuple(map(_state, _optional(record, "state", [])))
    return Routine(parameters, registers, code, inputs, outputs, taken, given, state)


def _state(record: Any) -> StateSpec:
    name, dtype = (_get(record, key, str) for key in ("name", "dtype"))
    initial, axis = (_get(record, key, int | None) for key in ("initial", "axis"))
    return StateSpec(name, dtype, _each(int | str, _get(record, "shape")), initial, axis)


def _keeps_well(routine: Routine, executable: Executable) -> bool:
    def is_valid(spec: StateSpec) -> bool:
        if spec.initial is None:
            return spec.axis is None or 0 <= spec.axis < len(spec.shape)
        size = math.prod(_each(int, list(spec.shape))) * DataType(spec.dtype).numpy.itemsize
        sizes = dict(enumerate(constant.size for constant in executable.constants))
        return spec.axis is None and sizes.get(spec.initial) == size

    is_passed = len(routine.state) <= min(len(routine.inputs), len(routine.outputs))
    return is_passed and all(map(is_valid, routine.state))


def _covers(layout: Any, specs: Collection[ValueSpec]) -> bool:
    def leaves(part: Any) -> list[Any]:
        return [leaf for x in part for leaf in leaves(x)] if isinstance(part, list) else [part]

    return leaves(layout) == list(range(len(specs)))


def _refers_well(one: Instruction, later: Sequence[int], executable: Executable) -> bool:
    stretches, constants = executable.stretches, executable.constants
    match one.op, one.details:
        case "run", [int(number)] if 0 <= number < len(stretches):
            stretch = stretches[number]
            counts = len(stretch.inputs), len(stretch.outputs)
            return (len(one.operands), len(one.results)) == counts
        case "constant", [int(number), str(dtype), shape] if 0 <= number < len(constants):
            size = math.prod(_each(int, shape)) * DataType(dtype).numpy.itemsize
            return min(shape, default=0) >= 0 and size == constants[number].size
        case "closure", [str(name)]:
            return name in executable.functions
        case (("branch" | "jump"), [int(target)]):
            return target in later
    return one.op not in ("run", "constant", "closure", "branch", "jump")
