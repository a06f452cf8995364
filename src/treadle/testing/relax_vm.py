"""For tests of the virtual machine: the functions `test.vm.*`, which importing this registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.runtime.machine import VirtualMachine
from treadle.runtime.registry import register_global_func
from treadle.runtime.tensor import Tensor, tensor

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: tensor(a.array + b.array),
    "mul": lambda a, b: tensor(a.array * b.array),
    "less": lambda a, b: tensor(a.array < b.array),
    "subtract_one": lambda a: tensor(a.array - 1),
    "equal_zero": lambda a: tensor(a.array == 0),
    "identity": lambda source, out: out.copyfrom(source),
    "tile": lambda source, out: out.copyfrom(np.tile(source.array, (1, 2))),
}
for _name, _function in _FUNCTIONS.items():
    register_global_func(f"test.vm.{_name}", _function, override=True)


def check_saved_func(vm: VirtualMachine, func_name: str, *inputs: Any) -> Tensor:
    """Give a function's result, having checked that its saved form gives the same."""
    direct: Tensor = vm[func_name](*inputs)
    vm.save_function(func_name, f"{func_name}, saved", *inputs)
    np.testing.assert_array_equal(vm[f"{func_name}, saved"]().array, direct.array)
    return direct
