"""Code for the statements and functions of lowered TensorIR."""

from __future__ import annotations

import math
from collections.abc import Mapping

from treadle import tir
from treadle.analysis.effort import WORTH_SHARING, steps_in
from treadle.codegen.llvm.builder import FunctionBuilder, ModuleBuilder, Typed, Unit, Value
from treadle.codegen.llvm.conversions import narrowed
from treadle.codegen.llvm.expressions import ExpressionEmitter
from treadle.codegen.llvm.failures import Failures
from treadle.codegen.llvm.invariance import changed_in, is_opaque
from treadle.codegen.llvm.signs import is_natural
from treadle.codegen.llvm.types import constant, register_type
from treadle.dtype import INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.traversal import Steps, find, trampoline, walk
from treadle.lowering.imports import IMPORT_LLVM
from treadle.lowering.pipeline import stays_scalar
from treadle.runtime.tensor import ALIGNMENT
from treadle.runtime.threads import PARALLEL_FOR
from treadle.target import Cpu
from treadle.tir import For, ForKind, IntImm, PrimFunc, Stmt, Var, builtin
from treadle.tir.stmt import IF_WORTHWHILE

WHERE = "treadle.where"
"""The key of an `AttrStmt` whose value names the part of the model that a failure belongs to."""

_STACK_BYTES = 192 << 10
"""How much scratch memory one function keeps on the stack. The rest comes from the heap."""
_TOO_MANY_BYTES = 1 << 62
_MAX_UNROLL = 4096
_CLOSURE = "%closure"


def emit_module(
    functions: Mapping[str, PrimFunc], cpu: Cpu, symbols: Mapping[str, str] | None = None
) -> Unit:
    """LLVM IR for lowered functions. `symbols` renames kernels, where defined or called."""
    module = ModuleBuilder(cpu, symbols or {})
    is_by_hand = any(map(_is_by_hand, functions.values()))
    is_plain = not (is_by_hand or any(is_opaque(func.body) for func in functions.values()))
    module.is_tidy = is_plain
    for name, func in functions.items():
        symbol = module.kernel_symbol(name)
        emitter = _StatementEmitter(module, name, is_plain)
        parameters = emitter.parameters(list(func.params), bool(func.attrs.get("tir.noalias")))
        trampoline(emitter.stmt(func.body))
        emitter.finish(f"define i32 {symbol}({parameters})")
        module.mark_defined(symbol)
    return module.unit(is_by_hand and not stays_scalar())


def _is_by_hand(func: PrimFunc) -> bool:
    """A graph's own kernels are private, and the rules have vectorised all that is worth it."""
    return "global_symbol" in func.attrs or not func.attrs.get("tir.is_scheduled")


class _StatementEmitter:
    def __init__(self, module: ModuleBuilder, name: str, is_plain: bool) -> None:
        self.out = FunctionBuilder(module)
        self.failures = Failures(self.out)
        self.exprs = ExpressionEmitter(self.out, self.failures)
        self._name, self._is_plain = name, is_plain
        self._stack_bytes = 0
        self._distinct: set[Var] = set()
        """The pointers through which alone their memory is reached."""
        if is_plain:
            self.out.unaliased = self._distinct

    def parameters(self, variables: list[Var], distinct: bool | set[Var]) -> str:
        spelled = ["ptr %fault"]
        for var in variables:
            self.exprs.values[var] = self.out.name()
            if var.dtype.is_handle and (
                distinct if isinstance(distinct, bool) else var in distinct
            ):
                self._distinct.add(var)
            noalias = " noalias" if var in self._distinct else ""
            spelled.append(f"{register_type(var.dtype)}{noalias} {self.exprs.values[var]}")
        return ", ".join(spelled)

    def finish(self, header: str) -> None:
        self.failures.leave(0)
        self.out.finish(header)
        # Only the standard pipeline can keep other memory in registers while a loop runs.
        self.out.module.is_tidy &= self.out.accumulators <= self.exprs.memory.in_registers

    def stmt(self, stmt: Stmt) -> Steps[None]:
        match stmt:
            case tir.BufferStore():
                self.exprs.memory.store(stmt)
            case tir.SeqStmt():
                for part in stmt.seq:
                    yield self.stmt(part)
            case For():
                yield from self._for(stmt)
            case tir.IfThenElse():
                yield from self._if(stmt)
            case tir.While():
                yield from self._while(stmt)
            case tir.Allocate():
                yield from self._allocate(stmt)
            case tir.AllocateConst():
                for store in find(tir.BufferStore, stmt.body):
                    if store.buffer.data is stmt.buffer_var:
                        raise BadValueError(f"{store.buffer.name} is constant, but is written to")
                data = self.out.module.data(stmt.data.array.tobytes(), ALIGNMENT)
                with self.exprs.bound(stmt.buffer_var, data):
                    yield self.stmt(stmt.body)
            case tir.LetStmt():
                natural = is_natural(stmt.value, self.exprs.naturals)
                with self.exprs.bound(stmt.var, self.exprs.expr(stmt.value), natural):
                    yield self.stmt(stmt.body)
            case tir.AssertStmt():
                self._assert(stmt)
                yield self.stmt(stmt.body)
            case tir.AttrStmt():
                yield from self._attribute(stmt)
            case tir.Evaluate():
                if not builtin.is_call(stmt.value, builtin.CALL_PURE_LLVM):
                    self.exprs.expr(stmt.value)
            case _:
                raise UnsupportedError(f"Treadle cannot generate code for a {type(stmt).__name__}")

    def _attribute(self, stmt: tir.AttrStmt) -> Steps[None]:
        """An attribute that is not named here is a hint, and is ignored."""
        outer, key = self.failures.where, stmt.attr_key
        if key in ("thread_extent", "virtual_thread"):
            raise UnsupportedError(f"{self._name} launches GPU threads, and the target is a CPU")
        if key == "volatile_scope":
            self.exprs.memory.volatile.add(stmt.node)
        elif key == WHERE and isinstance(stmt.value, tir.StringImm):
            self.failures.where = stmt.value.value
        elif key == IMPORT_LLVM and isinstance(stmt.value, tir.StringImm):
            self.out.module.imports.append(stmt.value.value)
        yield self.stmt(stmt.body)
        self.failures.where = outer

    def _assert(self, stmt: tir.AssertStmt) -> None:
        condition = self.exprs.expr(stmt.condition)
        match stmt.message:
            case tir.Call(op=builtin.FORMATTED, args=[tir.StringImm(value=template), *values]):
                self.failures.require(condition, template, list(map(self.exprs.index, values)))
            case message:
                text = str(getattr(message, "value", message))
                self.failures.require(condition, text.replace("%", "%%"))

    def _if(self, stmt: tir.IfThenElse) -> Steps[None]:
        out, condition = self.out, self._truth(stmt.condition)
        if condition in ("true", "false"):  # as in a copy of an unrolled loop
            if (taken := stmt.then_case if condition == "true" else stmt.else_case) is not None:
                yield self.stmt(taken)
            return
        yes, no, end = out.label("then"), out.label("else"), out.label("end")
        out.do(f"br i1 {condition}, label %{yes}, label %{no}")
        for label, body in (yes, stmt.then_case), (no, stmt.else_case):
            with out.region(label):
                if body is not None:
                    yield self.stmt(body)
                out.do(f"br label %{end}")
        out.start(end)

    def _truth(self, condition: tir.PrimExpr) -> Value:
        return self.exprs.expr(condition.astype("bool"))

    def _while(self, stmt: tir.While) -> Steps[None]:
        out = self.out
        test, body, end = out.label("while"), out.label("do"), out.label("end")
        out.do(f"br label %{test}")
        out.start(test)
        out.do(f"br i1 {self._truth(stmt.condition)}, label %{body}, label %{end}")
        with out.region(body):
            yield self.stmt(stmt.body)
            out.do(f"br label %{test}")
        out.start(end)

    def _allocate(self, stmt: tir.Allocate) -> Steps[None]:
        out = self.out
        self._distinct.add(stmt.buffer_var)
        extents = [self.exprs.index(extent) for extent in stmt.extents]
        known = [extent for extent in extents if isinstance(extent, int)]
        size = math.prod(known) * stmt.dtype.itemsize
        if len(known) == len(extents) and 0 <= size <= _STACK_BYTES - self._stack_bytes:
            self._stack_bytes += size
            self.exprs.memory.in_registers.add(stmt.buffer_var)
            with self.exprs.bound(stmt.buffer_var, out.slot(f"[{size} x i8]", ALIGNMENT)):
                yield self.stmt(stmt.body)
            return
        total: Value = stmt.dtype.itemsize
        for extent in extents:  # a size that wrapped around could be granted
            factors = [("i64", total), ("i64", out.intrinsic("smax", INT64, extent, 0))]
            total = out.call("@llvm.umul.fix.sat.i64", "i64", [*factors, ("i32", 0)], pure=True)
        total = out.intrinsic("umin", INT64, total, _TOO_MANY_BYTES)
        self.failures.heap.append(pointer := self._from_heap(total))
        inside = out.pure(f"getelementptr i8, ptr {pointer}, i64 {ALIGNMENT}")  # so never null
        address = out.call("@llvm.ptrmask.p0.i64", "ptr", [("ptr", inside), ("i64", -ALIGNMENT)])
        with self.exprs.bound(stmt.buffer_var, address):
            yield self.stmt(stmt.body)
        out.call("@free", "void", [("ptr", self.failures.heap.pop())])

    def _from_heap(self, size: Value) -> Value:
        """Null for no bytes, so scratch memory that only some sizes need costs others nothing.

        There is room to align the start, since Windows has no `aligned_alloc`.
        """
        out = self.out
        cell, wanted, end = out.slot("ptr"), out.label("allocate"), out.label("end")
        out.do(f"store ptr null, ptr {cell}")
        out.do(f"br i1 {out.compare('ne', INT64, size, 0)}, label %{wanted}, label %{end}")
        with out.region(wanted):
            padded = out.plain("add", INT64, size, ALIGNMENT)
            pointer = out.call("@malloc", "ptr", [("i64", padded)])
            granted = out.pure(f"icmp ne ptr {pointer}, null")
            self.failures.require(granted, "cannot allocate %d bytes", [size])
            out.do(f"store ptr {pointer}, ptr {cell}")
            out.do(f"br label %{end}")
        out.start(end)
        return out.value(f"load ptr, ptr {cell}")

    # Loops. Lowering has made each of them start at zero.

    def _for(self, loop: For) -> Steps[None]:
        extent = loop.extent
        if (
            loop.kind == ForKind.UNROLLED
            and isinstance(extent, IntImm)
            and extent.value <= _MAX_UNROLL
        ):
            for step in range(extent.value):
                with self.exprs.bound(loop.loop_var, constant(step, extent.dtype), True):
                    yield self.stmt(loop.body)
        elif loop.kind == ForKind.THREAD_BINDING:
            raise UnsupportedError(
                f"the loop {loop.loop_var.name} is bound to a GPU thread, and the target is a CPU"
            )
        elif loop.kind == ForKind.PARALLEL:
            yield from self._parallel(loop)
        else:
            yield from self.serial(loop, 0, self.exprs.index(extent))

    def serial(self, loop: For, begin: Value, end: Value) -> Steps[None]:
        with self.out.loop(begin, end, changed_in(loop) if self._is_plain else ()) as counter:
            position = narrowed(self.out, counter, loop.loop_var.dtype)
            with self.exprs.bound(loop.loop_var, position, True):
                yield self.stmt(loop.body)

    def _parallel(self, loop: For) -> Steps[None]:
        """The loop becomes a function of a range of iterations, which the thread pool calls."""
        out, values = self.out, self.exprs.values
        mentioned = (n.data if isinstance(n, tir.Buffer) else n for n in walk(loop.body))
        captured = list(dict.fromkeys(v for v in mentioned if isinstance(v, Var) and v in values))
        fields = [("ptr", "%fault"), *((register_type(v.dtype), values[v]) for v in captured)]
        record = f"{{{', '.join(kind for kind, _ in fields)}}}"

        worker = _StatementEmitter(out.module, self._name, self._is_plain)
        body_name = out.module.private_name(self._name)
        worker.exprs.memory.volatile = self.exprs.memory.volatile
        worker.exprs.naturals |= self.exprs.naturals
        parameters = worker.parameters(captured, self._distinct)
        yield from worker.serial(loop, "%begin", "%end")
        worker.finish(
            f"define private i32 {body_name}({parameters}, i64 %begin, i64 %end) noinline"
        )

        task, task_name = FunctionBuilder(out.module), out.module.private_name(self._name)
        closure, arguments = out.slot(record, ALIGNMENT), []
        for position, (kind, value) in enumerate(fields):
            field = f"getelementptr {record}, ptr %s, i32 0, i32 {position}"
            out.do(f"store {kind} {value}, ptr {out.pure(field % closure)}")
            arguments.append(
                f"{kind} {task.value(f'load {kind}, ptr {task.pure(field % _CLOSURE)}')}"
            )
        status = task.value(f"call i32 {body_name}({', '.join(arguments)}, i64 %begin, i64 %end)")
        task.do(f"ret i32 {status}")
        task.finish(f"define private i32 {task_name}(ptr {_CLOSURE}, i64 %begin, i64 %end)")

        out.module.mark_defined(task_name)
        out.note_changes(changed_in(loop))
        launch: list[Typed] = [
            ("ptr", task_name),
            ("ptr", closure),
            ("i64", self.exprs.index(loop.extent)),
        ]
        steps = steps_in(loop, values) if IF_WORTHWHILE in loop.annotations else WORTH_SHARING
        is_small = tir.index(steps) < WORTH_SHARING
        shared, alone, end = out.label("shared"), out.label("alone"), out.label("end")
        out.do(f"br i1 {self._truth(is_small)}, label %{alone}, label %{shared}")
        for label, callee, given in [
            (shared, f"@{PARALLEL_FOR}", launch),
            (alone, task_name, [launch[1], ("i64", 0), launch[2]]),
        ]:
            with out.region(label):
                self.failures.check_status(out.call(callee, "i32", given))
                out.do(f"br label %{end}")
        out.start(end)
