"""Registers the functions that TVM programs expect of the runtime, such as `vm.builtin.copy`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import BadKeyError
from treadle.runtime import kv_cache, kv_state, sampling, tensor_cache
from treadle.runtime.device import device
from treadle.runtime.primitives import PRIMITIVES, as_tensor, field, view
from treadle.runtime.registry import get_global_func, register_global_func
from treadle.runtime.tensor import Tensor, as_array

CALL_PY_FUNC, CREATE_VIEW = "vm.builtin.call_py_func", "runtime.TVMTensorCreateView"
RANDOM_KEY = "treadle.random_key"

_py_funcs: dict[str, Callable[..., Any]] = {}
"""What `R.call_py_func` calls."""


def _call_py_func(name: str, args: Sequence[Any]) -> Any:
    if name not in _py_funcs:
        raise BadKeyError(f"vm.builtin.register_py_func has not been given a function {name!r}")
    return _py_funcs[name](*args)


def _to_device(data: Any, device_type: int, index: int, scope: str = "global") -> Tensor:
    return as_tensor(data).copyto(device(device_type, index))


def _invoke_debug_func(effect: Any, name: str, *args: Any) -> Any:
    get_global_func(name)(*args)
    return effect


def _random_key(purpose: str) -> Tensor:
    return Tensor(np.array(int.from_bytes(os.urandom(8)), np.uint64))


def _debug_print(line_info: str, value: Any) -> None:
    array = as_array(value)
    print(f"{line_info}: shape = {array.shape}, dtype = {array.dtype}, data =\n{array}")


_BUILTINS: dict[str, Callable[..., Any]] = {
    "copy": PRIMITIVES["identity"],
    "null_value": PRIMITIVES["relax.null_value"],
    "make_tuple": PRIMITIVES["tuple"],
    "tuple_getitem": lambda whole, position: field(position, whole),
    # TVM frees a field that is no longer needed. Python's tuples cannot change.
    "tuple_reset_item": lambda whole, position: None,
    "shape_of": PRIMITIVES["relax.shape_of"],
    "tensor_to_shape": PRIMITIVES["relax.tensor_to_shape"],
    "reshape": view,
    "to_device": _to_device,
    "register_py_func": _py_funcs.__setitem__,
    "clear_py_func_registry": _py_funcs.clear,
    **{f"attention_kv_cache_{name}": function for name, function in kv_cache.FUNCTIONS.items()},
    **tensor_cache.FUNCTIONS,
    "invoke_debug_func": _invoke_debug_func,
    "debug_print": _debug_print,
    "multinomial_from_uniform": sampling.multinomial_from_uniform,
    "sample_top_p_from_prob": sampling.sample_top_p_from_prob,
    "sample_top_p_from_logits": sampling.sample_top_p_from_logits,
}

for _name, _function in _BUILTINS.items():
    register_global_func(f"vm.builtin.{_name}", _function)
for _name, _function in kv_state.FUNCTIONS.items():
    register_global_func(_name, _function)
register_global_func(CALL_PY_FUNC, _call_py_func)
register_global_func(CREATE_VIEW, view)
register_global_func(RANDOM_KEY, _random_key)
