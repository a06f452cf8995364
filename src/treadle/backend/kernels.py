"""Adds tensor work to the open stretch: kernel calls, their results, and views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from treadle import tir
from treadle.backend.assembly import Assembly
from treadle.backend.code import Code, Computed, Held, Value, Weight, is_native
from treadle.backend.regions import NeedsMachine
from treadle.backend.values import ShapeValue, TensorValue
from treadle.errors import BadTypeError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.span import origin
from treadle.relax import expr as rx
from treadle.relax.op.core import CallTIRInplace
from treadle.relax.struct_info import ShapeStructInfo, StructInfo, TensorStructInfo, TupleStructInfo


class KernelCaller:
    def __init__(
        self, name: str, code: Code, assembly: Assembly, evaluate: Callable[[rx.Expr], Value]
    ) -> None:
        self._name, self._code, self._assembly, self._evaluate = name, code, assembly, evaluate

    def runs_natively(self, callee: rx.Expr) -> bool:
        """Whether a stretch can call this. The machine calls a kernel that returns a value."""
        name = callee.name_hint if isinstance(callee, GlobalVar) else None
        return name in self._assembly.kernels and name not in self._assembly.returning

    def _what(self, call: rx.Call) -> str:
        return f"the result of {origin(call.span) or f'a call in {self._name}'}"

    def extents(self, shape: Value) -> Sequence[tir.PrimExpr]:
        leaf = self._code.leaf(shape)
        if not isinstance(leaf, ShapeValue):
            raise BadTypeError(f"{self._name} gives a kernel its sizes in what is no shape")
        return leaf.extents

    def known_extents(self, tensor: Value) -> Sequence[tir.PrimExpr] | None:
        if isinstance(tensor, Weight):
            return list(map(tir.index, tensor.array.shape))
        return tensor.tensor.extents if isinstance(tensor, Computed) else None

    def can_allocate(self, info: StructInfo) -> bool:
        return isinstance(info, TensorStructInfo) and info.shape is not None and is_native(info)

    def _result_extents(self, info: StructInfo, what: str) -> Sequence[tir.PrimExpr]:
        if not self.can_allocate(info):
            raise UnsupportedError(f"{what} needs a known dtype and shape, but has {info}")
        assert isinstance(info, TensorStructInfo)
        assert info.shape is not None
        return self.extents(self._evaluate(info.shape)) if info.extents is None else info.extents

    def _allocated(self, info: StructInfo, what: str) -> Value:
        if isinstance(info, TupleStructInfo):
            return [self._allocated(field, what) for field in info.fields]
        extents = self._result_extents(info, what)
        assert isinstance(info, TensorStructInfo)
        return self._code.computed(self._code.stretch.allocate(extents, info.dtype, what))

    def allocate(self, call: rx.Call) -> tuple[Value, list[Value]]:
        """New storage for the result of a call: as that result, and as a flat list."""
        self._code.work_on(self._assembly.places.of(call.struct_info))
        return self._results(call)

    def _results(self, call: rx.Call) -> tuple[Value, list[Value]]:
        result = self._allocated(call.struct_info, self._what(call))
        return result, list(self._flat(result))

    def view(self, call: rx.Call) -> Value:
        data = self._evaluate(call.args[0])
        self._code.work_on(self._assembly.places.of(call.struct_info))
        source, what = self._code.leaf(data), self._what(call)
        assert isinstance(source, TensorValue)
        info = call.struct_info
        assert isinstance(info, TensorStructInfo)
        extents = self._result_extents(info, what)
        view = replace(source, extents=extents, dtype=info.dtype or source.dtype)
        sizes = self._code.stretch.sizes
        sizes.require_shape(view.extents, view.dtype, what)
        sizes.require_equal(f"the size in bytes of {what}", source.size, view.size)
        return self._code.computed(view)

    def write_rows(self, call: rx.Call) -> Value:
        values = list(map(self._evaluate, call.args))
        self._code.work_on(self._assembly.places.of(call.struct_info))
        whole, first, rows = map(self._code.leaf, values)
        assert isinstance(whole, TensorValue) and isinstance(rows, TensorValue)  # noqa: PT018
        assert isinstance(first, tir.PrimExpr)
        what = f"a row of {origin(call.span) or self._name}"
        self._code.stretch.write_rows(whole, first, rows, what)
        return values[0]

    def read_extents(self, call: rx.Call) -> Value:
        """A `tensor_to_shape` inside a branch or a loop."""
        vector, info = self._code.leaf(self._evaluate(call.args[0])), call.struct_info
        assert isinstance(info, ShapeStructInfo)
        if info.ndim < 0 or not self._assembly.places.is_on_cpu(call.args[0].struct_info):
            raise NeedsMachine
        assert isinstance(vector, TensorValue)
        return self._code.stretch.read_extents(vector, info.ndim, self._what(call))

    def call(self, call: rx.Call, inputs: list[Value]) -> Value:
        """A `call_tir`, whose outputs are new unless it is in place."""
        self._work_for(call.args[0], call)
        info = call.struct_info
        if isinstance(call.attrs, CallTIRInplace):
            inputs, indices = list(inputs), call.attrs.inplace_indices
            infos = info.fields if isinstance(info, TupleStructInfo) else [info]
            results = []
            for index, field in zip(indices, infos, strict=True):
                if index >= 0:
                    inputs[index] = self._writable(inputs[index])
                results.append(
                    inputs[index] if index >= 0 else self._allocated(field, self._what(call))
                )
            outputs = [result for index, result in zip(indices, results, strict=True) if index < 0]
            result = results if isinstance(info, TupleStructInfo) else results[0]
        else:
            result, outputs = self._results(call)
        sizes = self.extents(self._evaluate(call.args[2])) if len(call.args) > 2 else []
        self.call_directly(call.args[0], [*inputs, *outputs, *sizes], call)
        return result

    def _work_for(self, callee: rx.Expr, call: rx.Call) -> None:
        assert isinstance(callee, GlobalVar)
        infos = call.struct_info, *(arg.struct_info for arg in call.args if arg is not callee)
        self._code.work_on(self._assembly.place_of_kernel(callee.name_hint, *infos))

    def _writable(self, value: Value) -> Value:
        tensor = self._code.leaf(value)
        if not isinstance(tensor, TensorValue):
            return value
        writable = self._code.stretch.writable(tensor)
        return value if writable is tensor else self._code.computed(writable)

    def call_directly(self, callee: rx.Expr, arguments: list[Value], call: rx.Call) -> Value:
        """Call a kernel on all of its arguments, for its effect."""
        if not (isinstance(callee, GlobalVar) and self.runs_natively(callee)):
            raise UnsupportedError(f"{self._name} must name a PrimFunc here, not {callee}")
        flat = list(self._flat(arguments))
        self._work_for(callee, call)
        operands = list(map(self._code.leaf, flat))
        inputs = dict.fromkeys(x.storage.input_name for x in operands if isinstance(x, TensorValue))
        reading = ", ".join(repr(name) for name in inputs if name)
        where = f"{origin(call.span) or callee.name_hint}{reading and f', reading input {reading}'}"
        kernel = self._assembly.kernels[callee.name_hint]
        self._code.stretch.call(callee.name_hint, kernel, operands, where, call.span)
        return []

    def _flat(self, value: Value) -> Iterator[Value]:
        if isinstance(value, Held) and isinstance(value.info, TupleStructInfo):
            value = [*self._code.fields(value, value.info)]
        if isinstance(value, list):
            for item in value:
                yield from self._flat(item)
        else:
            yield value
