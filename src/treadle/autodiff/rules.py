"""Finds the gradient of one call: in its operator's definition, or where a user registered it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import BadKeyError, BadTypeError, BadValueError, UnsupportedError
from treadle.ir.expr import Op, register_op_attr
from treadle.relax.block_builder import BlockBuilder
from treadle.relax.expr import Call, Expr, Tuple, TupleGetItem, Var
from treadle.relax.op.core import CallTIRWithGrad
from treadle.relax.op.grad import no_grad
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import StructInfo, TensorStructInfo, TupleStructInfo

Rule = Callable[[Var, Call, Var, BlockBuilder], Sequence[Expr]]

_KERNEL_RULES: dict[str, Callable[..., Any]] = {}


def register_gradient(op_name: str, fgradient: Rule | None = None, level: int = 10) -> Any:
    """Set an operator's gradient. This is also a decorator.

    `fgradient(result, call, result_gradient, builder)` gives a list with the gradient for each
    operand, or `no_grad(operand)` where there is none.
    """
    return register_op_attr(op_name, "FPrimalGradient", fgradient, level)


def register_te_gradient(te_grad_name: str, te_grad_func: Callable[..., Any] | None = None) -> Any:
    """Name the gradient of a kernel, for `call_tir_with_grad`. This is also a decorator.

    `te_grad_func(result_gradient, *inputs, **te_grad_kwargs)` takes `te` tensors, and gives one for
    each input that holds floats.
    """

    def register(func: Callable[..., Any]) -> Callable[..., Any]:
        _KERNEL_RULES[te_grad_name] = func
        return func

    return register if te_grad_func is None else register(te_grad_func)


def holds_floats(info: StructInfo) -> bool:
    """Whether any part of a value may have a gradient."""
    return any(
        isinstance(leaf, TensorStructInfo) and (leaf.dtype.is_float or leaf.dtype.is_void)
        for leaf in leaves(info)
    )


def partials(result: Var, call: Call, adjoint: Var, builder: BlockBuilder) -> Sequence[Expr]:
    """The gradients for the operands of `call`, given that for its result."""
    if isinstance(call.attrs, CallTIRWithGrad):
        return [no_grad(call.args[0]), _of_kernel(call.attrs, call.args[1], adjoint, builder)]
    if not isinstance(call.op, Op):
        raise UnsupportedError(
            f"{result.name_hint} is the result of a function, which has no gradient: inline it"
        )
    if (rule := call.op.get_attr("FPrimalGradient")) is None:
        raise UnsupportedError(
            f"{call.op.name}, which gives {result.name_hint}, has no gradient: supply one with "
            f"register_gradient, or call_tir_with_grad for a kernel, or cut it off with no_grad"
        )
    given = rule(result, call, adjoint, builder)
    is_list = isinstance(given, list | tuple) and all(isinstance(x, Expr) for x in given)
    if not is_list or len(given) > len(call.args):
        raise BadTypeError(
            f"the gradient of {call.op.name} must be a list of expressions for its "
            f"{len(call.args)} operands, not {given!r}"
        )
    return list(given)


def _of_kernel(kernel: CallTIRWithGrad, inputs: Expr, adjoint: Var, builder: BlockBuilder) -> Expr:
    if (rule := _KERNEL_RULES.get(name := kernel.te_grad_name)) is None:
        raise BadKeyError(f"no gradient is registered as {name!r}: use register_te_gradient")
    assert isinstance(inputs, Tuple)
    found = builder.emit_te(
        rule, adjoint, *inputs.fields, primfunc_name_hint=name, **kernel.te_grad_kwargs
    )
    given: list[Expr] = [found]
    if isinstance(info := found.struct_info, TupleStructInfo):
        given = [TupleGetItem(found, n) for n in range(len(info.fields))]
    if len(given) == len(inputs):
        return Tuple(given)
    floats = [holds_floats(x.struct_info) for x in inputs.fields]
    if len(given) != sum(floats):
        raise BadValueError(f"{name} must give {sum(floats)} gradients, not {len(given)}")
    pairs = zip(inputs.fields, floats, strict=True)
    return Tuple([given.pop(0) if is_float else no_grad(x) for x, is_float in pairs])
