"""Reads a function that users can call, of either IR, into a stretch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from treadle import tir
from treadle.backend.stretch import Constants, Leaf, ShapeValue, StretchBuilder, TensorValue
from treadle.dtype import INT64
from treadle.errors import BadTypeError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.names import NameSupply
from treadle.ir.span import Span, source_names
from treadle.ir.traversal import find
from treadle.relax import expr as rx
from treadle.relax.op.core import CallTIR, CallTIRInplace
from treadle.relax.op.definition import operator_of
from treadle.relax.sizes import leaves
from treadle.relax.struct_info import (
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.runtime.program import Stretch

_Value: TypeAlias = "Leaf | list[_Value]"
_NAMED_NODES = 6
"""How many of a fused kernel's nodes an error names."""


def kernel_entry(
    name: str, kernel: tir.PrimFunc, constants: Constants, returns: bool = False
) -> tuple[Stretch, dict[str, tir.PrimFunc]]:
    """A stretch that checks its arguments and passes them to one kernel.

    If the kernel `returns`, its last parameter takes the result.
    """
    builder = StretchBuilder(name, constants)
    operands, written = [], []
    stored = {store.buffer.data for store in find(tir.BufferStore, kernel.body)}
    for position, param in enumerate(kernel.params[: -1 if returns else None]):
        buffer = kernel.buffer_map.get(param)
        if buffer is None:
            if param.dtype.is_handle:
                raise UnsupportedError(
                    f"the parameter {param.name} of {name} is not matched to a buffer"
                )
            operands.append(builder.input(param.name, "scalar", param.dtype, []))
            continue
        lanes = [tir.index(buffer.dtype.lanes)] if buffer.dtype.lanes > 1 else []
        operands.append(
            builder.input(buffer.name, "tensor", buffer.dtype.scalar, [*buffer.shape, *lanes])
        )
        if buffer.data in stored:
            written.append(position)
    inputs = list(range(len(operands)))
    if returns:
        operands.append(
            builder.allocate([], kernel.buffer_map[kernel.params[-1]].dtype, "the result")
        )
    builder.call(name, kernel, operands, None)
    output = builder.output("result", operands[-1]) if returns else None
    stretch, functions = builder.finish(inputs, output, written)
    return replace(stretch, returns_number=returns), functions


def graph_entry(
    name: str, mod: IRModule, constants: Constants
) -> tuple[Stretch, dict[str, tir.PrimFunc]]:
    """A stretch for a Relax function that is a straight run of kernel calls and views."""
    return _GraphReader(name, mod, constants).read(mod[name])


class _GraphReader:
    def __init__(self, name: str, mod: IRModule, constants: Constants) -> None:
        self._name, self._mod = name, mod
        self._builder = StretchBuilder(name, constants)
        self._values: dict[rx.Expr, _Value] = {}
        self._claims: list[tuple[str, tir.PrimExpr, tir.PrimExpr]] = []

    def read(self, func: rx.Function) -> tuple[Stretch, dict[str, tir.PrimFunc]]:
        names = func.attrs.get("input_names") or [param.name_hint for param in func.params]
        layout = []
        for param, name in zip(func.params, names, strict=True):
            self._values[param], positions = self._parameter(name, param.struct_info)
            layout.append(positions)
        self._settle()
        for binding in func.body.bindings:
            value = self._evaluate(binding.value)
            if isinstance(binding, rx.MatchCast):
                value = self._matched(
                    value, binding.struct_info, _origin(binding.span) or repr(binding.var.name_hint)
                )
                self._settle()
            self._values[binding.var] = value
        result = self._matched(self._evaluate(func.body.body), func.ret_struct_info, "the result")
        self._settle()
        given, supply = iter(func.attrs.get("output_names") or ()), NameSupply()

        def output(value: _Value) -> Any:
            if isinstance(value, list):
                return list(map(output, value))
            return self._builder.output(supply.fresh_name(next(given, "output")), value)

        return self._builder.finish(layout, output(result))

    def _settle(self) -> None:
        self._builder.sizes.match(self._claims)
        self._claims = []

    def _parameter(self, name: str, info: StructInfo) -> tuple[_Value, Any]:
        """The value of a parameter, and the positions of the inputs that make it up."""
        if isinstance(info, TupleStructInfo):
            fields = [self._parameter(f"{name}[{i}]", field) for i, field in enumerate(info.fields)]
            return [value for value, _ in fields], [positions for _, positions in fields]
        position = self._builder.input_count
        if isinstance(info, PrimStructInfo):
            value = self._builder.input(name, "scalar", info.dtype, [])
        elif isinstance(info, ShapeStructInfo) and info.ndim >= 0:
            value = self._builder.input(name, "shape", INT64, info.values or [None] * info.ndim)
        elif isinstance(info, TensorStructInfo) and info.ndim >= 0 and info.dtype:
            value = self._builder.input(
                name, "tensor", info.dtype, info.extents or [None] * info.ndim
            )
        else:
            raise UnsupportedError(
                f"the parameter {name!r} needs a known dtype and rank, but has {info}"
            )
        return self._matched(value, info, f"input {name!r}"), position

    def _matched(self, value: _Value, info: StructInfo, what: str) -> _Value:
        """Claim that a value has this struct info, and give it the extents that are named there."""
        match value, info:
            case _, ObjectStructInfo():
                return value
            case list(), TupleStructInfo() if len(value) == len(info.fields):
                return [self._matched(v, f, what) for v, f in zip(value, info.fields, strict=True)]
            case tir.PrimExpr(), PrimStructInfo() if value.dtype is info.dtype:
                if info.value is not None:
                    self._builder.sizes.match([(what, info.value, value)], is_extent=False)
                return value if info.value is None else info.value
            case TensorValue(), TensorStructInfo() if info.dtype in ("", value.dtype):
                declared = info.extents
                if isinstance(info.shape, rx.Var):
                    declared = self._extents(info.shape)
            case ShapeValue(), ShapeStructInfo():
                declared = info.values
            case _:
                raise BadTypeError(f"{what} cannot have {info}")
        if info.ndim not in (-1, len(value.extents)):
            raise BadTypeError(
                f"{what} must have rank {info.ndim}, but has rank {len(value.extents)}"
            )
        if declared is None:
            return value
        pairs = enumerate(zip(declared, value.extents, strict=True))
        self._claims += [(f"axis {axis} of {what}", *pair) for axis, pair in pairs]
        return replace(value, extents=declared)

    def _extents(self, shape: rx.Expr) -> Sequence[tir.PrimExpr]:
        value = self._evaluate(shape)
        assert isinstance(value, ShapeValue)
        return value.extents

    def _evaluate(self, expr: rx.Expr) -> _Value:
        if expr in self._values:
            return self._values[expr]
        match expr:
            case rx.Constant():
                return self._builder.constant(expr.data.array)
            case rx.Tuple():
                return list(map(self._evaluate, expr.fields))
            case rx.TupleGetItem() if isinstance(whole := self._evaluate(expr.tuple_value), list):
                return whole[expr.index]
            case rx.ShapeExpr():
                return ShapeValue(expr.values)
            case rx.PrimValue():
                return expr.value
            case rx.Call():
                return self._call(expr)
        raise self._unsupported(f"a Relax {type(expr).__name__}")

    def _unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"Treadle cannot run {what} yet: {self._name} must be a straight sequence of operators "
            "and kernel calls, on tensors whose shapes follow from those of the inputs"
        )

    def _call(self, call: rx.Call) -> _Value:
        operator = operator_of(call)
        what = _origin(call.span) or f"a call in {self._name}"
        if operator is not None and operator.is_view:
            source = self._evaluate(call.args[0])
            assert isinstance(source, TensorValue)
            view = replace(source, extents=self._known_extents(call.struct_info))
            sizes = self._builder.sizes
            for extent in view.extents:
                sizes.require_extent(extent, what)
            sizes.require_equal(
                f"the size in bytes of the result of {what}", source.size, view.size
            )
            return view
        callee = call.args[0] if isinstance(operator, CallTIR) else None
        if isinstance(operator, CallTIRInplace) or not isinstance(callee, GlobalVar):
            raise self._unsupported(f"the call of {getattr(call.op, 'name', call.op)}")
        operands = list(_flat(self._evaluate(call.args[1])))
        results = [
            self._builder.allocate(self._known_extents(info), info.dtype, f"the result of {what}")  # type: ignore[attr-defined]
            for info in leaves(call.struct_info)
        ]
        sizes_passed = self._extents(call.args[2]) if len(call.args) > 2 else []
        inputs = dict.fromkeys(x.storage.input_name for x in operands if isinstance(x, TensorValue))
        reading = ", ".join(repr(name) for name in inputs if name is not None)
        where = (
            f"{_origin(call.span) or callee.name_hint}{reading and f', reading input {reading}'}"
        )
        self._builder.call(
            callee.name_hint, self._mod[callee], [*operands, *results, *sizes_passed], where
        )
        return list(results) if isinstance(call.struct_info, TupleStructInfo) else results[0]

    def _known_extents(self, info: StructInfo) -> Sequence[tir.PrimExpr]:
        if not isinstance(info, TensorStructInfo) or info.shape is None or not info.dtype:
            raise self._unsupported(f"a call whose result is {info}")
        return self._extents(info.shape)


def _flat(value: _Value) -> Iterator[Leaf]:
    if isinstance(value, list):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _origin(span: Span | None) -> str:
    """The nodes of the model that something was made from, in words."""
    names = source_names(span)
    more = f" and {len(names) - _NAMED_NODES} more" if len(names) > _NAMED_NODES else ""
    listed = ", ".join(map(repr, names[:_NAMED_NODES]))
    return listed and f"node{'s' * (len(names) > 1)} {listed}{more}"
