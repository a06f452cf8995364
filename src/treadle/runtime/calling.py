"""The two ways to call a routine: on flat lists of arrays, and on tensors and tuples of them.

A routine that is one stretch is called natively, and never enters the interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.errors import Error
from treadle.runtime.array import Array
from treadle.runtime.device import wrong_device
from treadle.runtime.interpreter import Interpreter, wrong_count
from treadle.runtime.primitives import as_tensor, check_tuple
from treadle.runtime.program import Layout, Routine, ValueSpec
from treadle.runtime.stretch import NativeFunction
from treadle.runtime.tensor import Tensor

ArrayFunction = Callable[[Sequence[Any]], list[Any]]


def on_arrays(interpreter: Interpreter, name: str, routine: Routine) -> ArrayFunction:
    """From a value for each input to one for each output. The caller owns the arrays it gets."""
    if routine.sole_stretch is not None:
        return cast(NativeFunction, interpreter.natives[routine.sole_stretch]).call

    def call(values: Sequence[Any]) -> list[Any]:
        inputs = list(map(_host_argument, routine.inputs, values))
        result = interpreter.call(name, list(nested(routine.input_layout, inputs)))
        taken = {_owner(value.array) for value in inputs if isinstance(value, Tensor)}
        outputs = []
        for value in flattened(routine.output_layout, result, "the result"):
            if isinstance(value, Tensor):
                # What a Python function gave, it may also have kept.
                is_shared = calls_python or _owner(value.array) in taken
                taken.add(_owner(value.array))
                value = value.numpy() if is_shared else value.array
            outputs.append(value)
        return outputs

    calls_python = interpreter.calls_python or any(s.kind == "object" for s in routine.inputs)
    return call


def _owner(array: NDArray[Any]) -> int:
    """Tells apart the storages that arrays are views of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


def on_tensors(interpreter: Interpreter, name: str, routine: Routine) -> Callable[..., Any]:
    """The function as TVM programs call it. A result may be one of the arguments."""
    number, layout = routine.sole_stretch, routine.output_layout

    def call(*args: Any) -> Any:
        if len(args) != len(routine.parameters):
            raise wrong_count(name, routine, len(args))
        if number is not None:
            results = interpreter.natives[number].values(args)
            return None if layout is None else nested(layout, results)
        return interpreter.call(name, machine_arguments(routine, flat_arguments(routine, args)))

    return call


def flat_arguments(routine: Routine, args: Sequence[Any]) -> list[Any]:
    """A value for each input, from one for each parameter."""
    triples = zip(routine.input_layout, args, routine.parameters, strict=True)
    return [x for layout, arg, name in triples for x in flattened(layout, arg, f"input {name!r}")]


def machine_arguments(routine: Routine, inputs: Sequence[Any]) -> list[Any]:
    """A value for each parameter, as the interpreter holds it."""
    return list(nested(routine.input_layout, list(map(_argument, routine.inputs, inputs))))


def _host_argument(spec: ValueSpec, value: Any) -> Any:
    value = _argument(spec, value)
    if isinstance(value, Tensor) and value.device.type != "cpu":
        raise wrong_device(f"input {spec.name!r}", value.device, "the CPU")
    return value


def _argument(spec: ValueSpec, value: Any) -> Any:
    try:
        return as_tensor(value) if spec.kind == "tensor" else value
    except Error as error:
        raise type(error)(f"input {spec.name!r}: {error}") from None


def flattened(layout: Layout | None, value: Any, what: str) -> Iterator[Any]:
    if isinstance(layout, int):
        yield value
    elif layout is not None:
        check_tuple(what, len(layout), value)
        for part, field in zip(layout, value, strict=True):
            if type(part) is int:  # a model's weights may come as one tuple of hundreds
                yield field
            else:
                yield from flattened(part, field, f"a field of {what}")


def nested(layout: Layout, leaves: Sequence[Any]) -> Any:
    if isinstance(layout, int):
        return leaves[layout]
    return Array([leaves[part] if type(part) is int else nested(part, leaves) for part in layout])
