"""`R.Tensor` and its kin: the annotations that stand for struct info."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from treadle import relax
from treadle.errors import BadTypeError, BadValueError
from treadle.relax.conversion import to_struct_info
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo
from treadle.script.builder.frames import innermost
from treadle.script.builder.modules import ModuleFrame, named_global_info, named_vdevice

size_reader: ContextVar[Callable[[str], Any] | None] = ContextVar("size_reader", default=None)
"""While a function is parsed, this gives the value of a string such as "n + 1"."""


class _NoContextError(BadValueError):
    """An annotation has a name in it, and there is no function or module to look that up in."""


class Annotation:
    """Makes struct info when it is called. Left uncalled, it stands for the most general one.

    Python evaluates the annotations of a `def` before the parser is there to give their strings a
    meaning. The call is then put off, and so harmless.
    """

    def __init__(self, build: Callable[..., StructInfo]) -> None:
        self._build = build
        functools.update_wrapper(self, build, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._build(*args, **kwargs)
        except _NoContextError:
            return Annotation(functools.partial(self._build, *args, **kwargs))

    def as_struct_info(self) -> StructInfo:
        return self._build()


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    read = size_reader.get()
    if read is None:
        raise _NoContextError(f"{value!r} names a size only in a script; elsewhere use a tir.Var")
    return read(value)


def _from_module(value: Any, look_up: Callable[[str], Any]) -> Any:
    if isinstance(value, str) and innermost(ModuleFrame) is None:
        raise _NoContextError(f"{value!r} names something only inside an I.ir_module")
    return look_up(value) if isinstance(value, str) else value


def _extents(values: Any, ndim: int) -> tuple[Any, int]:
    """The extents, and the `ndim` that may be passed with them."""
    if not isinstance(values, list | tuple | relax.Expr | None):
        raise BadTypeError(f"a shape is a list or a tuple of extents, not {values!r}")
    if not isinstance(values, list | tuple):
        return values, ndim
    return [_size(value) for value in values], UNKNOWN_NDIM if ndim == len(values) else ndim


@Annotation
def Object() -> StructInfo:
    return relax.ObjectStructInfo()


@Annotation
def Prim(dtype: str | None = None, value: Any = None) -> StructInfo:
    return relax.PrimStructInfo(dtype, _size(value))


@Annotation
def Shape(values: Sequence[Any] | None = None, ndim: int = UNKNOWN_NDIM) -> StructInfo:
    return relax.ShapeStructInfo(*_extents(values, ndim))


@Annotation
def Tensor(
    shape: Any = None, dtype: str | None = None, vdevice: Any = None, ndim: int = UNKNOWN_NDIM
) -> StructInfo:
    if isinstance(shape, str) and dtype is None:
        shape, dtype = None, shape
    extents, ndim = _extents(shape, ndim)
    return relax.TensorStructInfo(extents, dtype, _from_module(vdevice, named_vdevice), ndim)


@Annotation
def DTensor(
    shape: Any = None,
    dtype: str | None = None,
    device_mesh: Any = None,
    placement: Any = "",
    ndim: int = UNKNOWN_NDIM,
) -> StructInfo:
    mesh = _from_module(device_mesh, named_global_info)
    return relax.DTensorStructInfo(Tensor(shape, dtype, ndim=ndim), mesh, placement)


@Annotation
def Tuple(*fields: Any) -> StructInfo:
    listed = fields[0] if len(fields) == 1 and isinstance(fields[0], list | tuple) else fields
    return relax.TupleStructInfo([to_struct_info(field) for field in listed])


@Annotation
def Function(
    params: Any = None, ret: Any = None, purity: bool | None = None, derive_func: Any = None
) -> StructInfo:
    """`R.Callable`. One with `params` is pure unless it says otherwise, and one without is not."""
    result = None if ret is None else to_struct_info(ret)
    if params is None:
        return relax.FuncStructInfo.opaque_func(
            ret=result, derive_func=derive_func, purity=bool(purity)
        )
    taken = [to_struct_info(p) for p in (params if isinstance(params, list | tuple) else [params])]
    return relax.FuncStructInfo(taken, result or relax.ObjectStructInfo(), purity is not False)
