"""Code for the expressions of lowered TensorIR, and for the ways in which a function can fail."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from treadle import tir
from treadle.codegen.llvm.arithmetic import Arithmetic
from treadle.codegen.llvm.builder import ModuleBuilder, Value
from treadle.codegen.llvm.functions import emit_function
from treadle.codegen.llvm.types import (
    constant,
    mangled,
    memory_type,
    quoted,
    register_type,
    vector_of,
)
from treadle.dtype import BOOL, INT64, DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.traversal import Steps, trampoline
from treadle.lowering.checking import split_checks
from treadle.runtime.native import FAULT_VALUES
from treadle.tir import IntImm, PrimExpr, Var, builtin

_Access = tir.BufferLoad | tir.BufferStore
A = TypeVar("A", tir.BufferLoad, tir.BufferStore)


def kernel_symbol(name: str) -> str:
    """A prefix keeps a user's function from taking the place of one in the C library."""
    return f"treadle.{name}"


class ExpressionEmitter(Arithmetic):
    """Each function takes `%fault` first, and returns 0, or else 1 with that record filled in."""

    def __init__(self, module: ModuleBuilder) -> None:
        super().__init__(module)
        self.values: dict[Var, Value] = {}
        self.heap: list[Value] = []
        """What has to be freed before the function returns."""
        self.where: str | None = None
        """The part of the model that this code stands for."""

    # Failure

    def require(self, condition: Value, message: str | None, values: Sequence[Value] = ()) -> None:
        """Return a failure unless the condition holds. No message: a callee has recorded one."""
        failed, fine = self.label("failed"), self.label("fine")
        likely = self.call("@llvm.expect.i1", "i1", [("i1", condition), ("i1", "true")])
        self.do(f"br i1 {likely}, label %{fine}, label %{failed}")
        with self.region(failed):
            if message is not None:
                self._record(message, values)
            if self.where is not None:
                self.do(f"store ptr {self.module.string(self.where)}, ptr {self._fault_field(1)}")
            self.leave(1)
        self.start(fine)

    def _record(self, message: str, values: Sequence[Value]) -> None:
        if len(values) > FAULT_VALUES:
            raise BadValueError(f"an error message can show at most {FAULT_VALUES} values")
        # Of the threads that fail at once, the first to set the message sets the values too.
        text = self.module.string(message)
        claim = self.value(f"cmpxchg ptr %fault, ptr null, ptr {text} seq_cst seq_cst")
        first, done = self.label("first"), self.label("done")
        claimed = self.value(f"extractvalue {{ptr, i1}} {claim}, 1")
        self.do(f"br i1 {claimed}, label %{first}, label %{done}")
        with self.region(first):
            for position, value in enumerate(values, 2):
                self.do(f"store i64 {value}, ptr {self._fault_field(position)}")
            self.do(f"br label %{done}")
        self.start(done)

    def _fault_field(self, position: int) -> str:
        return self.pure(f"getelementptr i64, ptr %fault, i64 {position}")

    def leave(self, status: int) -> None:
        for pointer in self.heap:
            self.call("@free", "void", [("ptr", pointer)])
        self.do(f"ret i32 {status}")

    def check_status(self, status: Value) -> None:
        self.require(self.pure(f"icmp eq i32 {status}, 0"), None)

    # Expressions

    def expr(self, root: PrimExpr) -> Value:
        return trampoline(self._operand(root, {}))

    def index(self, expr: PrimExpr) -> Value:
        return self.cast(self.expr(expr), expr.dtype, INT64.with_lanes(expr.dtype.lanes))

    def variable(self, var: Var) -> Value:
        if var not in self.values:
            raise BadValueError(f"the variable {var.name} is used, but nothing defines it")
        return self.values[var]

    def _operand(self, node: PrimExpr, known: dict[int, Value]) -> Steps[Value]:
        """`known` has the parts of this expression that were already emitted."""
        if isinstance(node, tir.BinaryOpExpr):
            operands = []
            for part in (node.a, node.b):
                ready = self._at_hand(part, known)
                operands.append((yield self._operand(part, known)) if ready is None else ready)
            value = self.binary(type(node), node.a.dtype, *operands)
        elif (ready := self._at_hand(node, known)) is not None:
            return ready
        else:
            value = yield from self._compound(node, known)
        known[id(node)] = value
        return value

    def _at_hand(self, node: PrimExpr, known: dict[int, Value]) -> Value | None:
        if not node.is_atom:
            return known.get(id(node))
        if isinstance(node, Var):
            return self.variable(node)
        if isinstance(node, tir.StringImm):
            return self.module.string(node.value)
        assert isinstance(node, IntImm | tir.FloatImm)
        return constant(node.value, node.dtype)

    def _compound(self, node: PrimExpr, known: dict[int, Value]) -> Steps[Value]:
        match node:
            case tir.BufferLoad():
                return self._load(self._after_checks(node))
            case tir.Let():
                self.values[node.var] = yield self._operand(node.value, known)
                return (yield self._operand(node.body, {}))  # type: ignore[no-any-return]
            case tir.Call(op=builtin.IF_THEN_ELSE):
                return (yield from self._lazy_choice(node, known))
            case tir.Call(op=builtin.ADDRESS_OF, args=[tir.BufferLoad() as element]):
                return self._address(_unchecked(element))[0]
        parts = [child for child in node.children() if isinstance(child, PrimExpr)]
        operands = []
        for part in parts:
            ready = self._at_hand(part, known)
            operands.append((yield self._operand(part, known)) if ready is None else ready)
        match node:
            case tir.Cast():
                return self.cast(operands[0], node.value.dtype, node.dtype)
            case tir.Not():
                return self.plain("xor", node.dtype, operands[0], constant(1, node.dtype))
            case tir.Select():
                condition, a, b = operands
                return self.select(condition, node.dtype, a, b, node.condition.dtype.lanes)
            case tir.Broadcast():
                return self.broadcast(operands[0], node.dtype)
            case tir.Ramp():
                base, stride = (self.broadcast(x, node.dtype) for x in operands[:2])
                steps = _literal_vector(register_type(node.dtype.scalar), range(node.dtype.lanes))
                return self.plain(
                    "add", node.dtype, base, self.plain("mul", node.dtype, stride, steps)
                )
            case tir.Shuffle():
                return self._shuffle(node, operands[: len(node.vectors)])
            case tir.Call():
                return self._call(node, operands)
        raise UnsupportedError(f"Treadle cannot generate code for a {type(node).__name__}")

    def _lazy_choice(self, call: tir.Call, known: dict[int, Value]) -> Steps[Value]:
        condition = yield self._operand(call.args[0], known)
        if condition in ("true", "false"):
            return (yield self._operand(call.args[1 if condition == "true" else 2], known))  # type: ignore[no-any-return]
        labels, merge, arrivals = (self.label("yes"), self.label("no")), self.label("chosen"), []
        self.do(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, choice in zip(labels, call.args[1:], strict=True):
            with self.region(label):
                value = yield self._operand(choice, dict(known))
                arrivals.append(f"[{value}, %{self.block}]")
                self.do(f"br label %{merge}")
        self.start(merge)
        return self.value(f"phi {register_type(call.dtype)} {', '.join(arrivals)}")

    def _shuffle(self, node: tir.Shuffle, vectors: list[Value]) -> Value:
        lanes = [
            (v, e.dtype, i)
            for v, e in zip(vectors, node.vectors, strict=True)
            for i in range(e.dtype.lanes)
        ]
        picks = [
            i.value for i in node.indices if isinstance(i, IntImm) and 0 <= i.value < len(lanes)
        ]
        if len(picks) < len(node.indices):
            raise BadValueError(f"a shuffle's indices are constants below {len(lanes)}")
        if len(vectors) == 1 and len(lanes) > 1 and len(picks) > 1:
            kind, mask = register_type(node.vectors[0].dtype), vector_of("i32", len(picks))
            order = _literal_vector("i32", picks)
            return self.pure(f"shufflevector {kind} {vectors[0]}, {kind} poison, {mask} {order}")
        return self.from_lanes([self.lane(*lanes[pick]) for pick in picks], node.dtype)

    def _call(self, call: tir.Call, operands: list[Value]) -> Value:
        typed = [(register_type(arg.dtype), x) for arg, x in zip(call.args, operands, strict=True)]
        match call.op:
            case GlobalVar(name_hint=name):
                symbol = f'@"{quoted(kernel_symbol(name))}"'
                self.check_status(self.call(symbol, "i32", [("ptr", "%fault"), *typed]))
                return 0
            case builtin.CALL_EXTERN | builtin.CALL_PURE_EXTERN:
                result = "void" if call.dtype.is_void else register_type(call.dtype)
                assert isinstance(call.args[0], tir.StringImm)
                return self.call(_c_symbol(call.args[0].value), result, typed[1:])
            case builtin.CHECKED_INDEX:
                return self._checked_index(operands[0], operands[1], wraps=bool(call.args[2]))
            case builtin.ANY_LANE:
                return self.across_lanes("or", call.args[0].dtype, operands[0])
            case builtin.PREFETCH:
                rest = [("i32", x) for x in operands[1:]]
                return self.call("@llvm.prefetch.p0", "void", [typed[0], *rest])
            case builtin.REINTERPRET:
                return self._reinterpret(operands[0], call.args[0].dtype, call.dtype)
        dtype = call.args[0].dtype if call.args else call.dtype
        return self.rounded(emit_function(self, call.op.name, dtype, operands), call.dtype)

    def _reinterpret(self, value: Value, source: DataType, target: DataType) -> Value:
        if source.itemsize != target.itemsize:
            raise BadValueError(f"cannot reinterpret {source} as {target}: their sizes differ")
        opcode = "ptrtoint" if source.is_handle else "inttoptr" if target.is_handle else "bitcast"
        bits = self.convert(
            opcode, self.stored(value, source), memory_type(source), memory_type(target)
        )
        return self.loaded(bits, target)

    def _checked_index(self, given: Value, extent: Value, wraps: bool) -> Value:
        position, least = given, self.plain("sub", INT64, 0, extent) if wraps else 0
        if wraps:
            from_end = self.plain("add", INT64, given, extent)
            position = self.select(self.compare("lt", INT64, given, 0), INT64, from_end, given)
        self.require(
            self.plain("icmp ult", INT64, position, extent),
            "an index must lie between %d and %d, but is %d",
            [least, self.plain("sub", INT64, extent, 1), given],
        )
        return position

    # Memory

    def _after_checks(self, access: A) -> A:
        """Emit the checks that ride on an access, and give the access without them."""
        checks = iter(split_checks(access.indices[0])[1])
        for message, position, extent in zip(checks, checks, checks, strict=True):
            assert isinstance(message, tir.StringImm)
            wide, test = (kind.with_lanes(position.dtype.lanes) for kind in (INT64, BOOL))
            at, limit = self.index(position), self.index(extent)
            if isinstance(at, int) and isinstance(limit, int) and 0 <= at < limit:
                continue
            limits = limit if wide is INT64 else self.broadcast(limit, wide)
            outside = self.plain("icmp uge", wide, at, limits)
            if access.predicate is not None:
                mask, lanes = self.expr(access.predicate), access.predicate.dtype
                if lanes.lanes != test.lanes:
                    mask = self.across_lanes("or", lanes, mask)
                    mask = mask if test is BOOL else self.broadcast(mask, test)
                outside = self.plain("and", test, outside, mask)
            culprit = self.select(outside, wide, at, constant(0, wide))
            self.require(
                self.plain("xor", BOOL, self.across_lanes("or", test, outside), "true"),
                message.value,
                [self.across_lanes("umax", wide, culprit), limit],
            )
        return _unchecked(access)

    def _address(self, access: _Access) -> tuple[Value, bool]:
        """The address of a run of elements, and True; or one address for each lane, and False."""
        [position], element = access.indices, access.buffer.dtype
        if isinstance(position, tir.Ramp) and _is_dense(position):
            position = position.base
        elif position.dtype.lanes > 1 and element.lanes > 1:
            raise UnsupportedError(
                f"{access.buffer.name} holds vectors, and cannot be gathered from"
            )
        base, kind = self.variable(access.buffer.data), vector_of("i64", position.dtype.lanes)
        stride = f"[{element.itemsize} x i8]"
        address = self.pure(f"getelementptr {stride}, ptr {base}, {kind} {self.index(position)}")
        return address, position.dtype.lanes == 1

    def _masked(self, access: _Access, dtype: DataType, value: Value | None) -> Value:
        """A load, or with `value` a store, through one of LLVM's masked intrinsics."""
        (address, dense), kind = self._address(access), memory_type(dtype)
        test = BOOL.with_lanes(dtype.lanes)
        mask = (
            register_type(test),
            constant(1, test) if access.predicate is None else self.expr(access.predicate),
        )
        pointer = "ptr" if dense else vector_of("ptr", dtype.lanes)
        overload, place = f"{mangled(kind)}.{mangled(pointer)}", (f"{pointer} align 1", address)
        if value is None:
            name = f"@llvm.masked.{'load' if dense else 'gather'}.{overload}"
            return self.call(name, kind, [place, mask, (kind, "zeroinitializer")])
        name = f"@llvm.masked.{'store' if dense else 'scatter'}.{overload}"
        return self.call(name, "void", [(kind, value), place, mask])

    def _lane_addresses(self, access: _Access) -> list[Value] | None:
        """For an unmasked access with a stride, whose lanes are best moved one by one."""
        [position] = access.indices
        if (
            not isinstance(position, tir.Ramp)
            or access.predicate is not None
            or _is_dense(position)
        ):
            return None
        step, base = f"[{access.buffer.dtype.itemsize} x i8]", self.variable(access.buffer.data)
        first = self.pure(f"getelementptr {step}, ptr {base}, i64 {self.index(position.base)}")
        stride = self.index(position.stride)
        offsets = (self.plain("mul", INT64, stride, lane) for lane in range(position.dtype.lanes))
        return [self.pure(f"getelementptr {step}, ptr {first}, i64 {offset}") for offset in offsets]

    def _read(self, address: Value, dtype: DataType) -> Value:
        return self.loaded(self.value(f"load {memory_type(dtype)}, ptr {address}, align 1"), dtype)

    def _write(self, address: Value, dtype: DataType, value: Value) -> None:
        self.do(f"store {memory_type(dtype)} {self.stored(value, dtype)}, ptr {address}, align 1")

    def _load(self, load: tir.BufferLoad) -> Value:
        if load.buffer.dtype.lanes == 1 and (addresses := self._lane_addresses(load)):
            return self.from_lanes(
                [self._read(a, load.buffer.dtype) for a in addresses], load.dtype
            )
        address, dense = self._address(load)
        if dense and load.predicate is None:
            return self._read(address, load.dtype)
        return self.loaded(self._masked(load, load.dtype, None), load.dtype)

    def store(self, store: tir.BufferStore) -> None:
        dtype, value = store.value.dtype, self.expr(store.value)
        store = self._after_checks(store)
        if store.buffer.dtype.lanes == 1 and (addresses := self._lane_addresses(store)):
            for lane, address in enumerate(addresses):
                self._write(address, dtype.scalar, self.lane(value, dtype, lane))
            return
        address, dense = self._address(store)
        if dense and store.predicate is None:
            self._write(address, dtype, value)
        else:
            self._masked(store, dtype, self.stored(value, dtype))


def _unchecked(access: A) -> A:
    position, checks = split_checks(access.indices[0])
    return access.replace(indices=[position]) if checks else access


def _is_dense(ramp: tir.Ramp) -> bool:
    return isinstance(ramp.stride, IntImm) and ramp.stride.value == 1


def _literal_vector(element: str, numbers: Sequence[int]) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


def _c_symbol(name: str) -> str:
    return f"@{name}" if name.isascii() and name.isidentifier() else f'@"{quoted(name)}"'
