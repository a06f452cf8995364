"""`Model`: a compiled model, as users call, save and load it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from treadle.errors import BadTypeError, BadValueError
from treadle.runtime import artifact
from treadle.runtime.calling import ArrayFunction
from treadle.runtime.executable import Executable
from treadle.runtime.program import ValueSpec
from treadle.runtime.state import State

ENTRY = "main"
DECODER = "decoder.json"
"""The attachment that makes an executable a language model."""
TOKENIZER, GENERATION = "tokenizer.json", "generation.json"
"""A language model's other attachments."""


class Model:
    """Get one from `treadle.compile` or `treadle.load`. Threads may call it at the same time.

    Inputs are NumPy arrays or anything with `__dlpack__`. Outputs are new NumPy arrays, unless
    an input is on a GPU: then they are new tensors there, which have `__dlpack__` too.

    A model that keeps tensors from call to call has them in `state`, and its calls take turns.
    """

    def __init__(self, executable: Executable) -> None:
        if DECODER in executable.attachments:
            raise BadValueError(
                "this is a language model: run it with `treadle generate`, or as a LanguageModel"
            )
        if ENTRY not in executable.functions:
            raise BadValueError(
                f"a model needs a function {ENTRY!r}, but has only {sorted(executable.functions)}"
            )
        self._executable = executable
        self._routine = executable.functions[ENTRY]
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = list(enumerate(spec.name for spec in self.outputs))
        self._input_set = set(self._input_names)
        self.state = State(self._routine, executable.constants)

    @cached_property
    def _function(self) -> ArrayFunction:
        function = self._executable.function(ENTRY)
        return partial(self.state.call, function) if self.state else function

    @property
    def inputs(self) -> list[ValueSpec]:
        """Each has a `name`, a `dtype` and a `shape`, whose symbolic sizes are strings."""
        return list(self._routine.own_inputs)

    @property
    def outputs(self) -> list[ValueSpec]:
        return list(self._routine.own_outputs)

    def instance(self) -> Model:
        """A model that shares this one's code and weights, with an initial state of its own."""
        return Model(self._executable) if self.state else self

    def fork(self) -> Model:
        """An `instance` that goes on from a copy of this one's state."""
        other = self.instance()
        other.state.update(self.state.snapshot())
        return other

    def __call__(self, *inputs: Any) -> Any:
        """Run on inputs in order. The result is one array, or a tuple of them."""
        if len(inputs) != len(self._input_names):
            raise BadTypeError(
                f"the model takes the inputs {self._input_names}, but {len(inputs)} were given"
            )
        results = self._function(inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on inputs by name. The result has the outputs by name, in the model's order."""
        if type(inputs) is not dict or inputs.keys() != self._input_set:
            self._check_names(inputs)
        # For a few items, plain loops take half the time of `zip` or of a comprehension.
        values, outputs = [], {}
        for name in self._input_names:
            values.append(inputs[name])
        results = self._function(values)
        for position, name in self._output_names:
            outputs[name] = results[position]
        return outputs

    def _check_names(self, inputs: object) -> None:
        if not isinstance(inputs, Mapping):
            raise BadTypeError(f"`run` takes a dict of inputs by name, not {type(inputs).__name__}")
        names = self._input_names
        problems = [f"there is no input {name!r}" for name in inputs if name not in names]
        problems += [f"input {name!r} is missing" for name in names if name not in inputs]
        if problems:
            raise BadValueError(f"{'; '.join(problems)}; the model takes {names}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the code, the weights and any initial state as one file, for `treadle.load`."""
        artifact.save(self._executable, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._executable,), self.state.snapshot() or None

    def __setstate__(self, tensors: Mapping[str, Any]) -> None:
        self.state.update(tensors)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{s.name}: {s.dtype}[{', '.join(map(str, s.shape))}]" for s in side)
            for side in (self.inputs, self.outputs)
        )
        return f"<treadle.Model ({inputs}) -> ({outputs})>"
