"""Code for the expressions of lowered TensorIR."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from treadle import tir
from treadle.codegen.llvm.builder import ModuleBuilder, Value
from treadle.codegen.llvm.calls import Calls
from treadle.codegen.llvm.functions import emit_function
from treadle.codegen.llvm.types import (
    constant,
    literal_vector,
    memory_type,
    register_type,
)
from treadle.dtype import INT64, DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.traversal import Steps, trampoline
from treadle.tir import IntImm, PrimExpr, Var, builtin

_BYTE = DataType("uint8")


class ExpressionEmitter(Calls):
    def __init__(self, module: ModuleBuilder) -> None:
        super().__init__(module)
        self._formulas: dict[int, tuple[PrimExpr, frozenset[Var]]] = {}
        """Each node met so far that is arithmetic on variables alone, and those variables."""

    def expr(self, root: PrimExpr) -> Value:
        return trampoline(self._operand(root, {}))

    @contextmanager
    def bound(self, var: Var, value: Value) -> Iterator[None]:
        """The scope of a variable."""
        outer, self.values[var] = self.values.get(var), value
        yield
        if outer is None:
            del self.values[var]
        else:
            self.values[var] = outer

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
        if isinstance(node, tir.BinaryOpExpr | tir.Cast) and self._is_formula(node):
            self.available[self._key(node)] = value
        return value

    def _is_formula(self, node: PrimExpr) -> bool:
        if id(node) not in self._formulas:
            variables: frozenset[Var] = frozenset()
            for part in node.children():
                if isinstance(part, Var):
                    variables |= {part}
                elif id(part) in self._formulas:
                    variables |= self._formulas[id(part)][1]
                elif not part.is_atom:
                    return False
            self._formulas[id(node)] = node, variables
        return True

    def _key(self, formula: PrimExpr) -> Hashable:
        """The copies of an unrolled loop share most of each index, which this finds at once."""
        return id(formula), *map(self.values.get, self._formulas[id(formula)][1])

    def _at_hand(self, node: PrimExpr, known: dict[int, Value]) -> Value | None:
        if id(node) in self._formulas:
            return self.available.get(self._key(node))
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
                return self.load(node)
            case tir.Let():
                with self.bound(node.var, (yield self._operand(node.value, known))):
                    return (yield self._operand(node.body, {}))  # type: ignore[no-any-return]
            case tir.Call(op=builtin.IF_THEN_ELSE):
                return (yield from self._lazy_choice(node, known))
            case tir.Call(op=builtin.ADDRESS_OF, args=[tir.BufferLoad() as element]):
                return self.address_of(element)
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
                steps = literal_vector(register_type(node.dtype.scalar), range(node.dtype.lanes))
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
            return self.shuffled(vectors[0], register_type(node.vectors[0].dtype), picks)
        return self.from_lanes([self.lane(*lanes[pick]) for pick in picks], node.dtype)

    def _call(self, call: tir.Call, operands: list[Value]) -> Value:
        match call.op, operands:
            case GlobalVar(name_hint=name), _:
                return self.call_kernel(name, call, operands)
            case builtin.CALL_EXTERN | builtin.CALL_PURE_EXTERN, _:
                return self.call_c(call, operands)
            case builtin.CALL_LLVM | builtin.CALL_PURE_LLVM, _:
                return self.call_llvm(call, operands)
            case builtin.CALL_PYTHON, _:
                return self.call_python(operands)
            case builtin.BOUNDED, [position, *_]:
                return position
            case builtin.CHECKED_INDEX, [position, extent, _]:
                return self._checked_index(position, extent, wraps=bool(call.args[2]))
            case builtin.ANY_LANE, [mask]:
                return self.across_lanes("or", call.args[0].dtype, mask)
            case builtin.ADD_BYTES, [pointer, count]:
                return self.advanced(pointer, _BYTE, self.cast(count, call.args[1].dtype, INT64))
            case builtin.PREFETCH, [pointer, 0 | 1, 0 | 1 | 2 | 3, 0 | 1]:
                options = [("i32", x) for x in operands[1:]]
                return self.call("@llvm.prefetch.p0", "void", [("ptr", pointer), *options])
            case builtin.REINTERPRET, [value]:
                return self._reinterpret(value, call.args[0].dtype, call.dtype)
        return emit_function(self, call, operands)

    def _reinterpret(self, value: Value, source: DataType, target: DataType) -> Value:
        if source.bits * source.lanes != target.bits * target.lanes:
            raise BadValueError(f"cannot reinterpret {source} as {target}: their sizes differ")
        # A handle goes by way of an integer. An integer's bits are those in its register.
        if source.is_handle:
            value, source = self.cast(value, source, INT64), INT64
        if target.is_handle:
            return self.cast(self._reinterpret(value, source, INT64), INT64, target)
        old, new = (register_type(t) if t.is_int else memory_type(t) for t in (source, target))
        bits = self.convert(
            "bitcast", value if source.is_int else self.stored(value, source), old, new
        )
        return bits if target.is_int else self.loaded(bits, target)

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
