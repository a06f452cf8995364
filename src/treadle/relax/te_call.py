"""Turns a function of `te` tensors, applied to Relax values, into a kernel and its call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from treadle import te, tir
from treadle.errors import CheckError
from treadle.relax.expr import DataTypeImm, Expr, ShapeExpr, StringImm, Tuple, TupleGetItem
from treadle.relax.struct_info import (
    PrimStructInfo,
    ShapeStructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.tir.substitution import substitute, variables


class TeCall:
    """`kernel` and what `call_tir` needs for it: `operands`, `results` and `tir_vars`.

    The kernel gets sizes of its own, since a variable is defined in only one function.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        normalize: Callable[[Expr], Expr] = lambda expr: expr,
    ) -> None:
        self.operands: list[Expr] = []
        self._normalize = normalize
        self._inputs: list[te.Tensor | tir.Var] = []
        self._own_sizes: dict[tir.Var, tir.Var] = {}

        named = dict(kwargs)
        attrs = named.pop("primfunc_attrs", None)
        computed = func(*self._convert(args), **self._convert(named))
        outputs = list(computed) if isinstance(computed, list | tuple) else [computed]
        for output in outputs:
            if not isinstance(output, te.Tensor):
                raise CheckError(f"a kernel computes te tensors, not {type(output).__name__}")

        params = [*self._inputs, *outputs]
        # `func` may also use the caller's sizes, which it has captured.
        own = set(self._own_sizes.values())
        extents = [extent for p in params if isinstance(p, te.Tensor) for extent in p.shape]
        self._convert([size for size in variables(*extents) if size not in own])
        told = {self._own_sizes.get(n, n) if isinstance(n, tir.Var) else n for n in extents}
        untold = {size: own for size, own in self._own_sizes.items() if own not in told}
        kernel = te.create_prim_func([*params, *untold.values()], "int64")
        kernel = substitute(kernel, self._own_sizes).without_attr("global_symbol")
        self.kernel: tir.PrimFunc = kernel.with_attrs(attrs) if attrs else kernel
        self.tir_vars = ShapeExpr(list(untold)) if untold else None

        back = {own: size for size, own in self._own_sizes.items()}
        infos = (operand.struct_info for operand in self.operands)
        device = next((info.vdevice for info in infos if isinstance(info, TensorStructInfo)), None)
        self.results = [
            TensorStructInfo([substitute(n, back) for n in output.shape], output.dtype, device)
            for output in outputs
        ]

    def _convert(self, arg: Any) -> Any:
        if isinstance(arg, Expr):
            return self._convert_value(self._normalize(arg))
        if isinstance(arg, list | tuple):
            return (list if type(arg) is not tuple else tuple)(map(self._convert, arg))
        if isinstance(arg, dict):
            return {key: self._convert(item) for key, item in arg.items()}
        if isinstance(arg, tir.PrimExpr) and not isinstance(arg, tir.IntImm):
            for size in variables(arg):
                if size not in self._own_sizes:
                    self._own_sizes[size] = size.renamed()
            return substitute(arg, self._own_sizes)
        return arg

    def _convert_value(self, value: Expr) -> Any:
        info = value.struct_info
        if isinstance(value, StringImm | DataTypeImm):
            return value.value
        if isinstance(value, Tuple):
            return self._convert(value.fields)
        if isinstance(info, TupleStructInfo):
            return self._convert([TupleGetItem(value, i) for i in range(len(info.fields))])
        if isinstance(value, ShapeExpr):
            return self._convert(value.values)
        if isinstance(info, PrimStructInfo) and info.value is not None:
            return self._convert(info.value)
        count = len(self._inputs)
        name = ascii_uppercase[count] if count < len(ascii_uppercase) else f"input{count}"
        if isinstance(info, PrimStructInfo):
            self._inputs.append(tir.Var(getattr(value, "name_hint", name), info.dtype))
        elif isinstance(info, TensorStructInfo) and info.extents is not None and info.dtype:
            self._inputs.append(te.placeholder(self._convert(info.extents), info.dtype, name))
        else:
            hint = (
                "pass its extents" if isinstance(info, ShapeStructInfo) else "match_cast it first"
            )
            raise CheckError(
                f"a kernel takes tensors of known extents and dtype, shape expressions and "
                f"primitive values, not a variable of {info}: {hint}"
            )
        self.operands.append(value)
        return self._inputs[-1]
