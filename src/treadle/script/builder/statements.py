"""The functions of `T` that emit statements, or open the scope of one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import tir
from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.type import PointerType, PrimType
from treadle.runtime.tensor import tensor
from treadle.script.builder.frames import Frame, IRBuilder, top_frame
from treadle.script.builder.intrinsics import as_type
from treadle.script.syntax import launch_key
from treadle.tir.buffer import between
from treadle.tir.op import common_dtype
from treadle.tir.stmt import no_op

_Annotations = Mapping[str, Any] | None


class StmtFrame(Frame):
    """Collects the body of a statement, which `wrap` then makes."""

    def __init__(self, wrap: Callable[[tir.Stmt], tir.Stmt], value: Any = None) -> None:
        self.wrap, self.value = wrap, value
        self.stmts: list[tir.Stmt] = []

    @property
    def body(self) -> tir.Stmt:
        return tir.SeqStmt(self.stmts) if len(self.stmts) > 1 else (*self.stmts, no_op())[0]

    def finish(self) -> None:
        emit(self.wrap(self.body))


def checked_frame(wrap: Callable[[tir.Stmt], tir.Stmt], value: Any = None) -> StmtFrame:
    """A frame whose arguments are checked now, where an error can point at them."""
    wrap(no_op())
    return StmtFrame(wrap, value)


def emit(stmt: tir.Stmt) -> None:
    builder = IRBuilder.current()
    stmt._set("span", stmt.span or builder.span)
    if builder.frames:
        if not isinstance(builder.frames[-1], StmtFrame):
            raise BadValueError(f"there is no place for a {type(stmt).__name__} here")
        builder.frames[-1].stmts.append(stmt)
    elif builder.result is None:
        builder.result = stmt
    else:
        raise BadValueError("a builder makes one node: put the statements in a function or a loop")


def evaluate(value: Any) -> None:
    emit(tir.Evaluate(value))


def buffer_store(buffer: tir.Buffer, value: Any, indices: Any, predicate: Any = None) -> None:
    """Store a value, cast to the buffer's type. A slice among the indices stands for a vector."""
    if not isinstance(buffer, tir.Buffer):
        raise BadTypeError(f"only a buffer can be stored into, not a {type(buffer).__name__}")
    target = tir.convert(buffer[indices])
    assert isinstance(target, tir.BufferLoad)
    stored = tir.convert(value).astype(target.dtype)
    emit(tir.BufferStore(buffer, stored, target.indices, predicate))


def integer_range(start: Any, stop: Any = None) -> tir.Range:
    """The range of a loop or an axis, with both ends in one type."""
    ends = [tir.convert(end) for end in ((start,) if stop is None else (start, stop))]
    for end in ends:
        if not end.dtype.is_int:
            raise BadTypeError(f"a range is bounded by integers, but {end} is {end.dtype}")
    typed = [end.dtype for end in ends if not isinstance(end, tir.IntImm) or end.dtype != "int32"]
    dtype = common_dtype(typed[0], typed[-1]) if typed else ends[0].dtype
    *first, last = (end.astype(dtype) for end in ends)
    return between(first[0], last) if first else tir.Range(last)


class ForFrame(StmtFrame):
    """One loop, or a nest of them."""

    def __init__(self, domains: Sequence[tir.Range], kind: tir.ForKind, *details: Any) -> None:
        self.domains = {tir.Var("", domain.extent.dtype): domain for domain in domains}

        def wrap(body: tir.Stmt) -> tir.Stmt:
            for var, domain in reversed(self.domains.items()):
                body = tir.For(var, domain.min, domain.extent, kind, body, *details)
            return body

        wrap(no_op())
        variables = list(self.domains)
        super().__init__(wrap, variables[0] if len(variables) == 1 else variables)


def _loop(kind: tir.ForKind) -> Callable[..., ForFrame]:
    def loop(
        start: Any, stop: Any = None, *, annotations: _Annotations = None, step: Any = None
    ) -> ForFrame:
        return ForFrame([integer_range(start, stop)], kind, None, annotations, step)

    return loop


serial, parallel = _loop(tir.ForKind.SERIAL), _loop(tir.ForKind.PARALLEL)
vectorized, unroll = _loop(tir.ForKind.VECTORIZED), _loop(tir.ForKind.UNROLLED)


def python_range(start: Any, stop: Any = None, step: Any = None, **keywords: Any) -> ForFrame:
    """What `range` means in the header of a loop."""
    if isinstance(step, int) and step <= 0:
        raise BadValueError(f"a loop counts upward, so its step cannot be {step}")
    return serial(
        start, stop, step=None if isinstance(step, int) and step == 1 else step, **keywords
    )


def thread_binding(
    start: Any, stop: Any = None, thread: str | None = None, *, annotations: _Annotations = None
) -> ForFrame:
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    if not isinstance(thread, str):
        raise BadValueError('T.thread_binding needs a thread, such as "threadIdx.x"')
    domain = integer_range(start, stop)
    binding = tir.IterVar(
        None, tir.Var("iter", domain.extent.dtype), tir.IterVar.ThreadIndex, thread
    )
    return ForFrame([domain], tir.ForKind.THREAD_BINDING, binding, annotations)


def grid(*extents: Any) -> ForFrame:
    return ForFrame([integer_range(extent) for extent in extents], tir.ForKind.SERIAL)


class While(StmtFrame):
    def __init__(self, condition: Any) -> None:
        test = tir.convert(condition)
        super().__init__(lambda body: tir.While(test, body))


def Assert(condition: Any, message: Any) -> StmtFrame:
    return checked_frame(lambda body: tir.AssertStmt(condition, message, body))


def attr(node: Any, attr_key: str, value: Any) -> StmtFrame:
    return checked_frame(lambda body: tir.AttrStmt(node, attr_key, value, body))


def LetStmt(value: Any, type_annotation: Any = None, *, var: tir.Var | None = None) -> StmtFrame:
    """Bind a value to `var`, or to a new variable. A Python number takes the variable's type."""
    if var is None:
        kind = tir.convert(value).dtype if type_annotation is None else as_type(type_annotation)
        var = tir.Var("", kind)
    is_literal = type(value) is int or (type(value) is float and var.dtype.is_float)
    bound = tir.const(value, var.dtype) if is_literal else value
    return checked_frame(lambda body: tir.LetStmt(var, bound, body), var)


def allocate(
    extents: Sequence[Any],
    dtype: str,
    scope: str = "global",
    condition: Any = True,
    annotations: _Annotations = None,
    var: tir.Var | None = None,
) -> StmtFrame:
    data = tir.Var("", PointerType(PrimType(DataType(dtype)), scope)) if var is None else var
    arguments: tuple[Any, ...] = data, dtype, extents, True if condition is None else condition
    return checked_frame(lambda body: tir.Allocate(*arguments, body, annotations or {}), data)  # type: ignore[call-arg]


def allocate_const(
    data: Any,
    dtype: str,
    extents: Sequence[Any],
    annotations: _Annotations = None,
    var: tir.Var | None = None,
) -> StmtFrame:
    kind = DataType(dtype)
    pointer = tir.Var("", PointerType(PrimType(kind))) if var is None else var
    values = tensor(np.asarray(data, kind.numpy))
    return checked_frame(
        lambda body: tir.AllocateConst(pointer, kind, extents, values, body, annotations or {}),
        pointer,
    )


def realize(buffer_slice: Any, storage_scope: str | None, condition: Any = True) -> StmtFrame:
    if not isinstance(buffer_slice, tir.BufferRegion | tir.BufferLoad):
        raise BadTypeError(
            f"T.realize takes a slice of a buffer, not {type(buffer_slice).__name__}"
        )
    region = tir.BufferRegion.coerce(buffer_slice)

    def wrap(body: tir.Stmt) -> tir.Stmt:
        inner = tir.BufferRealize(region.buffer, region.region, condition, body)
        if storage_scope is None:
            return inner
        return tir.AttrStmt(region.buffer, "realize_scope", tir.StringImm(storage_scope), inner)

    return checked_frame(wrap)


def thread_scope(var: tir.Var, thread_tag: str, extent: Any) -> StmtFrame:
    """The scope in which `var` is the index of a thread."""
    count = tir.convert(extent).astype(var.dtype)
    thread = tir.IterVar(tir.Range(count), var, tir.IterVar.ThreadIndex, thread_tag)
    return StmtFrame(lambda body: tir.AttrStmt(thread, launch_key(thread_tag), count, body), var)


class If(Frame):
    """Holds a `Then`, and after it perhaps an `Else`."""

    def __init__(self, condition: Any) -> None:
        self.condition = tir.convert(condition)
        self.branches: list[tir.Stmt] = []

    def finish(self) -> None:
        if not self.branches:
            raise BadValueError("T.If needs a T.Then")
        emit(tir.IfThenElse(self.condition, *self.branches))


class _Branch(StmtFrame):
    position: int

    def __init__(self) -> None:
        self.stmts = []

    def start(self) -> None:
        parent = top_frame()
        if not isinstance(parent, If) or len(parent.branches) != self.position:
            raise BadValueError("T.If holds one T.Then, and after it at most one T.Else")
        self.parent = parent

    def finish(self) -> None:
        self.parent.branches.append(self.body)


class Then(_Branch):
    position = 0


class Else(_Branch):
    position = 1
