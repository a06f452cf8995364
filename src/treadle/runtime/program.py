"""What an executable holds besides code and weights: how each of its functions is called."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["tensor", "shape", "scalar"]


@dataclass(frozen=True)
class ValueSpec:
    """An input or an output. A symbolic extent in `shape` is given as text."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    kind: Kind = "tensor"


@dataclass(frozen=True)
class Stretch:
    """A straight run of kernels, as two native functions.

    `plan(fault, words, planned)` checks the sizes, and writes the arena's size in bytes, then the
    words of each output. `run(fault, words, pointers, constants, arena)` computes. The words of a
    tensor or a shape are its extents, and of a scalar its value; `pointers` has the data of each
    tensor, inputs first.
    """

    plan: str
    run: str
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    input_layout: Any
    """How the arguments nest: the position of an input, or a list of layouts."""
    output_layout: Any
    written: tuple[int, ...] = ()
    """The positions of the inputs that the function writes into."""
    returns_number: bool = False
    """Whether the one output, a tensor of rank 0, stands for its element."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Stretch:
        specs = {
            side: tuple(
                ValueSpec(**{**spec, "shape": tuple(spec["shape"])}) for spec in fields[side]
            )
            for side in ("inputs", "outputs")
        }
        return cls(**{**fields, **specs, "written": tuple(fields["written"])})
