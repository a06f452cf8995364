"""The functions that declare tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle import tir
from treadle.dtype import INT32, INT64, DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.traversal import find
from treadle.te.tensor import ComputeOp, ExternOp, Operation, PlaceholderOp, ScanOp, Tensor

if TYPE_CHECKING:
    from treadle.ir.span import Span

ShapeLike: TypeAlias = "Sequence[tir.ExprLike] | tir.ExprLike"

_scope_tag = ContextVar("tag", default="")


@contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Tag the tensors that a `with` statement, or a decorated function, declares."""
    token = _scope_tag.set(_tagged(tag))
    try:
        yield
    finally:
        _scope_tag.reset(token)


def _tagged(tag: str) -> str:
    if tag and _scope_tag.get():
        raise BadValueError(f"the tag {tag!r} is given inside the scope of {_scope_tag.get()!r}")
    return tag or _scope_tag.get()


def var(name: str = "tindex", dtype: str = "int32", span: Span | None = None) -> tir.Var:
    return tir.Var(name, dtype, span)


def size_var(name: str = "size", dtype: str = "int32", span: Span | None = None) -> tir.Var:
    """A variable that is never negative."""
    return tir.SizeVar(name, dtype, span)


def extents_of(shape: ShapeLike) -> list[tir.PrimExpr]:
    """A shape as expressions. Python's integers are int32, unless they stand beside an int64."""
    given = list(shape) if isinstance(shape, Sized) else [shape]
    wide = any(isinstance(n, tir.PrimExpr) and n.dtype is INT64 for n in given)
    extents = [tir.index(n, INT64 if wide else INT32) for n in given]
    for extent in extents:
        if not extent.dtype.is_int:
            raise BadTypeError(f"an extent is an integer, but {extent} is {extent.dtype}")
        if isinstance(extent, tir.IntImm) and extent.value < 0:
            raise BadValueError(f"an extent cannot be negative, but the shape is {extents}")
    return extents


def placeholder(shape: ShapeLike, dtype: str | None = None, name: str = "placeholder") -> Tensor:
    """An input."""
    return PlaceholderOp(name, "", {}, extents_of(shape), DataType(dtype or "float32")).output(0)


def compute(
    shape: ShapeLike,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose elements `fcompute` gives from their indices; a list, if it gives tuples."""
    extents = extents_of(shape)
    names = _index_names(fcompute, len(extents), varargs_names)
    axes = [
        tir.IterVar(tir.Range(extent), index, tir.IterVar.DataPar)
        for index, extent in zip(names, extents, strict=True)
    ]
    body = fcompute(*(axis.var for axis in axes))
    values = body if isinstance(body, list | tuple) else [body]
    return _unpacked(ComputeOp(name, _tagged(tag), attrs or {}, axes, values))


def tabulate(
    shape: ShapeLike,
    element: Callable[[Any], Any],
    name: str,
    checks: Sequence[tir.AssertStmt] = (),
    attrs: Mapping[str, Any] | None = None,
) -> Tensor:
    """`compute` for any rank: `element` takes the indices as one tuple."""
    extents = extents_of(shape)
    axes = [
        tir.IterVar(tir.Range(extent), f"ax{position}", tir.IterVar.DataPar)
        for position, extent in enumerate(extents)
    ]
    value = element(tuple(axis.var for axis in axes))
    return ComputeOp(name, "", attrs or {}, axes, [value], checks).output(0)


def _index_names(fcompute: Callable[..., Any], rank: int, rest: Sequence[str] | None) -> list[str]:
    """The names of the function's parameters; those that it gathers are `rest`, or numbered."""
    parameters = inspect.signature(fcompute).parameters.values()
    gathers = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    named = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = [p.name for p in named][:rank]
    if gathers:
        names += rest or [f"i{position}" for position in range(rank - len(names))]
    if len(names) != rank or sum(p.default is p.empty for p in named) > rank:
        raise BadValueError(
            f"the shape has {rank} axes, but `fcompute` takes {max(len(named), len(names))} indices"
        )
    return names


def _unpacked(op: Operation) -> Any:
    return op.output(0) if op.num_outputs == 1 else list(op.outputs)


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[tir.Buffer], list[tir.Buffer]], tir.Stmt | tir.PrimExpr],
    name: str = "extern",
    dtype: str | Sequence[str] | None = None,
    in_buffers: tir.Buffer | Sequence[tir.Buffer] | None = None,
    out_buffers: tir.Buffer | Sequence[tir.Buffer] | None = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Tensors that a statement fills. `fcompute` builds it from the input and output buffers.

    `shape` is one shape, or a list with one for each output.
    """
    if not all(isinstance(tensor, Tensor) for tensor in inputs):
        raise BadTypeError(f"the inputs of {name} must be tensors")
    ins = _listed(in_buffers) or [tir.decl_buffer(t.shape, t.dtype, t.op.name) for t in inputs]
    outs = _listed(out_buffers)
    if not outs:
        several = isinstance(shape, Sequence) and shape and isinstance(shape[0], Sequence)
        shapes = shape if several else [shape]
        dtypes = _listed(dtype) or list({tensor.dtype for tensor in inputs})
        if len(dtypes) != 1 and (dtype is None or len(dtypes) != len(shapes)):
            raise BadValueError(f"{name} needs one `dtype`, or one for each of its outputs")
        outs = [
            tir.decl_buffer(extents_of(extents), dtypes[position % len(dtypes)], name)
            for position, extents in enumerate(shapes)
        ]
    body = fcompute(ins, outs)
    statement = body if isinstance(body, tir.Stmt) else tir.Evaluate(body)
    return _unpacked(ExternOp(name, _tagged(tag), attrs or {}, inputs, ins, outs, statement))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def extern_primfunc(input_tensors: Sequence[Tensor], primfunc: tir.PrimFunc, **kwargs: Any) -> Any:
    """The tensors that a PrimFunc writes, given one tensor for each parameter that it reads.

    What it updates in place is an input. If it does nothing else, the last such is the output.
    """
    buffers = [primfunc.buffer_map[p] for p in primfunc.params if p in primfunc.buffer_map]
    read = {load.buffer for load in find(tir.BufferLoad, primfunc.body)}
    written = {store.buffer for store in find(tir.BufferStore, primfunc.body)}
    changed = [buffer for buffer in buffers if buffer in written]
    outs = [buffer for buffer in changed if buffer not in read] or changed[-1:]
    ins = [buffer for buffer in buffers if buffer in read and buffer not in outs]
    if not outs:
        raise BadValueError("the PrimFunc writes none of its parameters")
    body = primfunc.body
    if isinstance(body, tir.BlockRealize):  # the function that takes it in has a root of its own
        body = body.replace(block=body.block.replace(name_hint=""))
    return extern([], input_tensors, lambda *_: body, in_buffers=ins, out_buffers=outs, **kwargs)


def scan(
    init: Tensor | Sequence[Tensor],
    update: Tensor | Sequence[Tensor],
    state_placeholder: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor] | None = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """A recurrence along the first axis: the rows of `init`, and then those of `update`.

    `update` reads the earlier rows of the result as `state_placeholder`. `inputs` is only a hint.
    """
    return _unpacked(
        ScanOp(name, _tagged(tag), attrs or {}, *map(_listed, (init, update, state_placeholder)))
    )
