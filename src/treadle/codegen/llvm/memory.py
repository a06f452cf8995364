"""Code for loads and stores: dense, strided or gathered, masked or not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Protocol, TypeVar

from treadle import tir
from treadle.codegen.llvm.builder import FunctionBuilder, Value, call_text
from treadle.codegen.llvm.conversions import loaded, stored
from treadle.codegen.llvm.failures import Failures
from treadle.codegen.llvm.types import (
    constant,
    literal_vector,
    mangled,
    memory_type,
    register_type,
    vector_of,
)
from treadle.dtype import BOOL, INT64, DataType
from treadle.errors import UnsupportedError
from treadle.lowering.checking import split_checks
from treadle.tir import IntImm, PrimExpr, Var

_Term = tuple[PrimExpr, int]
"""An expression, and the number that it is multiplied by."""
_Access = tir.BufferLoad | tir.BufferStore
A = TypeVar("A", tir.BufferLoad, tir.BufferStore)


class Operands(Protocol):
    """Gives the values of the expressions within an access."""

    def expr(self, root: PrimExpr) -> Value: ...
    def index(self, expr: PrimExpr) -> Value: ...
    def variable(self, var: Var) -> Value: ...


class Memory:
    def __init__(self, out: FunctionBuilder, failures: Failures, operands: Operands) -> None:
        self.out, self.failures, self.operands = out, failures, operands
        self.volatile: set[Var] = set()
        """The pointers whose accesses may be neither merged nor dropped."""
        self.in_registers: set[Var] = set()
        """The stack memory that only plain accesses at known places have touched, for SROA."""
        self._sums: dict[int, tuple[PrimExpr, list[_Term]]] = {}
        """Each index met so far, with its terms."""

    def load(self, load: tir.BufferLoad) -> Value:
        load = self._after_checks(load)
        if addresses := self._lane_addresses(load):
            lanes = [self._read(load, address, load.dtype.scalar) for address in addresses]
            return self.out.from_lanes(lanes, load.dtype)
        address, dense = self._address(load)
        if dense and load.predicate is None:
            return self._read(load, address, load.dtype)
        return loaded(self.out, self._masked(load, load.dtype, None), load.dtype)

    def spread_half(self, load: tir.BufferLoad, dtype: DataType) -> Value:
        """A float16 in every lane. Its load can spread it, so it is widened only afterwards."""
        word = DataType("uint16")
        bits = self.load(load.replace(buffer=load.buffer.replace(dtype=word)))
        return loaded(self.out, self.out.broadcast(bits, word.with_lanes(dtype.lanes)), dtype)

    def store(self, store: tir.BufferStore) -> None:
        dtype, value = store.value.dtype, self.operands.expr(store.value)
        store = self._after_checks(store)
        if addresses := self._lane_addresses(store):
            for lane, address in enumerate(addresses):
                self._write(store, address, dtype.scalar, self.out.lane(value, dtype, lane))
            return
        address, dense = self._address(store)
        if dense and store.predicate is None:
            self._write(store, address, dtype, value)
        else:
            self._masked(store, dtype, stored(self.out, value, dtype))

    def address_of(self, element: tir.BufferLoad) -> Value:
        """Of its first lane. An address may lie anywhere, so it is not checked."""
        position = split_checks(element.indices[0])[0]
        if position.dtype.lanes == 1:
            return self._element(element.buffer, position)
        first = self.out.lane(
            self.operands.index(position), INT64.with_lanes(position.dtype.lanes), 0
        )
        return self.out.advanced(
            self.operands.variable(element.buffer.data), element.buffer.dtype, first
        )

    def _element(self, buffer: tir.Buffer, position: PrimExpr) -> Value:
        """The address at a scalar index.

        The terms whose values are known come last, so the copies of an unrolled loop share all the
        rest. That leaves LLVM much less to read, and to find out for itself.
        """
        out = self.out
        if id(position) not in self._sums:
            self._sums[id(position)] = position, _terms(position)
        offset, unknown = 0, []
        for term, scale in self._sums[id(position)][1]:
            if isinstance(value := self.operands.index(term), int):
                offset += value * scale
            else:
                unknown.append((value, scale))
        start = self.operands.variable(buffer.data)
        if unknown:
            self.in_registers.discard(buffer.data)
            key = start, buffer.dtype, *unknown
            if key not in out.available:
                out.available[key] = out.advanced(start, buffer.dtype, self._total(unknown))
            start = out.available[key]
        return out.advanced(start, buffer.dtype, constant(offset, INT64)) if offset else start

    def _total(self, terms: Sequence[tuple[Value, int]]) -> Value:
        products = (
            x if k == 1 else self.out.plain("mul", INT64, x, constant(k, INT64)) for x, k in terms
        )
        return reduce(partial(self.out.plain, "add", INT64), products)

    def _read(self, access: _Access, address: Value, dtype: DataType) -> Value:
        out, operands = self.out, f"{memory_type(dtype)}, ptr {address}, align 1"
        if access.buffer.data in self.volatile:
            return loaded(out, out.value(f"load volatile {operands}"), dtype)
        return loaded(out, out.load(f"load {operands}", access.buffer.data), dtype)

    def _write(self, access: _Access, address: Value, dtype: DataType, value: Value) -> None:
        opcode = "store volatile" if access.buffer.data in self.volatile else "store"
        bits = stored(self.out, value, dtype)
        instruction = f"{opcode} {memory_type(dtype)} {bits}, ptr {address}, align 1"
        self.out.store(instruction, address, access.buffer.data)

    def _address(self, access: _Access) -> tuple[Value, bool]:
        """The address of a run of elements, and True; or one address for each lane, and False."""
        out = self.out
        [position], element = access.indices, access.buffer.dtype
        if element.lanes > 1 and element.bits < 8:
            raise UnsupportedError(
                f"Treadle cannot address {access.buffer.name}: {element} is packed"
            )
        if isinstance(position, tir.Ramp) and _is_dense(position):
            position = position.base
        if (count := position.dtype.lanes) == 1:
            return self._element(access.buffer, position), True
        self.in_registers.discard(access.buffer.data)
        base, at = self.operands.variable(access.buffer.data), self.operands.index(position)
        if element.lanes == 1:
            return out.advanced(base, element, at, count), False
        # Each index stands for all the lanes of an element.
        wide, kind = INT64.with_lanes(count * element.lanes), vector_of("i64", count)
        owners, within = zip(*(divmod(k, element.lanes) for k in range(wide.lanes)), strict=True)
        spread = out.shuffled(at, kind, owners)
        firsts = out.plain("mul", wide, spread, constant(element.lanes, wide))
        at = out.plain("add", wide, firsts, literal_vector("i64", within))
        return out.advanced(base, element.scalar, at, wide.lanes), False

    def _masked(self, access: _Access, dtype: DataType, value: Value | None) -> Value:
        """A load, or with `value` a store, through one of LLVM's masked intrinsics."""
        verb = "load" if value is None else "store"
        self.in_registers.discard(access.buffer.data)
        if access.buffer.data in self.volatile:
            raise UnsupportedError(
                f"{access.buffer.name} is volatile, so a {verb} can have no mask and no vector of "
                "addresses"
            )
        if dtype.lanes == 1:
            return self._guarded(access, dtype, value)
        (address, dense), kind = self._address(access), memory_type(dtype)
        test = BOOL.with_lanes(dtype.lanes)
        mask = (
            register_type(test),
            constant(1, test) if access.predicate is None else self.operands.expr(access.predicate),
        )
        pointer = "ptr" if dense else vector_of("ptr", dtype.lanes)
        overload = f"{mangled(kind)}.{mangled(pointer)}"
        # The alignment is an argument, as LLVM 20 wants. Later versions make it an attribute.
        place = (pointer, address), ("i32", "1")
        if value is None:
            name, result = f"@llvm.masked.{verb if dense else 'gather'}.{overload}", kind
            arguments = [*place, mask, (kind, "zeroinitializer")]
        else:
            name, result = f"@llvm.masked.{verb if dense else 'scatter'}.{overload}", "void"
            arguments = [(kind, value), *place, mask]
        self.out.module.declare(name, result, [kind for kind, _ in arguments])
        if value is None:
            return self.out.load(call_text(name, result, arguments), access.buffer.data)
        self.out.store(call_text(name, result, arguments), address, access.buffer.data)
        return value

    def _guarded(self, access: _Access, dtype: DataType, value: Value | None) -> Value:
        """A scalar access with a predicate: when that is off, it goes to a spare cell."""
        out = self.out
        assert access.predicate is not None
        kind = memory_type(dtype)
        spare, address = out.slot(kind), self._address(access)[0]
        out.do(f"store {kind} zeroinitializer, ptr {spare}")
        chosen = out.pure(
            f"select i1 {self.operands.expr(access.predicate)}, ptr {address}, ptr {spare}"
        )
        if value is None:
            return out.value(f"load {kind}, ptr {chosen}, align 1")
        out.store(f"store {kind} {value}, ptr {chosen}, align 1", address, access.buffer.data)
        return value

    def _lane_addresses(self, access: _Access) -> list[Value] | None:
        """For an unmasked access with a stride, whose lanes are best moved one by one."""
        [position], element = access.indices, access.buffer.dtype
        if not isinstance(position, tir.Ramp) or _is_dense(position):
            return None
        if access.predicate is not None or element.lanes > 1:
            return None
        self.in_registers.discard(access.buffer.data)
        first = self._element(access.buffer, position.base)
        stride = self.operands.index(position.stride)
        offsets = (
            self.out.plain("mul", INT64, stride, lane) for lane in range(position.dtype.lanes)
        )
        return [self.out.advanced(first, element, offset) for offset in offsets]

    def _after_checks(self, access: A) -> A:
        """Emit the checks that ride on an access, and give the access without them."""
        out = self.out
        index, riding = split_checks(access.indices[0])
        if not riding:
            return access
        checks = iter(riding)
        for message, position, extent in zip(checks, checks, checks, strict=True):
            assert isinstance(message, tir.StringImm)
            wide, test = (kind.with_lanes(position.dtype.lanes) for kind in (INT64, BOOL))
            at, limit = self.operands.index(position), self.operands.index(extent)
            if isinstance(at, int) and isinstance(limit, int) and 0 <= at < limit:
                continue
            limits = limit if wide is INT64 else out.broadcast(limit, wide)
            outside = out.plain("icmp uge", wide, at, limits)
            if access.predicate is not None:
                mask, lanes = self.operands.expr(access.predicate), access.predicate.dtype
                if lanes.lanes != test.lanes:
                    mask = out.across_lanes("or", lanes, mask)
                    mask = mask if test is BOOL else out.broadcast(mask, test)
                outside = out.plain("and", test, outside, mask)
            culprit = out.select(outside, wide, at, constant(0, wide))
            self.failures.require(
                out.plain("xor", BOOL, out.across_lanes("or", test, outside), "true"),
                message.value,
                [out.across_lanes("umax", wide, culprit), limit],
            )
        return access.replace(indices=[index])


def _terms(index: PrimExpr) -> list[_Term]:
    """An index as a sum, from left to right. A narrow one stays whole, since it may wrap around."""
    if index.dtype is not INT64:
        return [(index, 1)]
    summands = []
    while isinstance(index, tir.Add | tir.Sub):
        summands.append((index.b, 1 if isinstance(index, tir.Add) else -1))
        index = index.a
    return [
        (x.a, sign * x.b.value) if isinstance(x, tir.Mul) and isinstance(x.b, IntImm) else (x, sign)
        for x, sign in [(index, 1), *reversed(summands)]
    ]


def _is_dense(ramp: tir.Ramp) -> bool:
    return isinstance(ramp.stride, IntImm) and ramp.stride.value == 1
