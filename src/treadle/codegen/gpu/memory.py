"""The C for pointers, loads and stores. A run of elements that is aligned moves at once."""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.arith import Facts
from treadle.codegen.gpu.prelude import Prelude
from treadle.codegen.gpu.values import Pointer, Value, bare, is_packed, memory_type
from treadle.codegen.gpu.writer import Writer
from treadle.dtype import INT64, DataType
from treadle.errors import BadValueError
from treadle.runtime.gpu.program import POINTER_ALIGNMENT
from treadle.tir import IntImm, PrimExpr, Var

Access = tir.BufferLoad | tir.BufferStore


class Memory(Writer):
    def __init__(self, prelude: Prelude, must_go_on: bool) -> None:
        super().__init__(prelude, must_go_on)
        self.pointers: dict[Var, Pointer] = {}
        self.volatile: set[Var] = set()
        """The pointers whose accesses a C compiler must neither drop nor reorder."""

    def pointer_of(self, var: Var) -> Pointer:
        if var not in self.pointers:
            raise BadValueError(f"the pointer {var.name} is used, but nothing defines it")
        return self.pointers[var]

    def typed(self, pointer: Pointer, element: str) -> str:
        if pointer.element == element:
            return pointer.text
        return f"(({self.dialect.spaces[pointer.space]}{element}*){pointer.text})"

    def elements(self, access: Access, positions: Sequence[Value]) -> list[Value]:
        """Where each lane lies, counted in scalars. A buffer's element may be a vector."""
        lanes = access.buffer.dtype.lanes
        if lanes == 1:
            return list(positions)
        count, *within = (self.constant(k, INT64) for k in (lanes, *range(lanes)))
        firsts = (self.named(self.binary(tir.Mul, INT64, at, count)) for at in positions)
        return [self.binary(tir.Add, INT64, first, k) for first in firsts for k in within]

    def load(self, load: tir.BufferLoad, at: list[Value], mask: list[Value] | None) -> list[Value]:
        dtype, zero = load.dtype.scalar, self.constant(0, load.dtype.scalar)
        if run := self._run(load, load.dtype):
            values = []
            for first in at[:: run.lanes]:
                name = self.name(load.buffer.name)
                self.line(
                    f"const {self.prelude.run_of(run)} {name} = {self._at(load, first, run)};"
                )
                values += [self.loaded(text, dtype) for text in _unpacked(name, run)]
            return values
        values = [self.loaded(self._at(load, position), dtype) for position in at]
        tests = self._tests(mask, len(at))
        return [
            self.choice(Value(f"({test})", "bool"), dtype, value, zero) if test else value
            for test, value in zip(tests, values, strict=True)
        ]

    def store(
        self, store: tir.BufferStore, at: list[Value], values: list[Value], mask: list[Value] | None
    ) -> None:
        texts = [self.stored(value, store.value.dtype.scalar) for value in values]
        if run := self._run(store, store.value.dtype):
            for k in range(0, len(at), run.lanes):
                name, lanes = self.name(store.buffer.name), _packed(texts[k : k + run.lanes], run)
                self.line(f"const {self.prelude.run_of(run)} {name} = {{{{{lanes}}}}};")
                self.line(f"{self._at(store, at[k], run)} = {name};")
            return
        for test, position, text in zip(self._tests(mask, len(at)), at, texts, strict=True):
            self.line(f"{test and f'if ({test}) '}{self._at(store, position)} = {bare(text)};")

    def _tests(self, mask: list[Value] | None, lanes: int) -> list[str]:
        own = [None] * lanes if mask is None else [value.text for value in mask]
        return [" && ".join(filter(None, [self.is_sound, test])) for test in own]

    def _at(self, access: Access, position: Value, run: DataType | None = None) -> str:
        pointer = self.pointer_of(access.buffer.data)
        kind = memory_type(access.buffer.dtype)
        if access.buffer.data in self.volatile:
            kind = f"volatile {kind}"
        element = f"{self.typed(pointer, kind)}[{bare(position)}]"
        if run is None:
            return element
        return f"*({self.dialect.spaces[pointer.space]}{self.prelude.run_of(run)}*)&{element}"

    def _run(self, access: Access, dtype: DataType) -> DataType | None:
        """The widest piece in which a vector is sure to be aligned."""
        [position], pointer = access.indices, self.pointer_of(access.buffer.data)
        if access.predicate is not None or self.is_sound or dtype.lanes == 1:
            return None
        if not pointer.is_aligned or access.buffer.data in self.volatile:
            return None
        if pointer.space == "local" and not is_packed(dtype):  # each has its register already
            return None
        if isinstance(position, tir.Ramp):
            if not (isinstance(position.stride, IntImm) and position.stride.value == 1):
                return None
            position = position.base
        if position.dtype.lanes > 1:
            return None
        start, lanes = (
            position * access.buffer.dtype.lanes,
            POINTER_ALIGNMENT // dtype.scalar.itemsize,
        )
        while lanes > 1 and (dtype.lanes % lanes or not is_multiple(start, lanes)):
            lanes //= 2
        return dtype.with_lanes(lanes) if lanes > 1 else None


def _unpacked(name: str, run: DataType) -> list[str]:
    if not is_packed(run):
        return [f"{name}.at[{k}]" for k in range(run.lanes)]
    kind = memory_type(run)
    return [f"(({kind})({name}.at[{k // 2}]{' >> 16' * (k % 2)}))" for k in range(run.lanes)]


def _packed(texts: Sequence[str], run: DataType) -> str:
    if is_packed(run):
        pairs = zip(texts[::2], texts[1::2], strict=True)
        texts = [f"(u16){low} | (u32)(u16){high} << 16" for low, high in pairs]
    return ", ".join(texts)


def is_multiple(index: PrimExpr, factor: int) -> bool:
    return all(step % factor == 0 for step in Facts().poly(index).terms.values())
