"""Code for the statements and functions of lowered TensorIR."""

from __future__ import annotations

import math
from collections.abc import Mapping

from treadle import tir
from treadle.codegen.llvm.builder import ModuleBuilder, Unit, Value
from treadle.codegen.llvm.calls import kernel_symbol
from treadle.codegen.llvm.expressions import ExpressionEmitter
from treadle.codegen.llvm.types import constant, quoted, register_type
from treadle.dtype import INT64
from treadle.errors import BadValueError, UnsupportedError
from treadle.ir.traversal import Steps, find, trampoline, walk
from treadle.lowering.imports import IMPORT_LLVM
from treadle.runtime.tensor import ALIGNMENT
from treadle.runtime.threads import PARALLEL_FOR
from treadle.target import Cpu
from treadle.tir import For, ForKind, IntImm, PrimFunc, Stmt, Var, builtin

WHERE = "treadle.where"
"""The key of an `AttrStmt` whose value names the part of the model that a failure belongs to."""

_STACK_BYTES = 96 << 10
"""How much scratch memory one function keeps on the stack. The rest comes from the heap."""
_TOO_MANY_BYTES = 1 << 62
_MAX_UNROLL = 4096
_CLOSURE = "%closure"


def emit_module(functions: Mapping[str, PrimFunc], cpu: Cpu) -> Unit:
    """LLVM IR for lowered functions."""
    module = ModuleBuilder(cpu)
    for name, func in functions.items():
        symbol = f'@"{quoted(kernel_symbol(name))}"'
        out = _StatementEmitter(module, name)
        parameters = out.parameters(list(func.params), bool(func.attrs.get("tir.noalias")))
        trampoline(out.stmt(func.body))
        out.leave(0)
        module.mark_defined(symbol)
        out.finish(f"define i32 {symbol}({parameters})")
    return module.unit()


class _StatementEmitter(ExpressionEmitter):
    def __init__(self, module: ModuleBuilder, name: str) -> None:
        super().__init__(module)
        self._name = name
        self._stack_bytes = 0
        self._distinct: set[Var] = set()
        """The pointers through which alone their memory is reached."""

    def parameters(self, variables: list[Var], distinct: bool | set[Var]) -> str:
        spelled = ["ptr %fault"]
        for var in variables:
            self.values[var] = self.name()
            if var.dtype.is_handle and (
                distinct if isinstance(distinct, bool) else var in distinct
            ):
                self._distinct.add(var)
            noalias = " noalias" if var in self._distinct else ""
            spelled.append(f"{register_type(var.dtype)}{noalias} {self.values[var]}")
        return ", ".join(spelled)

    def stmt(self, stmt: Stmt) -> Steps[None]:
        match stmt:
            case tir.BufferStore():
                self.store(stmt)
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
                data = self.module.data(stmt.data.array.tobytes(), ALIGNMENT)
                with self.bound(stmt.buffer_var, data):
                    yield self.stmt(stmt.body)
            case tir.LetStmt():
                with self.bound(stmt.var, self.expr(stmt.value)):
                    yield self.stmt(stmt.body)
            case tir.AssertStmt():
                self._assert(stmt)
                yield self.stmt(stmt.body)
            case tir.AttrStmt():
                yield from self._attribute(stmt)
            case tir.Evaluate():
                if not builtin.is_call(stmt.value, builtin.CALL_PURE_LLVM):
                    self.expr(stmt.value)
            case _:
                raise UnsupportedError(f"Treadle cannot generate code for a {type(stmt).__name__}")

    def _attribute(self, stmt: tir.AttrStmt) -> Steps[None]:
        """An attribute that is not named here is a hint, and is ignored."""
        outer, key = self.where, stmt.attr_key
        if key in ("thread_extent", "virtual_thread"):
            raise UnsupportedError(f"{self._name} launches GPU threads, and the target is a CPU")
        if key == "volatile_scope":
            self.volatile.add(stmt.node)
        elif key == WHERE and isinstance(stmt.value, tir.StringImm):
            self.where = stmt.value.value
        elif key == IMPORT_LLVM and isinstance(stmt.value, tir.StringImm):
            self.module.imports.append(stmt.value.value)
        yield self.stmt(stmt.body)
        self.where = outer

    def _assert(self, stmt: tir.AssertStmt) -> None:
        condition = self.expr(stmt.condition)
        match stmt.message:
            case tir.Call(op=builtin.FORMATTED, args=[tir.StringImm(value=template), *values]):
                self.require(condition, template, list(map(self.index, values)))
            case message:
                self.require(condition, str(getattr(message, "value", message)).replace("%", "%%"))

    def _if(self, stmt: tir.IfThenElse) -> Steps[None]:
        yes, no, end = self.label("then"), self.label("else"), self.label("end")
        self.do(f"br i1 {self._truth(stmt.condition)}, label %{yes}, label %{no}")
        for label, body in (yes, stmt.then_case), (no, stmt.else_case):
            with self.region(label):
                if body is not None:
                    yield self.stmt(body)
                self.do(f"br label %{end}")
        self.start(end)

    def _truth(self, condition: tir.PrimExpr) -> Value:
        return self.expr(condition.astype("bool"))

    def _while(self, stmt: tir.While) -> Steps[None]:
        test, body, end = self.label("while"), self.label("do"), self.label("end")
        self.do(f"br label %{test}")
        self.start(test)
        self.do(f"br i1 {self._truth(stmt.condition)}, label %{body}, label %{end}")
        with self.region(body):
            yield self.stmt(stmt.body)
            self.do(f"br label %{test}")
        self.start(end)

    def _allocate(self, stmt: tir.Allocate) -> Steps[None]:
        self._distinct.add(stmt.buffer_var)
        extents = [self.index(extent) for extent in stmt.extents]
        known = [extent for extent in extents if isinstance(extent, int)]
        size = math.prod(known) * stmt.dtype.itemsize
        if len(known) == len(extents) and 0 <= size <= _STACK_BYTES - self._stack_bytes:
            self._stack_bytes += size
            with self.bound(stmt.buffer_var, self.slot(f"[{size} x i8]", ALIGNMENT)):
                yield self.stmt(stmt.body)
            return
        total: Value = stmt.dtype.itemsize
        for extent in extents:  # a size that wrapped around could be granted
            factors = [("i64", total), ("i64", self.intrinsic("smax", INT64, extent, 0))]
            total = self.call("@llvm.umul.fix.sat.i64", "i64", [*factors, ("i32", 0)], pure=True)
        total = self.intrinsic("umin", INT64, total, _TOO_MANY_BYTES)
        padded = self.plain("and", INT64, self.plain("add", INT64, total, ALIGNMENT), -ALIGNMENT)
        pointer = self.call("@aligned_alloc", "ptr", [("i64", ALIGNMENT), ("i64", padded)])
        self.require(self.pure(f"icmp ne ptr {pointer}, null"), "cannot allocate %d bytes", [total])
        self.heap.append(pointer)
        with self.bound(stmt.buffer_var, pointer):
            yield self.stmt(stmt.body)
        self.call("@free", "void", [("ptr", self.heap.pop())])

    # Loops. Lowering has made each of them start at zero.

    def _for(self, loop: For) -> Steps[None]:
        extent = loop.extent
        if (
            loop.kind == ForKind.UNROLLED
            and isinstance(extent, IntImm)
            and extent.value <= _MAX_UNROLL
        ):
            for step in range(extent.value):
                with self.bound(loop.loop_var, constant(step, extent.dtype)):
                    yield self.stmt(loop.body)
        elif loop.kind == ForKind.THREAD_BINDING:
            raise UnsupportedError(
                f"the loop {loop.loop_var.name} is bound to a GPU thread, and the target is a CPU"
            )
        elif loop.kind == ForKind.PARALLEL:
            yield from self._parallel(loop)
        else:
            yield from self.serial(loop, 0, self.index(extent))

    def serial(self, loop: For, begin: Value, end: Value) -> Steps[None]:
        body, latch, done = self.label("loop"), self.label("next"), self.label("done")
        following, before = self.name(), self.block
        self.do(f"br i1 {self.compare('lt', INT64, begin, end)}, label %{body}, label %{done}")
        with self.region(body):
            counter = self.value(f"phi i64 [{begin}, %{before}], [{following}, %{latch}]")
            with self.bound(loop.loop_var, self.cast(counter, INT64, loop.loop_var.dtype)):
                yield self.stmt(loop.body)
            self.do(f"br label %{latch}")
            self.start(latch)
            self.do(f"{following} = add nsw i64 {counter}, 1")
            self.do(
                f"br i1 {self.compare('lt', INT64, following, end)}, label %{body}, label %{done}"
            )
        self.start(done)

    def _parallel(self, loop: For) -> Steps[None]:
        """The loop becomes a function of a range of iterations, which the thread pool calls."""
        mentioned = (n.data if isinstance(n, tir.Buffer) else n for n in walk(loop.body))
        captured = list(
            dict.fromkeys(v for v in mentioned if isinstance(v, Var) and v in self.values)
        )
        fields = [("ptr", "%fault"), *((register_type(v.dtype), self.values[v]) for v in captured)]
        record = f"{{{', '.join(kind for kind, _ in fields)}}}"

        worker, body_name = (
            _StatementEmitter(self.module, self._name),
            self.module.private_name(self._name),
        )
        worker.volatile = self.volatile
        parameters = worker.parameters(captured, self._distinct)
        yield from worker.serial(loop, "%begin", "%end")
        worker.leave(0)
        worker.finish(
            f"define private i32 {body_name}({parameters}, i64 %begin, i64 %end) noinline"
        )

        task, task_name = ExpressionEmitter(self.module), self.module.private_name(self._name)
        closure, arguments = self.slot(record, ALIGNMENT), []
        for position, (kind, value) in enumerate(fields):
            field = f"getelementptr {record}, ptr %s, i32 0, i32 {position}"
            self.do(f"store {kind} {value}, ptr {self.pure(field % closure)}")
            arguments.append(
                f"{kind} {task.value(f'load {kind}, ptr {task.pure(field % _CLOSURE)}')}"
            )
        status = task.value(f"call i32 {body_name}({', '.join(arguments)}, i64 %begin, i64 %end)")
        task.do(f"ret i32 {status}")
        task.finish(f"define private i32 {task_name}(ptr {_CLOSURE}, i64 %begin, i64 %end)")

        launch = [("ptr", task_name), ("ptr", closure), ("i64", self.index(loop.extent))]
        self.check_status(self.call(f"@{PARALLEL_FOR}", "i32", launch))
