"""Registers the small functions on which TVM's tests try a disco session."""

from collections.abc import Callable
from typing import Any

from treadle.runtime.registry import ShapeTuple, register_global_func
from treadle.runtime.tensor import tensor

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "add_one": lambda number: number + 1,
    "add_one_float": lambda number: number + 0.5,
    "add_one_tensor": lambda x: tensor(x.numpy() + 1),
    "str": lambda text: f"{text}_suffix",
    "str_obj": lambda text: f"{text}_suffix",
    "shape_tuple": lambda shape: ShapeTuple([*shape, 4, 5]),
}

for _name, _function in _FUNCTIONS.items():
    register_global_func(f"tests.disco.{_name}", _function, override=True)
