"""Builds the two native functions of a stretch; `runtime.program.Stretch` says what they do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from treadle import tir
from treadle.backend.memory import Lifetime, plan_arena
from treadle.backend.sizes import Sizes, spelled
from treadle.codegen.llvm.expressions import kernel_symbol
from treadle.codegen.llvm.statements import WHERE
from treadle.dtype import HANDLE, INT64, DataType
from treadle.errors import BadTypeError
from treadle.ir.expr import GlobalVar
from treadle.lowering import size_parameters
from treadle.runtime.program import Kind, Stretch, ValueSpec
from treadle.tir import IntImm, PrimExpr, PrimFunc, Stmt, Var, builtin


@dataclass(eq=False)
class Storage:
    """Memory that tensors view. It lies in the arena for as long as `address` is None."""

    address: PrimExpr | None = None
    life: Lifetime | None = None
    input_name: str | None = None
    pointer: Var = field(default_factory=lambda: Var("data", HANDLE))


@dataclass(frozen=True, eq=False)
class TensorValue:
    storage: Storage
    extents: Sequence[PrimExpr]
    dtype: DataType

    @property
    def size(self) -> PrimExpr:
        """In bytes."""
        return math.prod(self.extents, start=tir.index(self.dtype.itemsize))


@dataclass(frozen=True, eq=False)
class ShapeValue:
    extents: Sequence[PrimExpr]


Leaf = TensorValue | ShapeValue | PrimExpr


class Constants:
    """The weights of an executable. An array that is used twice is stored once."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        self._positions: dict[tuple[int, int], int] = {}

    def position(self, array: NDArray[Any]) -> int:
        key = array.ctypes.data, array.nbytes
        if key not in self._positions:
            self._positions[key] = len(self.arrays)
            self.arrays.append(array)
        return self._positions[key]


class StretchBuilder:
    """Take the inputs, then the kernel calls in order, then the outputs; and then `finish`."""

    def __init__(self, name: str, constants: Constants) -> None:
        self.sizes = Sizes()
        self._name, self._constants = name, constants
        self._tables = {
            table: tir.decl_buffer([tir.index(0)], dtype, table)
            for table, dtype in [
                ("words", INT64),
                ("planned", INT64),
                ("pointers", HANDLE),
                ("constants", HANDLE),
                ("arena", "uint8"),
            ]
        }
        self._used = {"words": 0, "pointers": 0}
        self._inputs: list[ValueSpec] = []
        self._outputs: list[ValueSpec] = []
        self._planned: list[PrimExpr] = []
        self._storages: list[Storage] = []
        self._steps: list[Stmt] = []

    def _next(self, table: str) -> PrimExpr:
        self._used[table] += 1
        return tir.BufferLoad(self._tables[table], [tir.index(self._used[table] - 1)])

    def _storage(self, **fields: Any) -> Storage:
        self._storages.append(Storage(**fields))
        return self._storages[-1]

    # Values

    def input(
        self, name: str, kind: Kind, dtype: DataType, declared: Sequence[PrimExpr | None]
    ) -> Leaf:
        """The next input, with the extents that it really has. `declared` only describes it."""
        shape = tuple("?" if extent is None else _described(extent) for extent in declared)
        self._inputs.append(ValueSpec(name, str(dtype), shape, kind))
        if kind == "scalar":
            word, scalar = self._next("words"), Var(name, dtype)
            self.sizes.values[scalar] = (
                builtin.reinterpret("float64", word) if dtype.is_float else word
            ).astype(dtype)
            return scalar
        extents = [self.sizes.fresh(name, self._next("words")) for _ in declared]
        if kind == "shape":
            return ShapeValue(extents)
        return TensorValue(
            self._storage(address=self._next("pointers"), input_name=name), extents, dtype
        )

    @property
    def input_count(self) -> int:
        return len(self._inputs)

    def constant(self, array: NDArray[Any]) -> TensorValue:
        address = self._tables["constants"][tir.index(self._constants.position(array))]
        return TensorValue(
            self._storage(address=address), list(map(tir.index, array.shape)), DataType(array.dtype)
        )

    def allocate(self, extents: Sequence[PrimExpr], dtype: DataType, what: str) -> TensorValue:
        """A tensor for the next kernel to write."""
        for extent in extents:
            self.sizes.require_extent(extent, what)
        value, now = TensorValue(self._storage(), extents, dtype), len(self._steps)
        value.storage.life = Lifetime(self.sizes.facts.poly(value.size), now, now)
        return value

    def output(self, name: str, value: Leaf) -> int:
        """Return the position of a new output. Its kernel writes straight into the result."""
        if isinstance(value, PrimExpr):
            self._outputs.append(ValueSpec(name, str(value.dtype), (), "scalar"))
            is_float = value.dtype.is_float
            self._planned.append(
                builtin.reinterpret(INT64, value.astype("float64"))
                if is_float
                else value.astype(INT64)
            )
            return len(self._outputs) - 1
        shape = tuple(map(_described, value.extents))
        self._planned.extend(value.extents)
        if isinstance(value, ShapeValue):
            self._outputs.append(ValueSpec(name, str(INT64), shape, "shape"))
            return len(self._outputs) - 1
        self._outputs.append(ValueSpec(name, str(value.dtype), shape))
        result = self._next("pointers")
        if value.storage.address is None:
            value.storage.address = result
        else:  # an input, a constant or another output: the caller gets a copy
            copy = builtin.call_extern(HANDLE, "memcpy", result, value.storage.pointer, value.size)
            self._steps.append(tir.Evaluate(copy))
        return len(self._outputs) - 1

    # Calls

    def call(
        self, name: str, kernel: PrimFunc, operands: Sequence[Leaf], where: str | None
    ) -> None:
        """Run a kernel, once its operands are checked against its parameters."""
        if len(operands) != len(kernel.params):
            raise BadTypeError(f"{name} takes {len(kernel.params)} arguments, not {len(operands)}")
        claims: list[tuple[str, PrimExpr, PrimExpr]] = []
        for param, operand in zip(kernel.params, operands, strict=True):
            claims += _claims(name, param, kernel.buffer_map.get(param), operand)
        own: dict[Var, PrimExpr] = {}
        for what, declared, actual in claims:
            if isinstance(declared, Var) and declared not in own:
                own[declared] = self.sizes.fitted(actual, declared, what)
        for var in size_parameters(kernel):
            if var not in own:
                raise BadTypeError(f"{name} uses the size {var.name!r}, which no argument gives")
        for what, declared, actual in claims:
            if declared.dtype.is_int and not (
                isinstance(declared, Var) and own[declared] is actual
            ):
                self.sizes.require_equal(what, tir.substitute(declared, own), actual)
        arguments = [
            operand.storage.pointer if isinstance(operand, TensorValue) else own[param]
            for param, operand in zip(kernel.params, operands, strict=True)
        ]
        arguments += [own[var] for var in size_parameters(kernel)]
        for operand in operands:
            if isinstance(operand, TensorValue) and operand.storage.life is not None:
                operand.storage.life.last = len(self._steps)
        step: Stmt = tir.Evaluate(builtin.call_tir(GlobalVar(name), *arguments))
        self._steps.append(
            step if where is None else tir.AttrStmt(None, WHERE, tir.StringImm(where), step)
        )

    def finish(
        self, input_layout: Any, output_layout: Any, written: Sequence[int] = ()
    ) -> tuple[Stretch, dict[str, PrimFunc]]:
        """The description of the stretch, and its two functions by name."""
        tables, sizes = self._tables, self.sizes
        in_arena = [s for s in self._storages if s.address is None and s.life is not None]
        slots, homes = plan_arena([s.life for s in in_arena if s.life], sizes.facts)
        starts = [tir.index(0)]
        for slot in slots:
            starts.append(sizes.fresh("offset", starts[-1] + sizes.facts.expr(slot)))
        body = tir.sequence(self._steps)
        for storage in self._storages:
            if storage.address is None:
                assert storage.life is not None
                storage.address = builtin.address_of(tables["arena"][starts[homes[storage.life]]])
            body = tir.LetStmt(storage.pointer, storage.address, body)
        answers = [
            tir.BufferStore(tables["planned"], word, [tir.index(position)])
            for position, word in enumerate([starts[-1], *self._planned])
        ]
        plan, run = f"{self._name}.plan", f"{self._name}.run"
        stretch = Stretch(
            kernel_symbol(plan),
            kernel_symbol(run),
            tuple(self._inputs),
            tuple(self._outputs),
            input_layout,
            output_layout,
            tuple(written),
        )

        def function(parameters: str, body: Stmt) -> PrimFunc:
            return PrimFunc(
                [tables[name].data for name in parameters.split()], sizes.defined_in(body)
            )

        return stretch, {
            plan: function("words planned", tir.sequence([*sizes.checks, *answers])),
            run: function("words pointers constants arena", body),
        }


def _described(extent: PrimExpr) -> int | str:
    return extent.value if isinstance(extent, IntImm) else spelled(extent)


def _claims(
    kernel: str, param: Var, buffer: tir.Buffer | None, operand: Leaf
) -> list[tuple[str, PrimExpr, PrimExpr]]:
    """What a parameter declares, beside what its operand has."""
    what = f"argument {(buffer or param).name!r} of {kernel}"
    if buffer is None:
        if not isinstance(operand, PrimExpr):
            raise BadTypeError(f"{what} must be a scalar")
        return [(what, param, operand)]
    lanes = [tir.index(buffer.dtype.lanes)] if buffer.dtype.lanes > 1 else []
    shape = [*buffer.shape, *lanes]
    if not isinstance(operand, TensorValue):
        raise BadTypeError(f"{what} must be a tensor")
    if (operand.dtype, len(operand.extents)) != (buffer.dtype.scalar, len(shape)):
        raise BadTypeError(
            f"{what} must be {buffer.dtype.scalar} of rank {len(shape)}, but is {operand.dtype} "
            f"of rank {len(operand.extents)}"
        )
    claims = [(f"axis {axis} of {what}", n, operand.extents[axis]) for axis, n in enumerate(shape)]
    for axis, stride in enumerate(buffer.strides):
        dense = math.prod(operand.extents[axis + 1 : len(buffer.shape)], start=tir.index(1))
        claims.append((f"stride {axis} of {what}", stride, dense))
    return [*claims, (f"the offset of {what}", buffer.elem_offset, tir.index(0))]
