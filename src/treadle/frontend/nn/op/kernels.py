"""Calls of the user's own code: tensor expressions, PrimFuncs and registered functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from treadle import relax, tir
from treadle.errors import BadTypeError, BadValueError
from treadle.frontend.nn.effects import IOEffect, threaded
from treadle.frontend.nn.tensor import Object, Tensor, current_builder, unwrap, wrap_nested
from treadle.relax import op

Outputs: TypeAlias = Tensor | Sequence[Tensor]
"""Placeholders, which give the shapes and dtypes of results."""


def _unwrapped(value: Any) -> Any:
    """Tensors as expressions, and all else as it is."""
    if isinstance(value, list | tuple):
        return list(map(_unwrapped, value))
    return unwrap(value) if isinstance(value, Tensor | Object) else value


def _described(out: Outputs) -> list[relax.StructInfo]:
    return [unwrap(x).struct_info for x in (out if isinstance(out, Sequence) else [out])]


def tensor_expr_op(
    tensor_expr_func: Callable[..., Any],
    name_hint: str,
    args: Sequence[Any],
    *,
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Apply a function of `te` tensors. `attrs` are those of the kernel that it makes."""
    call = current_builder().call_te(
        tensor_expr_func, *_unwrapped(args), primfunc_name_hint=name_hint, primfunc_attrs=attrs
    )
    return wrap_nested(call, name_hint)


def _kernel_arguments(args: Any) -> tuple[relax.Expr, list[tir.ExprLike] | None]:
    given = args if isinstance(args, list | tuple) else [args]
    sizes = [x for x in given if not isinstance(x, Tensor)]
    for size in sizes:
        if not isinstance(size, int | tir.PrimExpr):
            raise BadTypeError(f"a kernel takes tensors and integers, not {type(size).__name__}")
    return unwrap([x for x in given if isinstance(x, Tensor)]), sizes or None


def tensor_ir_op(func: tir.PrimFunc, name_hint: str, args: Any, out: Outputs) -> Any:
    """Call a PrimFunc, which takes the tensors in `args`, then its outputs, then the integers."""
    kernel, (tensors, sizes) = current_builder().add_func(func, name_hint), _kernel_arguments(args)
    return wrap_nested(op.call_tir(kernel, tensors, _described(out), sizes), name_hint)


def tensor_ir_inplace_op(
    func: tir.PrimFunc,
    name_hint: str,
    args: Any,
    inplace_indices: int | Sequence[int],
    out: Outputs,
) -> Any:
    """As `tensor_ir_op`. Each output is the input at its index, overwritten, or for -1 is new."""
    kernel, (tensors, sizes) = current_builder().add_func(func, name_hint), _kernel_arguments(args)
    call = op.call_tir_inplace(kernel, tensors, inplace_indices, _described(out), sizes)
    return wrap_nested(call, name_hint)


def _packed_arguments(args: Sequence[Any]) -> list[Any]:
    """Python's floats keep their 64 bits."""
    return [tir.const(x, "float64") if isinstance(x, float) else _unwrapped(x) for x in args]


def extern(name: str, args: Sequence[Any], out: Outputs) -> Any:
    """Call a registered function, which takes `args` and then the outputs to fill."""
    call = op.call_dps_packed(name, _packed_arguments(args), _described(out))
    return wrap_nested(call, name.replace(".", "_"))


def _debug(name: str, args: Sequence[Any], line_info: str | None) -> None:
    io = next((effect for effect in threaded.get() if isinstance(effect, IOEffect)), None)
    if io is None:
        raise BadValueError(f"to call {name}, export with debug=True and an `effect_mode`")
    caller = sys._getframe(2)
    where = line_info or f"{caller.f_code.co_filename}:{caller.f_lineno}"
    call = op.call_pure_packed(
        "vm.builtin.invoke_debug_func",
        *(io.state, name, where, *_packed_arguments(args)),
        sinfo_args=relax.ObjectStructInfo(),
    )
    io.set_state([current_builder().emit(call, "_io")])


def debug_func(name: str, *args: Any, _line_info: str | None = None) -> None:
    """When the function runs, call a registered one with this place in the source, and `args`."""
    _debug(name, args, _line_info)


def print_(tensor: Tensor) -> None:
    """Print a tensor when the function runs."""
    _debug("vm.builtin.debug_print", [tensor], None)
