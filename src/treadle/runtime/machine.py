"""Calls an executable's functions as TVM programs do: with tensors, tuples and shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import BadKeyError, BadTypeError, UnsupportedError
from treadle.runtime.executable import Executable
from treadle.runtime.registry import ShapeTuple
from treadle.runtime.tensor import Device, Tensor


class VirtualMachine:
    """`vm["name"]` is a function of the executable, and `vm(...)` calls its only one, or `main`."""

    def __init__(self, rt_mod: Any, device: Device | Sequence[Device] = Device()) -> None:
        """`rt_mod` is an executable, or a module that holds one."""
        self.executable: Executable = getattr(rt_mod, "executable", rt_mod)
        for one in [device] if isinstance(device, Device) else device:
            if not one.exist:
                raise UnsupportedError(f"Treadle cannot run on {one}")
        self._functions: dict[str, Callable[..., Any]] = {}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            self._functions[name] = self._wrap(name)
        return self._functions[name]

    get_function = __getitem__

    def __call__(self, *args: Any) -> Any:
        names = list(self.executable.functions)
        if len(names) != 1 and "main" not in names:
            raise BadKeyError(f"say which function to call: there are {names}")
        return self[names[0] if len(names) == 1 else "main"](*args)

    def _wrap(self, name: str) -> Callable[..., Any]:
        native = self.executable.function(name)
        stretch = native.stretch
        wrappers: dict[str, Callable[[Any], Any]] = {
            "tensor": (lambda array: array.item()) if stretch.returns_number else Tensor,
            "shape": ShapeTuple,
            "scalar": lambda value: value,
        }

        def call(*args: Any) -> Any:
            results = native(_flattened(stretch.input_layout, args, name))
            wrapped = [wrappers[s.kind](x) for s, x in zip(stretch.outputs, results, strict=True)]
            return (
                None if stretch.output_layout is None else _nested(stretch.output_layout, wrapped)
            )

        return call


def _flattened(layout: Any, value: Any, function: str) -> list[Any]:
    if isinstance(layout, int):
        return [value]
    if not isinstance(value, list | tuple) or len(value) != len(layout):
        got = len(value) if isinstance(value, list | tuple) else f"a {type(value).__name__}"
        raise BadTypeError(f"{function} takes {len(layout)} values here, but got {got}")
    return [
        leaf for pair in zip(layout, value, strict=True) for leaf in _flattened(*pair, function)
    ]


def _nested(layout: Any, leaves: Sequence[Any]) -> Any:
    return leaves[layout] if isinstance(layout, int) else tuple(_nested(p, leaves) for p in layout)
