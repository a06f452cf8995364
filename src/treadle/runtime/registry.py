"""Python functions that compiled programs call by name, and the shape values that they pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Self, SupportsIndex

from treadle.errors import BadValueError

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


class ShapeTuple(tuple[int, ...]):
    """The run-time value of a shape."""

    __slots__ = ()

    def __new__(cls, shape: Iterable[SupportsIndex]) -> Self:
        return super().__new__(cls, map(int, shape))


def _functions() -> dict[str, Callable[..., Any]]:
    """The built-in ones register themselves on first use, since most models call none."""
    for name in "treadle.runtime.builtins", "treadle.runtime.distributed.collectives":
        import_module(name)  # which also waits for another thread that is importing it
    return _FUNCTIONS


def register_global_func(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Give a function a global name. This is also a decorator, with or without the name."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if func_name in _functions() and not override:
            raise BadValueError(f"{func_name!r} is already registered; pass override=True")
        _FUNCTIONS[func_name] = function
        return function

    return register if f is None else register(f)


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    if name not in _FUNCTIONS and name not in _functions() and not allow_missing:
        raise BadValueError(f"no function is registered as {name!r}")
    return _FUNCTIONS.get(name)


def remove_global_func(name: str) -> None:
    _functions().pop(name, None)
