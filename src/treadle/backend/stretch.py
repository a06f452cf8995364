"""Builds the two native functions of a stretch; `runtime.program.Stretch` says what they do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from treadle import tir
from treadle.backend.assembly import Assembly, KernelCall
from treadle.backend.places import CPU
from treadle.backend.regions import NeedsMachine, Region
from treadle.backend.sizes import Sizes, described, literal
from treadle.backend.values import (
    Leaf,
    ShapeValue,
    Storage,
    TensorValue,
    as_word,
    from_word,
    operand_claims,
)
from treadle.codegen.llvm.builder import kernel_symbol
from treadle.codegen.llvm.statements import WHERE
from treadle.dtype import HANDLE, INT64, VOID, DataType
from treadle.errors import BadTypeError
from treadle.ir.expr import Op
from treadle.ir.span import Span
from treadle.lowering import size_parameters
from treadle.lowering.builtins import lower_builtins
from treadle.lowering.checking import is_checking
from treadle.runtime.gpu.program import COPY, MARK
from treadle.runtime.program import Kind, Stretch, ValueSpec
from treadle.tir import PrimExpr, PrimFunc, Stmt, Var, builtin
from treadle.tir.stmt import no_op

_CALL_PACKED = Op.get("tir.tvm_call_packed")


class StretchBuilder:
    """Takes inputs and kernel calls in order, then the outputs; and then `finish`.

    `inherit` is asked for each size that is used before the stretch has defined it.
    """

    def __init__(
        self, name: str, assembly: Assembly, inherit: Callable[[Var], None] = lambda size: None
    ) -> None:
        self.root = self.region = Region(Sizes(inherit))
        """The whole stretch, and the part of it that takes the next step."""
        self.place: str | None = None
        """Where its kernels run and its outputs lie. That is open until it has work."""
        self._name, self._assembly = name, assembly
        self._tables = {
            table: tir.decl_buffer([tir.index(0)], dtype, table)
            for table, dtype in [
                ("words", INT64),
                ("planned", INT64),
                ("pointers", HANDLE),
                ("constants", HANDLE),
            ]
        }
        self._used = {"words": 0, "pointers": 0}
        self._inputs: list[ValueSpec] = []
        self._outputs: list[ValueSpec] = []
        self._planned: list[PrimExpr] = []

    @property
    def sizes(self) -> Sizes:
        return self.region.sizes

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    def _next(self, table: str) -> PrimExpr:
        self._used[table] += 1
        return tir.BufferLoad(self._tables[table], [tir.index(self._used[table] - 1)])

    # Values

    def input(
        self, what: str, kind: Kind, dtype: DataType, declared: Sequence[PrimExpr | None]
    ) -> Leaf:
        """The next input, with the extents that it really has. `declared` only describes it."""
        shape = tuple(map(described, declared))
        self._inputs.append(ValueSpec(what, str(dtype), shape, kind))
        if kind == "scalar":
            return self.root.sizes.define(from_word(self._next("words"), dtype))
        extents = [self.root.sizes.fresh("extent", self._next("words")) for _ in declared]
        if kind == "shape":
            return ShapeValue(extents)
        storage = self.root.storage(address=self._next("pointers"), input=len(self._inputs) - 1)
        return TensorValue(storage, extents, dtype)

    def constant(self, array: NDArray[Any]) -> TensorValue:
        address = self._tables["constants"][tir.index(self._assembly.constant(array))]
        storage = self.region.storage(address=address, is_constant=True)
        return TensorValue(storage, list(map(tir.index, array.shape)), DataType(array.dtype))

    def allocate(self, extents: Sequence[PrimExpr], dtype: DataType, what: str) -> TensorValue:
        """A tensor for the next kernel to write."""
        self.sizes.require_shape(extents, dtype, what)
        value = TensorValue(Storage(), extents, dtype)
        self.region.reserve(value.storage, value.size)
        return value

    def writable(self, tensor: TensorValue) -> TensorValue:
        """A tensor that a kernel is about to write to: itself, or a copy if it is a constant."""
        if tensor.storage.input is not None and self.region is not self.root:
            raise NeedsMachine  # or it would have to be writable whichever path is taken
        if tensor.storage.is_constant:
            source, tensor = tensor, self.allocate(tensor.extents, tensor.dtype, "a copy")
            self._copy(source, tensor.storage.pointer)
        tensor.storage.is_written = True
        return tensor

    def _copy(self, source: TensorValue, target: PrimExpr) -> None:
        self.region.use(source.storage)
        arguments = target, source.storage.pointer, source.size
        self.region.steps.append(
            _recorded(COPY, *arguments)
            if self._is_on_gpu
            else tir.Evaluate(builtin.call_extern(HANDLE, "memcpy", *arguments))
        )

    @property
    def _is_on_gpu(self) -> bool:
        return self.place not in (None, CPU)

    def output(self, value: Leaf) -> None:
        """The next output."""
        if isinstance(value, PrimExpr):
            self._outputs.append(ValueSpec("", str(value.dtype), (), "scalar"))
            self._planned.append(as_word(value))
            return
        shape = tuple(map(described, value.extents))
        self._planned.extend(value.extents)
        if isinstance(value, ShapeValue):
            self._outputs.append(ValueSpec("", str(INT64), shape, "shape"))
            return
        self._outputs.append(ValueSpec("", str(value.dtype), shape))
        self.deliver(value, self._next("pointers"))

    def deliver(self, tensor: TensorValue, target: PrimExpr) -> None:
        """Have a tensor at this address when the region ends. A new one is simply made there."""
        if tensor.storage.address is None and tensor.storage in self.region.storages:
            tensor.storage.address = target
        else:
            self._copy(tensor, target)

    def write_rows(self, whole: TensorValue, first: PrimExpr, rows: TensorValue, what: str) -> None:
        """Copy `rows` into a tensor that the program has allocated, from its row `first` on."""
        for axis, extent in enumerate(whole.extents[1:]):
            self.sizes.require_equal(f"axis {axis} of {what}", extent, rows.extents[1 + axis])
        fits = tir.op.all(first >= 0, first <= whole.extents[0] - rows.extents[0])
        self.sizes.require(fits, f"there is no room for {literal(what)} at %d", first)
        # No caller has it, so only a GPU, which may work on copies of its inputs, needs to know.
        whole.storage.is_written |= self._is_on_gpu
        self.region.use(whole.storage)
        start = whole.element(math.prod(whole.extents[1:], start=first))
        self._copy(rows, builtin.address_of(start))

    def read_extents(self, vector: TensorValue, count: int, what: str) -> ShapeValue:
        """The elements of a vector as sizes. What follows needs them, so it is a new region."""
        self.sizes.require_equal(f"the length of {what}", tir.index(count), vector.extents[0])
        self.region.use(vector.storage)
        rest = self.region.inner()
        self.region.nest([rest], lambda code: code)
        self.region = rest
        elements = (vector.element(tir.index(i)) for i in range(count))
        extents = [rest.sizes.define(element.astype(INT64)) for element in elements]
        for extent in extents:
            rest.sizes.require(extent >= 0, f"{literal(what)} has the negative extent %d", extent)
            rest.sizes.facts.assume(extent >= 0)
        return ShapeValue(extents)

    # Calls

    def call(
        self,
        name: str,
        kernel: PrimFunc,
        operands: Sequence[Leaf],
        where: str | None = None,
        span: Span | None = None,
    ) -> None:
        """Run a kernel, once its operands are checked against its parameters."""
        if len(operands) != len(kernel.params):
            raise BadTypeError(f"{name} takes {len(kernel.params)} arguments, not {len(operands)}")
        operands = list(operands)
        for position in self._assembly.written_parameters(kernel):
            if isinstance(target := operands[position], TensorValue):
                operands[position] = self.writable(target)
        claims: list[tuple[str, PrimExpr, PrimExpr]] = []
        for param, operand in zip(kernel.params, operands, strict=True):
            claims += operand_claims(name, param, kernel.buffer_map.get(param), operand)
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
        tensors = {k: x for k, x in enumerate(operands) if isinstance(x, TensorValue)}
        for tensor in tensors.values():
            self.region.use(tensor.storage)
        weights = [k for k, tensor in tensors.items() if tensor.storage.is_constant]
        step = self._assembly.caller(KernelCall(name, arguments, own, weights, span))
        if self._is_on_gpu and where is not None:
            step = tir.sequence([_recorded(MARK, tir.StringImm(where)), step])
        self.region.steps.append(
            step if where is None else tir.AttrStmt(None, WHERE, tir.StringImm(where), step)
        )

    def require_apart(self, one: TensorValue, other: TensorValue, message: str) -> None:
        """Refuse a run in which two tensors on the host share memory."""
        (a, m), (b, n) = ((as_word(x.storage.pointer), x.size) for x in (one, other))
        is_apart = tir.op.any(a + m <= b, b + n <= a, m == 0, n == 0)
        check = tir.AssertStmt(is_apart, builtin.formatted(literal(message)), no_op())
        self.region.steps.append(check)

    def finish(self, returns_number: bool = False) -> int:
        """Add the stretch and its two functions to the assembly, and give its number."""
        root, sizes, tables = self.root, self.sizes, {**self._tables, "arena": self.root.arena}
        body, arena_bytes = root.lowered(is_checking() and not self._is_on_gpu)
        answers = [
            tir.BufferStore(tables["planned"], word, [tir.index(position)])
            for position, word in enumerate([arena_bytes, *self._planned])
        ]

        def function(role: str, parameters: str, body: Stmt) -> str:
            name = self._assembly.local_name(f"{self._name}.{role}")
            params = [tables[table].data for table in parameters.split()]
            self._assembly.drivers[name] = PrimFunc(params, sizes.defined_in(body))
            return kernel_symbol(name)

        inputs = {s.input: s for s in root.storages if s.input is not None}
        self._assembly.stretches.append(
            Stretch(
                function("plan", "words planned", tir.sequence([*sizes.checks, *answers])),
                function("run", "words pointers constants arena", body) if root.steps else None,
                tuple(self._inputs),
                tuple(self._outputs),
                tuple(n for n, storage in inputs.items() if storage.is_written),
                returns_number,
                self.place or CPU,
                tuple(n for n, s in inputs.items() if not (s.is_used or s.is_written)),
            )
        )
        return len(self._assembly.stretches) - 1


def _recorded(name: str, *arguments: PrimExpr) -> Stmt:
    """A call of one of the functions that record a GPU's work."""
    return lower_builtins(tir.Evaluate(builtin.call_intrin(VOID, _CALL_PACKED, name, *arguments)))
