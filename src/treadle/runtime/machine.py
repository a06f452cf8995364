"""Calls an executable's functions as TVM programs do: with tensors, tuples and shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import BadKeyError, UnsupportedError
from treadle.runtime.calling import on_tensors
from treadle.runtime.executable import Executable
from treadle.runtime.tensor import Device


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
            self._functions[name] = on_tensors(
                self.executable.interpreter, name, self.executable.routine(name)
            )
        return self._functions[name]

    get_function = __getitem__

    def __call__(self, *args: Any) -> Any:
        names = list(self.executable.functions)
        if len(names) != 1 and "main" not in names:
            raise BadKeyError(f"say which function to call: there are {names}")
        return self[names[0] if len(names) == 1 else "main"](*args)
