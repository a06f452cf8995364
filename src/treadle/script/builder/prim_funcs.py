"""The functions of `T` that make a PrimFunc: its parameters, attributes, buffers and threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from treadle import tir
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.type import Type
from treadle.script.builder.frames import IRBuilder, enclosing, innermost
from treadle.script.builder.intrinsics import as_type
from treadle.script.builder.modules import add_attrs, deliver, function_attrs
from treadle.script.builder.statements import StmtFrame, thread_scope
from treadle.script.syntax import needs_root

Parameter = TypeVar("Parameter", tir.Var, tir.Buffer)


class PrimFuncFrame(StmtFrame):
    """`root_block=False` leaves out the root block that a body with blocks otherwise gets."""

    def __init__(self, is_private: bool = False, root_block: bool = True) -> None:
        self.is_private, self.root_block = is_private, root_block
        self.stmts = []
        self.name: str | None = None
        self.ret_type: Type | None = None
        self.params: list[tir.Var] = []
        self.buffer_map: dict[tir.Var, tir.Buffer] = {}
        self.attrs: dict[str, Any] = {}
        self.alloc_buffers: list[tir.Buffer] = []
        self.threads: dict[tir.Var, str] = {}
        self.visible: dict[tir.Var, tir.Buffer] = {}
        """By their data, the buffers that the signature of a block here can name."""
        self.as_written: dict[tir.Stmt, tir.Stmt] = {}
        """Each block that may turn out to be the root, without the regions inferred for it."""

    def finish(self) -> None:
        body = self.body
        if self.alloc_buffers or (self.root_block and needs_root(body, ())):
            root = tir.Block([], [], [], "root", body, None, self.alloc_buffers)
            body = tir.BlockRealize([], tir.const(True), root)
        attrs = function_attrs(self.attrs, self.name, self.is_private)
        body = self.as_written.get(body, body)
        deliver(tir.PrimFunc(self.params, body, self.ret_type, self.buffer_map, attrs), self.name)


def current_function(caller: str) -> PrimFuncFrame:
    return enclosing(PrimFuncFrame, caller, "a T.prim_func")


def arg(name: str, obj: Parameter) -> Parameter:
    """Add a parameter: a variable, or a buffer with a handle made for it."""
    function = current_function("T.arg")
    if not isinstance(obj, tir.Var | tir.Buffer):
        raise BadTypeError(f"a parameter is a scalar, a handle or a T.Buffer, not {obj!r}")
    function.params.append(obj if isinstance(obj, tir.Var) else tir.Var(f"{name}_handle", "handle"))
    if isinstance(obj, tir.Buffer):
        bind_parameter(function.params[-1], obj)
    return IRBuilder.name(name, obj)


def bind_parameter(param: tir.Var, view: tir.Buffer) -> None:
    function = current_function("T.match_buffer of a handle")
    if not any(param is known for known in function.params):
        raise BadValueError(f"only a parameter can be matched with a buffer, and {param} is none")
    function.buffer_map[param] = function.visible[view.data] = view


def func_name(name: str) -> None:
    current_function("T.func_name").name = name


def func_attr(attrs: Mapping[str, Any]) -> None:
    function = current_function("T.func_attr")
    add_attrs(function.attrs, attrs, function.is_private)


def func_ret(ret_type: Any) -> Type:
    current_function("T.func_ret").ret_type = returned = as_type(ret_type)
    return returned


def buffer(
    shape: Any,
    dtype: str = "float32",
    data: tir.Var | None = None,
    strides: Sequence[Any] | None = None,
    elem_offset: Any = None,
    scope: str = "global",
    align: int = 0,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: Sequence[int] | None = None,
) -> tir.Buffer:
    """A buffer that nothing allocates. A stride that is a string is a new variable of that name."""
    extents = [tir.convert(n) for n in (shape if isinstance(shape, list | tuple) else [shape])]
    for extent in extents:
        if not extent.dtype.is_int:
            raise BadTypeError(f"the extents of a buffer are integers, not {extent}")
    steps = [tir.Var(s, extents[0].dtype) if isinstance(s, str) else s for s in strides or ()]
    layout = steps, elem_offset, scope, align, offset_factor, buffer_type, axis_separators
    return tir.decl_buffer(extents, dtype or "void", "", data, *layout)


class BufferAnnotation:
    """`T.Buffer(...)`, which older scripts write as `T.Buffer[...]`."""

    __call__ = staticmethod(buffer)

    def __getitem__(self, key: Any) -> tir.Buffer:
        has_dtype = isinstance(key, tuple) and len(key) > 1 and isinstance(key[1], str)
        return buffer(*key) if has_dtype else buffer(key)


class _Declaration(StmtFrame):
    """Makes a buffer visible to the blocks inside, unless one with the same data is."""

    def start(self) -> None:
        function = innermost(PrimFuncFrame)
        is_new = function is not None and self.value.data not in function.visible
        self.visible = function.visible if function is not None and is_new else {}
        self.visible[self.value.data] = self.value

    def finish(self) -> None:
        self.visible.pop(self.value.data, None)
        super().finish()


def decl_buffer(
    shape: Any, dtype: str = "float32", data: tir.Var | None = None, *args: Any, **kwargs: Any
) -> StmtFrame:
    """Declare a buffer, as `T.Buffer` describes it. Without `data`, allocate it as well."""
    declared = buffer(shape, dtype, data, *args, **kwargs)

    def wrap(body: tir.Stmt) -> tir.Stmt:
        inner = tir.DeclBuffer(declared, body)
        if data is not None:
            return inner
        return tir.Allocate(declared.data, declared.dtype, declared.shape, tir.const(True), inner)

    return _Declaration(wrap, declared)


def env_thread(thread_tag: str, dtype: str = "int32") -> tir.Var:
    """The index of a thread that `launch_thread` will launch."""
    var = tir.Var("", dtype)
    current_function("T.env_thread").threads[var] = thread_tag
    return var


def launch_thread(thread: tir.Var | str, extent: Any) -> StmtFrame:
    if isinstance(thread, str):
        return thread_scope(tir.Var("", tir.convert(extent).dtype), thread, extent)
    threads = current_function("T.launch_thread").threads
    if thread not in threads:
        raise BadValueError(f"T.launch_thread takes a name or a T.env_thread, not {thread}")
    return thread_scope(thread, threads[thread], extent)
