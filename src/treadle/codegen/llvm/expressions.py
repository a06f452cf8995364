"""Code for the expressions of lowered TensorIR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle import tir
from treadle.codegen.llvm.arithmetic import binary
from treadle.codegen.llvm.builder import FunctionBuilder, Value
from treadle.codegen.llvm.calls import call_c, call_kernel, call_llvm, call_python
from treadle.codegen.llvm.conversions import cast, loaded, stored
from treadle.codegen.llvm.dots import emit_dot, emit_matrix_dot
from treadle.codegen.llvm.failures import Failures
from treadle.codegen.llvm.functions import emit_function
from treadle.codegen.llvm.memory import Memory
from treadle.codegen.llvm.permutes import permuted
from treadle.codegen.llvm.signs import is_natural
from treadle.codegen.llvm.types import constant, literal_vector, memory_type, register_type
from treadle.dtype import INT64, DataType
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.expr import GlobalVar
from treadle.ir.traversal import Steps, trampoline
from treadle.runtime.threads import THREAD_COUNT
from treadle.tir import IntImm, PrimExpr, Var, builtin
from treadle.tir.dots import MATRIX_DOT, Dot

_BYTE = DataType("uint8")
_ARITHMETIC = tir.BinaryOpExpr, tir.Cast
_DIVISIONS = tir.FloorDiv, tir.FloorMod, tir.Div, tir.Mod
_CONSTANTS = IntImm, tir.FloatImm
_LITERALS = int, str
_TALLEST_FORMULA = 24
"""A formula is emitted by recursion."""


@dataclass(frozen=True, slots=True)
class _Formula:
    """Arithmetic on variables alone. The copies of an unrolled loop share most of it."""

    node: tir.BinaryOpExpr | tir.Cast
    operands: list[_Formula | Var | Value]
    variables: tuple[Var, ...]
    height: int


class ExpressionEmitter:
    def __init__(self, out: FunctionBuilder, failures: Failures) -> None:
        self.out, self.failures = out, failures
        self.memory = Memory(out, failures, self)
        self.values: dict[Var, Value] = {}
        self.naturals: set[Var] = set()
        """The variables whose present values are known not to be negative."""
        self._formulas: dict[int, _Formula] = {}
        """Each node met so far that is one."""

    def expr(self, root: PrimExpr) -> Value:
        ready = self._at_hand(root, {})
        return trampoline(self._operand(root, {})) if ready is None else ready

    def index(self, expr: PrimExpr) -> Value:
        value, dtype = self.expr(expr), expr.dtype
        return (
            value if dtype is INT64 else cast(self.out, value, dtype, INT64.with_lanes(dtype.lanes))
        )

    def variable(self, var: Var) -> Value:
        if var not in self.values:
            raise BadValueError(f"the variable {var.name} is used, but nothing defines it")
        return self.values[var]

    @contextmanager
    def bound(self, var: Var, value: Value, is_natural: bool = False) -> Iterator[None]:
        """The scope of a variable."""
        outer, self.values[var] = self.values.get(var), value
        (self.naturals.add if is_natural else self.naturals.discard)(var)
        yield
        self.naturals.discard(var)
        if outer is None:
            del self.values[var]
        else:
            self.values[var] = outer

    def _operand(self, node: PrimExpr, known: dict[int, Value]) -> Steps[Value]:
        """`known` has the parts of this expression that were already emitted."""
        if (ready := self._at_hand(node, known)) is not None:
            return ready
        if isinstance(node, tir.BinaryOpExpr):
            a = self._at_hand(node.a, known)
            a = (yield self._operand(node.a, known)) if a is None else a
            b = self._at_hand(node.b, known)
            b = (yield self._operand(node.b, known)) if b is None else b
            value = self._binary(node, a, b)
        else:
            value = yield from self._compound(node, known)
        known[id(node)] = value
        if isinstance(node, _ARITHMETIC):
            self._note_formula(node)
        return value

    def _binary(self, node: tir.BinaryOpExpr, a: Value, b: Value) -> Value:
        parts = (node.a, node.b) if isinstance(node, _DIVISIONS) else ()
        naturals = [is_natural(part, self.naturals) for part in parts]
        return binary(self.out, type(node), node.a.dtype, a, b, naturals)

    def _note_formula(self, node: tir.BinaryOpExpr | tir.Cast) -> None:
        operands: list[_Formula | Var | Value] = []
        variables: set[Var] = set()
        height = 1
        for part in node.children():
            if isinstance(part, Var):
                operands.append(part)
                variables.add(part)
            elif isinstance(part, _CONSTANTS):
                operands.append(constant(part.value, part.dtype))
            elif (inner := self._formulas.get(id(part))) and inner.height < _TALLEST_FORMULA:
                operands.append(inner)
                variables.update(inner.variables)
                height = max(height, inner.height + 1)
            else:
                return
        self._formulas[id(node)] = _Formula(node, operands, tuple(variables), height)

    def _evaluated(self, formula: _Formula) -> Value:
        out = self.out
        key = id(formula), *map(self.values.get, formula.variables)
        if (value := out.available.get(key)) is not None:
            return value
        node, operands = formula.node, []
        for part in formula.operands:
            if isinstance(part, _Formula):
                operands.append(self._evaluated(part))
            else:
                operands.append(part if isinstance(part, _LITERALS) else self.variable(part))
        if isinstance(node, tir.BinaryOpExpr):
            value = self._binary(node, *operands)
        else:
            value = cast(out, operands[0], node.value.dtype, node.dtype)
        out.available[key] = value
        return value

    def _at_hand(self, node: PrimExpr, known: dict[int, Value]) -> Value | None:
        """The value of a node, if that takes no more than a short recursion."""
        if (formula := self._formulas.get(id(node))) is not None:
            return self._evaluated(formula)
        if not node.is_atom:
            return known.get(id(node))
        if isinstance(node, Var):
            return self.variable(node)
        if isinstance(node, tir.StringImm):
            return self.out.module.string(node.value)
        assert isinstance(node, _CONSTANTS)
        return constant(node.value, node.dtype)

    def _compound(self, node: PrimExpr, known: dict[int, Value]) -> Steps[Value]:
        out = self.out
        match node:
            case tir.BufferLoad():
                return self.memory.load(node)
            case tir.Broadcast(value=tir.BufferLoad() as load) if load.dtype == "float16":
                return self.memory.spread_half(load, node.dtype)
            case tir.Broadcast():
                return out.broadcast((yield self._operand(node.value, known)), node.dtype)
            case tir.Let():
                with self.bound(node.var, (yield self._operand(node.value, known))):
                    return (yield self._operand(node.body, {}))  # type: ignore[no-any-return]
            case tir.Call(op=builtin.IF_THEN_ELSE):
                return (yield from self._lazy_choice(node, known))
            case tir.Call(op=builtin.ADDRESS_OF, args=[tir.BufferLoad() as element]):
                return self.memory.address_of(element)
        parts = [child for child in node.children() if isinstance(child, PrimExpr)]
        operands = []
        for part in parts:
            ready = self._at_hand(part, known)
            operands.append((yield self._operand(part, known)) if ready is None else ready)
        match node:
            case tir.Cast():
                return cast(out, operands[0], node.value.dtype, node.dtype)
            case tir.Not():
                return out.plain("xor", node.dtype, operands[0], constant(1, node.dtype))
            case tir.Select():
                condition, a, b = operands
                return out.select(condition, node.dtype, a, b, node.condition.dtype.lanes)
            case tir.Ramp():
                base, stride = (out.broadcast(x, node.dtype) for x in operands[:2])
                steps = literal_vector(register_type(node.dtype.scalar), range(node.dtype.lanes))
                return out.plain(
                    "add", node.dtype, base, out.plain("mul", node.dtype, stride, steps)
                )
            case tir.Shuffle():
                return self._shuffle(node, operands[: len(node.vectors)])
            case tir.Call():
                return self._call(node, operands)
        raise UnsupportedError(f"Treadle cannot generate code for a {type(node).__name__}")

    def _lazy_choice(self, call: tir.Call, known: dict[int, Value]) -> Steps[Value]:
        out = self.out
        condition = yield self._operand(call.args[0], known)
        if condition in ("true", "false"):
            return (yield self._operand(call.args[1 if condition == "true" else 2], known))  # type: ignore[no-any-return]
        labels, merge, arrivals = ((out.label("yes"), out.label("no")), out.label("chosen"), [])
        out.do(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, choice in zip(labels, call.args[1:], strict=True):
            with out.region(label):
                value = yield self._operand(choice, dict(known))
                arrivals.append(f"[{value}, %{out.block}]")
                out.do(f"br label %{merge}")
        out.start(merge)
        return out.value(f"phi {register_type(call.dtype)} {', '.join(arrivals)}")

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
        kind, *others = {vector.dtype for vector in node.vectors}
        if len(vectors) <= 2 and not others and kind.lanes > 1 and len(picks) > 1:
            return self.out.shuffled(vectors[0], register_type(kind), picks, *vectors[1:])
        return self.out.from_lanes([self.out.lane(*lanes[pick]) for pick in picks], node.dtype)

    def _call(self, call: tir.Call, operands: list[Value]) -> Value:
        out = self.out
        match call.op, operands:
            case GlobalVar(name_hint=name), _:
                return call_kernel(out, self.failures, name, call, operands)
            case builtin.CALL_EXTERN | builtin.CALL_PURE_EXTERN, _:
                return call_c(out, call, operands)
            case builtin.CALL_LLVM | builtin.CALL_PURE_LLVM, _:
                return call_llvm(out, call, operands)
            case builtin.CALL_PYTHON, _:
                return call_python(out, self.failures, operands)
            case builtin.BOUNDED | builtin.WRAPPING, [value, *_]:
                return value
            case builtin.CHECKED_INDEX, [position, extent, _]:
                return self._checked_index(position, extent, wraps=bool(call.args[2]))
            case builtin.ANY_LANE, [mask]:
                return out.across_lanes("or", call.args[0].dtype, mask)
            case builtin.PERMUTE, [vector, picks]:
                return permuted(out, call.dtype, vector, picks)
            case builtin.ADD_BYTES, [pointer, count]:
                return out.advanced(pointer, _BYTE, cast(out, count, call.args[1].dtype, INT64))
            case builtin.PREFETCH, [pointer, 0 | 1, 0 | 1 | 2 | 3, 0 | 1]:
                options = [("i32", x) for x in operands[1:]]
                return out.call("@llvm.prefetch.p0", "void", [("ptr", pointer), *options])
            case builtin.NUM_THREADS, []:
                count = out.module.imported(THREAD_COUNT, "i64")
                return out.value(f"load atomic i64, ptr {count} monotonic, align 8")
            case builtin.REINTERPRET, [value]:
                return self._reinterpret(value, call.args[0].dtype, call.dtype)
            case _, [total, a, b] if dot := Dot.of(call):
                return emit_dot(out, dot, call.dtype, total, a, b)
            case _, [total, a, b] if call.op is MATRIX_DOT:
                return emit_matrix_dot(out, call.dtype, total, a, b)
        return emit_function(out, call, operands)

    def _reinterpret(self, value: Value, source: DataType, target: DataType) -> Value:
        out = self.out
        if source.bits * source.lanes != target.bits * target.lanes:
            raise BadValueError(f"cannot reinterpret {source} as {target}: their sizes differ")
        # A handle goes by way of an integer. An integer's bits are those in its register.
        if source.is_handle:
            value, source = cast(out, value, source, INT64), INT64
        if target.is_handle:
            return cast(out, self._reinterpret(value, source, INT64), INT64, target)
        old, new = (register_type(t) if t.is_int else memory_type(t) for t in (source, target))
        bits = out.convert(
            "bitcast", value if source.is_int else stored(out, value, source), old, new
        )
        return bits if target.is_int else loaded(out, bits, target)

    def _checked_index(self, given: Value, extent: Value, wraps: bool) -> Value:
        out = self.out
        position, least = given, out.plain("sub", INT64, 0, extent) if wraps else 0
        if wraps:
            from_end = out.plain("add", INT64, given, extent)
            position = out.select(out.compare("lt", INT64, given, 0), INT64, from_end, given)
        self.failures.require(
            out.plain("icmp ult", INT64, position, extent),
            "an index must lie between %d and %d, but is %d",
            [least, out.plain("sub", INT64, extent, 1), given],
        )
        return position
