"""What an executable holds besides code and weights: the program that calls that code."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from treadle.errors import BadValueError

Kind = Literal["tensor", "shape", "scalar", "object"]

Layout: TypeAlias = "int | list[Layout]"
"""How values nest in tuples: the position of one in a flat list, or a list of layouts."""

UNKNOWN_EXTENT, UNKNOWN_RANK = "?", "..."
NO_ROOM = "a tensor of the state needs room for %d positions, and has %d"
"""How a function fails when its caller should make that room, and call it again."""
PIN_IT = "pin it with `dims`"
"""How a failure ends if the model has an answer for this value of a symbolic size."""


@dataclass(frozen=True)
class ValueSpec:
    """An input or an output. A symbolic extent in `shape` is given as text.

    An extent that has no name is "?", a shape of unknown rank ("...",) and an unknown dtype "".
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    kind: Kind = "tensor"
    device: str = "cpu"
    """Where a function's tensor lives, as in "cuda" or "cuda:1", or "" if it may be anywhere."""


@dataclass(frozen=True)
class StateSpec:
    """A tensor that a function keeps from call to call.

    After its own inputs, the function takes each such tensor, and then the length of each that
    grows, as a shape. After its own outputs it gives one for each tensor: a new tensor to keep, or
    else a shape, if it has written in place. Of one that grows, that shape is the new length.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    """At the start. A symbolic extent is that of the inputs of the first call."""
    initial: int | None = None
    """The number of the constant that it starts as. Without one, it starts as zeros."""
    axis: int | None = None
    """The axis along which it grows. There, the tensor that is passed has spare room."""


@dataclass(frozen=True)
class Stretch:
    """A run of kernels, with any branches and loops among them, as two native functions.

    `plan(fault, words, planned)` checks the sizes, and writes the arena's size in bytes, then the
    words of each output. `run(fault, words, pointers, constants, arena)` computes, and checks the
    sizes of each arm and step that it enters. The words of a tensor or a shape are its extents, and
    of a scalar its value; `pointers` has the data of each tensor, inputs first. A stretch with no
    kernel has no `run`.
    """

    plan: str
    run: str | None
    inputs: tuple[ValueSpec, ...]
    """Each has for its name the words by which an error refers to it."""
    outputs: tuple[ValueSpec, ...]
    written: tuple[int, ...] = ()
    """The positions of the inputs that the function writes into."""
    returns_number: bool = False
    """Whether the one output, a tensor of rank 0, stands for its element."""
    device: str = "cpu"
    """Where its kernels run. On a GPU, `run` is only recorded: see `gpu/recording.py`."""
    measured: tuple[int, ...] = field(default=(), compare=False)
    """The positions of the tensors of which it needs only the shapes, so they may be anywhere."""


@dataclass(frozen=True)
class Instruction:
    """Reads the registers `operands` and writes the registers `results`.

    | op | details | what it does |
    | --- | --- | --- |
    | run | a stretch's number | one native call |
    | constant | a constant's number, dtype and shape | gives that tensor |
    | count | a counter's number | gives it as an int64 tensor, and adds one; it starts at 0 |
    | closure | a function's name | gives that function, with the operands as its last arguments |
    | call | whether it is pure | calls the first operand on the others |
    | tail_call | the same | calls, and returns the result |
    | branch | a position | goes there unless the operand is true |
    | jump | a position | goes there |
    | return | | returns the operand, if there is one |

    Any other `op` names a function of `primitives`, which takes the details and then the operands.
    Jumps only go forward: a loop is a tail call.
    """

    op: str
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    details: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Routine:
    """A function of the virtual machine. Its arguments arrive in its first registers."""

    parameters: tuple[str, ...]
    registers: int
    code: tuple[Instruction, ...]
    inputs: tuple[ValueSpec, ...]
    """The parameters, with tuples flattened."""
    outputs: tuple[ValueSpec, ...]
    input_layout: list[Layout]
    output_layout: Layout | None
    state: tuple[StateSpec, ...] = ()

    @property
    def own_inputs(self) -> tuple[ValueSpec, ...]:
        """Those that the caller gives, without the state's."""
        count = sum(1 + (spec.axis is not None) for spec in self.state)
        return self.inputs[: len(self.inputs) - count]

    @property
    def own_outputs(self) -> tuple[ValueSpec, ...]:
        return self.outputs[: len(self.outputs) - len(self.state)]

    def giver_of(self, size: str, kept: StateSpec) -> tuple[int, int]:
        """The input, and its axis, from which a tensor of the state gets this symbolic extent."""
        for position, spec in enumerate(self.own_inputs):
            if spec.kind == "tensor" and size in spec.shape:
                return position, spec.shape.index(size)
        raise BadValueError(
            f"no input gives the size {size!r} of the state {kept.name!r}: pin it with `dims`, or "
            "in Python assign the state its first value"
        )

    @property
    def sole_stretch(self) -> int | None:
        """The number of the stretch whose inputs and outputs are the function's own, if any is."""
        match self.code:
            case (run, Instruction("return", results)) if not isinstance(self.output_layout, list):
                pass
            case (run, Instruction("tuple", results, made), Instruction("return", returned)):
                if made != returned or self.output_layout != list(range(len(results))):
                    return None
            case _:
                return None
        is_whole = run.operands == tuple(range(len(self.parameters))) and run.results == results
        return run.details[0] if run.op == "run" and is_whole else None
