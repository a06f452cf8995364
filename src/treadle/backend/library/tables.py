"""Writes an executable's routines as C data, in the form that program.h declares."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from itertools import count

from treadle.backend.library.header import string
from treadle.dtype import FLOAT64, INT64, DataType
from treadle.errors import UnsupportedError
from treadle.runtime.executable import Executable
from treadle.runtime.extensions import probes
from treadle.runtime.interpreter import MAX_DEPTH
from treadle.runtime.model import ENTRY
from treadle.runtime.program import (
    NO_ROOM,
    UNKNOWN_RANK,
    Instruction,
    Layout,
    Routine,
    StateSpec,
    Stretch,
    ValueSpec,
)
from treadle.runtime.writes import WRITE_INPUTS

WEIGHTS_FILE, NATIVES = "weights.bin", "treadle_natives"

_PLAIN = {
    "identity": "MOVE",
    "relax.shape_of": "SHAPE_OF",
    "relax.shape_to_tensor": "SHAPE_TO_TENSOR",
    "relax.tensor_to_shape": "TENSOR_TO_SHAPE",
}
_WITHOUT_STATE = """const char *PREFIX_run(const DLTensor *inputs, DLManagedTensor **outputs) {
  return enter(&program, NULL, inputs, outputs);
}
"""
_WITH_STATE = """State *PREFIX_state_new(void) { return new_state(&program); }
void PREFIX_state_reset(State *state) { reset_state(&program, state); }
void PREFIX_state_free(State *state) { reset_state(&program, state), free(state); }

const char *PREFIX_run(State *state, const DLTensor *inputs, DLManagedTensor **outputs) {
  return enter(&program, state, inputs, outputs);
}
"""


def source(executable: Executable, prefix: str, offsets: Sequence[int]) -> str:
    """The library's C file. `offsets` says where each constant lies in the file of weights."""
    main, names = executable.routine(ENTRY), _reachable(executable)
    for spec in main.own_inputs + main.own_outputs:
        _require_tensor(spec, is_input=spec in main.inputs)
    for name in names:
        _require_inputs_unchanged(executable, name)
    numbers = {name: number for number, name in enumerate(names, 1)}
    routines = [_routine(r, numbers) for r in (_flattened(main), *map(executable.routine, names))]
    extensions = [
        _braced(string(name), *place)
        for name, *place in probes(executable.triple)
        if name in executable.needed_features
    ]
    inputs = [_spec(f"input {s.name!r}", "tensor", s.dtype, len(s.shape)) for s in main.own_inputs]
    code = [one for name in names for one in executable.routine(name).code]
    used, counters = ({one.details[0] for one in code if one.op == op} for op in ("run", "count"))
    stretches = [_stretch(s) if n in used else "{0}" for n, s in enumerate(executable.stretches)]
    # The linker puts .lrodata last, so that code need not reach across gigabytes of it.
    return f"""#include "entry.c"

__asm__(".pushsection .lrodata, \\"a\\"; .balign 256; weights: .incbin \\"{WEIGHTS_FILE}\\"; "
        ".popsection");
extern const char weights[] __attribute__((visibility("hidden")));
extern const Natives {NATIVES}[];
static _Atomic int64_t counters[{max(counters, default=0) + 1}];

static const Program program = {{
{_counted("Spec", inputs)},
{_array("Routine", routines)},
{_array("Stretch", stretches)},
{NATIVES},
{_array("void *const", [f"weights + {offset}" for offset in offsets])},
{_array("Extension", [*extensions, "{0}"])},
{MAX_DEPTH},
counters,
{len(main.state)},
{_array("Kept", [_kept(spec, main) for spec in main.state])},
{string(NO_ROOM)}}};

const char *const {prefix}_input_names[] = {_names(main.own_inputs)};
const char *const {prefix}_output_names[] = {_names(main.own_outputs)};

{(_WITH_STATE if main.state else _WITHOUT_STATE).replace("PREFIX", prefix)}
const char *{prefix}_set_num_threads(int threads) {{ return resize_pool(threads); }}
"""


def _names(specs: Sequence[ValueSpec]) -> str:
    return _braced(*(string(spec.name) for spec in specs), 0)


def _require_tensor(spec: ValueSpec, is_input: bool) -> None:
    what, dtype = f"{'input' if is_input else 'output'} {spec.name!r}", DataType(spec.dtype)
    if spec.kind != "tensor":
        raise UnsupportedError(f"a library takes and gives tensors, and {what} is not one")
    if is_input and (dtype.is_void or UNKNOWN_RANK in spec.shape):
        raise UnsupportedError(f"a library needs to know the dtype and rank of {what}")
    if dtype.bits % 8:
        raise UnsupportedError(f"{what} is {dtype}, which DLPack packs and Treadle does not")


def _require_inputs_unchanged(executable: Executable, name: str) -> None:
    """A stretch may write only into the state, which is in the last parameters' registers."""
    routine = executable.routine(name)
    count = len(routine.parameters)
    state = range(count - len(routine.inputs) + len(routine.own_inputs), count)
    for run in (one for one in routine.code if one.op == "run"):
        stretch = executable.stretches[run.details[0]]
        for position in stretch.written:
            if run.operands[position] not in state:
                what = stretch.inputs[position].name
                raise UnsupportedError(f"the model writes into {what}, which a library cannot do")


def _kept(spec: StateSpec, main: Routine) -> str:
    places = [main.giver_of(n, spec) if isinstance(n, str) else (-1, n) for n in spec.shape]
    givers, extents = ([place[side] for place in places] for side in (0, 1))
    numbers = (-1 if number is None else number for number in (spec.initial, spec.axis))
    form = _spec(spec.name, "tensor", spec.dtype, len(spec.shape))
    return _braced(form, _numbers(extents), _numbers(givers), *numbers)


def _reachable(executable: Executable) -> list[str]:
    names = [ENTRY]
    for name in names:
        called = (one.details[0] for one in executable.routine(name).code if one.op == "closure")
        names += [other for other in dict.fromkeys(called) if other not in names]
    return names


def _flattened(main: Routine) -> Routine:
    """A routine that calls `main`, but whose inputs and outputs are in no nested tuples."""
    code: list[Instruction] = []
    fresh = count(len(main.inputs))

    def emit(op: str, operands: Iterable[int], *details: object) -> int:
        code.append(Instruction(op, tuple(operands), (next(fresh),), details))
        return code[-1].results[0]

    def packed(layout: Layout) -> int:
        return layout if isinstance(layout, int) else emit("tuple", map(packed, layout))

    def leaves(layout: Layout | None, whole: int) -> list[int]:
        if isinstance(layout, int):
            return [whole]
        parts = enumerate(layout or ())
        return [leaf for i, part in parts for leaf in leaves(part, emit("field", [whole], i))]

    result = emit("call", [emit("closure", [], ENTRY), *map(packed, main.input_layout)], True)
    code.append(Instruction("return", (emit("tuple", leaves(main.output_layout, result)),)))
    names = tuple(spec.name for spec in main.inputs)
    return Routine(names, next(fresh), tuple(code), main.inputs, main.outputs, [], None)


def _routine(routine: Routine, numbers: dict[str, int]) -> str:
    if any(one.op == WRITE_INPUTS for one in routine.code):
        raise UnsupportedError("the model writes into its inputs, which a library cannot do")
    last_read = {register: one for one in routine.code for register in one.operands}
    steps = []
    for one in routine.code:
        spent = [register for register in one.operands if last_read[register] is one]
        op, *details = _instruction(one, numbers)
        steps.append(_braced(op, *map(_numbers, (one.operands, one.results, spent)), *details))
    return _braced(len(routine.parameters), routine.registers, _array("Instruction", steps))


def _instruction(one: Instruction, numbers: dict[str, int]) -> Sequence[object]:
    """The op, and as many as it needs of the subject, the spec and the words."""
    match one.op, one.details:
        case op, [] if op in _PLAIN:
            return [_PLAIN[op]]
        case (("run" | "count" | "field" | "branch" | "jump"), [subject]):
            return one.op.upper(), int(subject)
        case (("call" | "tail_call" | "return"), _):
            return [one.op.upper()]
        case "closure", [name]:
            return "PACK", numbers[name], _spec("", "function", "", -1)
        case "tuple", []:
            return "PACK", 0, _spec("", "tuple", "", -1)
        case "constant", [number, dtype, shape]:
            return _literal("tensor", dtype, shape, number)
        case "shape", extents if not one.operands:
            return _literal("shape", INT64, extents)
        case "identity", [int(value)]:
            return _literal("scalar", INT64, [value])
        case "float", [text]:
            return _literal("scalar", FLOAT64, struct.unpack("q", struct.pack("d", float(text))))
        case "check", [what, kind, dtype, ndim]:
            return "CHECK", 0, _spec(what, kind, dtype, ndim)
        case "check_tuple", [what, length]:
            return "CHECK", 0, _spec(what, "tuple", "", length)
        case "check_function", [what]:
            return "CHECK", 0, _spec(what, "function", "", -1)
    needed = f"the function {one.details[0]!r}" if one.op == "registered" else repr(one.op)
    raise UnsupportedError(f"the model needs Python for {needed}, so it cannot be a library")


def _literal(kind: str, dtype: str, words: Sequence[int], subject: int = 0) -> Sequence[object]:
    return "LITERAL", int(subject), _spec("", kind, dtype, len(words)), _numbers(words)


def _stretch(stretch: Stretch) -> str:
    sides = stretch.inputs, stretch.outputs
    specs = ([_spec(s.name, s.kind, s.dtype, len(s.shape)) for s in side] for side in sides)
    return _braced(*(_counted("Spec", side) for side in specs))


def _spec(what: str, kind: str, dtype: str, length: int) -> str:
    element = DataType(dtype)
    if kind == "scalar":
        element, length = FLOAT64 if element.is_float else INT64, 1
    fields = (0, 0, 0) if element.is_void else (int(element.type_code), element.bits, element.lanes)
    return _braced(string(what), kind.upper(), _braced(*fields), int(length))


def _numbers(values: Sequence[int]) -> str:
    """Unsigned, since C has no literal for the least int64."""
    return _counted("int64_t", [f"{value % 2**64}u" for value in values])


def _counted(kind: str, items: Sequence[str]) -> str:
    return _braced(len(items), _array(kind, items))


def _array(kind: str, items: Sequence[str]) -> str:
    return f"(const {kind}[]){_braced(*items)}\n" if items else "0"


def _braced(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"
