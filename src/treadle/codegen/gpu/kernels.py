"""The C for the statements and signatures of device functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import tir
from treadle.analysis.effects import written_pointers
from treadle.codegen.gpu.dialects import DIALECTS, OPENCL
from treadle.codegen.gpu.expressions import ExpressionPrinter
from treadle.codegen.gpu.prelude import Prelude
from treadle.codegen.gpu.values import (
    Pointer,
    Value,
    anything,
    bare,
    fitting_type,
    is_packed,
    memory_type,
)
from treadle.dtype import INT32, INT64, DataType
from treadle.errors import UnsupportedError
from treadle.ir.node import Node
from treadle.ir.traversal import Steps, find, trampoline, walk
from treadle.lowering.gpu import DeviceFunction
from treadle.lowering.gpu.intrinsics import IMAGE_READ, IMAGE_WRITE, has_barrier, is_barrier
from treadle.lowering.gpu.placement import known_bytes
from treadle.lowering.gpu.threads import LOCAL, SHARED, THREAD, scope_of, tag_of
from treadle.lowering.statements import walk_statements
from treadle.runtime.gpu.program import IMAGE, POINTER, POINTER_ALIGNMENT, DeviceCode, DeviceKernel
from treadle.target import Gpu
from treadle.tir import BufferLoad, For, ForKind, IntImm, PrimExpr, PrimFunc, Stmt, Var, builtin
from treadle.tir.stmt import is_no_op

_MOST_THREADS = 1 << 16
"""More than any device has along an axis of a block."""


def print_code(functions: Sequence[DeviceFunction], gpu: Gpu) -> DeviceCode:
    prelude = Prelude(DIALECTS[gpu.kind], gpu.arch)
    printers = {function.name: _KernelPrinter(function, prelude) for function in functions}
    texts = [printer.text() for printer in printers.values()]
    kernels = {
        name: DeviceKernel(tuple(printer.kinds), tuple(printer.messages))
        for name, printer in printers.items()
    }
    return DeviceCode(gpu.kind, "\n\n".join([str(prelude), *texts]) + "\n", kernels)


def _trusts_integers(function: DeviceFunction) -> bool:
    """Whether a kernel may use what it reads as an index or a bound, with no check.

    It must then stop once an earlier launch has failed, and left garbage.
    """

    def is_unchecked(node: Node) -> bool:
        return not builtin.is_call(node, builtin.CHECKED_INDEX)

    def reads_integers(root: Node) -> bool:
        parts = walk(root, enter=is_unchecked)
        return any(isinstance(x, BufferLoad) and x.dtype.is_int for x in parts)

    positions: list[PrimExpr] = []
    for node in walk(function.body):
        match node:
            case BufferLoad(indices=[x]) | tir.BufferStore(indices=[x]) | For(extent=x):
                positions.append(x)
            case tir.While(condition=x) | tir.LetStmt(value=x) | tir.Let(value=x):
                positions.append(x)
    given = (x for x in find(BufferLoad, function.body) if x.buffer.data in set(function.params))
    return any(x.dtype.is_int for x in given) and any(map(reads_integers, positions))


def _branches_after_barriers(body: Stmt) -> bool:
    """Whether a loop's body has a branch after its last barrier.

    PoCL's optimiser may then send every thread the way of the first, unless a barrier follows.
    """
    branches = False
    for stmt in reversed(list(walk_statements(body))):
        if is_barrier(stmt):
            return branches
        branches |= isinstance(stmt, tir.IfThenElse)
    return False


class _KernelPrinter(ExpressionPrinter):
    def __init__(self, function: DeviceFunction, prelude: Prelude) -> None:
        self._function, self._calls = function, find(tir.Call, function.body)
        checks = builtin.CHECKED_INDEX, builtin.BOUNDED
        can_fail = any(x.op in checks for x in self._calls) or find(tir.AssertStmt, function.body)
        self._is_trusting = _trusts_integers(function)
        may_stop = bool(can_fail) or self._is_trusting
        super().__init__(prelude, may_stop and has_barrier(function.body))
        self._accesses = [
            x for x in walk(function.body) if isinstance(x, tir.BufferLoad | tir.BufferStore)
        ]
        self._elements = {x.buffer.data: memory_type(x.buffer.dtype) for x in self._accesses}
        self._written = written_pointers(PrimFunc([], function.body))
        attributes = find(tir.AttrStmt, function.body)
        self.volatile |= {x.node for x in attributes if x.attr_key == "volatile_scope"}
        self.volatile |= {  # C assumes that two types never share their memory
            x.buffer.data
            for x in self._accesses
            if memory_type(x.buffer.dtype) != self._elements[x.buffer.data]
        }
        self.kinds: list[str] = []

    def text(self) -> str:
        function, dialect = self._function, self.dialect
        parameters = [f"{self.prelude.fault_type} fault", "i32 site"]
        if dialect is OPENCL:  # the type is what aligns it
            parameters.append(f"{dialect.spaces[SHARED]}uint4* pool")
        else:
            self.line("extern __shared__ __align__(16) u8 pool[];")
        self.pointers[function.shared] = Pointer("pool", SHARED, "")
        parameters += map(self._parameter, function.params)
        # The record is cleared only where some launch can fail.
        is_late = "site > 1 && fault->site != 0 && fault->site != site"
        if self.is_sound:  # PoCL miscompiles barriers that follow a return
            self.line(f"bool {self.is_sound} = {f'!({is_late})' if self._is_trusting else 'true'};")
        elif self._is_trusting:
            self.line(f"if ({is_late}) return;")
        trampoline(self._stmt(function.body))
        bounds = dialect.bounds.format(function.threads) if function.threads else ""
        head = f"{dialect.kernel} {bounds}{function.name}({', '.join(parameters)}) {{"
        return "\n".join([head, *self.lines, "}"])

    def _parameter(self, var: Var) -> str:
        name = self.name(var.name)
        if var.dtype.is_handle:
            return self._image(var, name) or self._tensor(var, name)
        passed = DataType(f"float{max(var.dtype.bits, 32)}") if var.dtype.is_float else INT64
        self.kinds.append(str(passed))
        given = anything(name, passed)
        value = self.cast(given, passed, var.dtype)
        if var.dtype in (INT32, INT64):
            low, high = self._function.facts.bounds(var)
            value = value._replace(
                low=max(low, value.low), high=min(high, value.high), is_index=True
            )
        self.values[var] = [self.named(value, var.name)]
        return f"{given.kind} {name}"

    def _image(self, var: Var, name: str) -> str | None:
        uses = {x.op for x in self._calls if x.op in (IMAGE_READ, IMAGE_WRITE) and x.args[0] is var}
        if len(uses) > 1:
            raise UnsupportedError(f"one launch cannot both read and write the texture {var.name}")
        if not uses:
            return None
        self.kinds.append(IMAGE)
        self.pointers[var] = Pointer(name, "global", "")
        return f"{'read' if IMAGE_READ in uses else 'write'}_only image2d_t {name}"

    def _tensor(self, var: Var, name: str) -> str:
        self.kinds.append(POINTER)
        kind = self._pointer_type(var, "global", is_constant=var not in self._written)
        # `restrict` lets a compiler assume that no other thread writes during a barrier.
        is_shared = var in self._written and has_barrier(self._function.body)
        distinct = f" {self.dialect.restrict}" * (self._function.is_noalias and not is_shared)
        self.pointers[var] = Pointer(name, "global", self._elements.get(var, "u8"))
        if self.dialect is not OPENCL:
            return f"{kind}{distinct} {name}"
        self.line(f"{kind}{distinct} {name} = ({kind})({name}_buffer + {name}_offset);")
        return f"{self.dialect.spaces['global']}u8* {name}_buffer, i64 {name}_offset"

    def _pointer_type(self, var: Var, space: str, is_constant: bool = False) -> str:
        qualifier = "const " * is_constant
        return f"{self.dialect.spaces[space]}{qualifier}{self._elements.get(var, 'u8')}*"

    def _stmt(self, stmt: Stmt) -> Steps[None]:
        match stmt:
            case tir.BufferStore():
                self.assign(stmt)
            case tir.SeqStmt():
                for part in stmt.seq:
                    yield self._stmt(part)
            case For():
                yield from self._for(stmt)
            case tir.IfThenElse():
                [condition] = self.evaluate(stmt.condition)
                for head, arm in (
                    (f"if ({bare(condition)})", stmt.then_case),
                    ("else", stmt.else_case),
                ):
                    if arm is not None:
                        with self.block(head):
                            yield self._stmt(arm)
            case tir.While():
                with self.block("while (true)"):
                    [condition] = self.evaluate(stmt.condition)
                    gives_up = self.is_sound and not has_barrier(stmt)
                    self.line(
                        f"if (!{condition}{f' || !{self.is_sound}' if gives_up else ''}) break;"
                    )
                    yield self._stmt(stmt.body)
            case tir.LetStmt() if not stmt.var.dtype.is_handle:
                lanes = [self.named(x, stmt.var.name) for x in self.evaluate(stmt.value)]
                with self.bound(stmt.var, lanes):
                    yield self._stmt(stmt.body)
            case tir.Evaluate():
                self._effect(stmt)
            case tir.LetStmt() | tir.Allocate() | tir.AssertStmt() | tir.AttrStmt():
                self._introduce(stmt)
                yield self._stmt(stmt.body)
            case _:
                raise UnsupportedError(f"a GPU's thread cannot run a {type(stmt).__name__}")

    def _effect(self, stmt: tir.Evaluate) -> None:
        if is_barrier(stmt):
            self.line(self.dialect.barrier)
        elif not (is_no_op(stmt) or builtin.is_call(stmt.value, builtin.PREFETCH)):
            self.evaluate(stmt.value)

    def _introduce(self, stmt: Stmt) -> None:
        """What comes before the body of a statement. An attribute is a hint, and is ignored."""
        match stmt:
            case tir.LetStmt(var=var):
                source, name = self.address(stmt.value), self.name(var.name)
                kind = self._pointer_type(var, source.space)
                self.line(f"{kind} {name} = ({kind}){source.text};")
                self.pointers[var] = source._replace(
                    text=name, element=self._elements.get(var, "u8")
                )
            case tir.Allocate(buffer_var=var):
                assert scope_of(var) == LOCAL
                element, name = memory_type(stmt.dtype), self.name(var.name)
                count = math.ceil(known_bytes(stmt) / stmt.dtype.scalar.itemsize)
                aligned = f" __attribute__((aligned({POINTER_ALIGNMENT})))" * is_packed(stmt.dtype)
                self.line(f"{element} {name}[{count}]{aligned};")
                self.pointers[var] = Pointer(name, LOCAL, element)
            case tir.AssertStmt():
                with self.failing(f"!{self.evaluate(stmt.condition)[0]}"):
                    match stmt.message:
                        case tir.Call(op=builtin.FORMATTED, args=[tir.StringImm() as text, *shown]):
                            self.report(text.value, [self.evaluate(x)[0] for x in shown])
                        case text:
                            self.report(str(getattr(text, "value", text)).replace("%", "%%"), [])

    def _for(self, loop: For) -> Steps[None]:
        var, tag = loop.loop_var, tag_of(loop)
        [extent] = self.evaluate(loop.extent)
        most = extent.high
        if tag:
            most = min(most, _MOST_THREADS if tag.startswith(THREAD) else INT32.limits[1])
        kind = fitting_type(var.dtype, 0, most)
        counter = Value(self.name(var.name), kind, 0, max(most - 1, 0), True)
        with self.bound(var, [counter]):
            if tag:
                self.line(f"const {kind} {counter} = {self.dialect.indices[tag]};")
                yield self._stmt(loop.body)
                return
            extent = self.named(extent, "extent")
            if loop.kind == ForKind.UNROLLED and isinstance(loop.extent, IntImm):
                self.line("#pragma unroll")
            with self.block(f"for ({kind} {counter} = 0; {counter} < {extent}; ++{counter})"):
                yield self._stmt(loop.body)
                if self.dialect is OPENCL and _branches_after_barriers(loop.body):
                    self.line(self.dialect.barrier)
