"""The functions of `R` that make expressions: literals, and calls of operators."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import BadTypeError
from treadle.ir.attrs import Attrs, DictAttrs
from treadle.ir.expr import Op
from treadle.ir.module import VDevice
from treadle.relax import const, op
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo
from treadle.relax.expr import Call, Constant, Expr, ExternFunc, ShapeExpr, Tuple
from treadle.relax.struct_info import StructInfo
from treadle.script.builder.annotations import DTensor
from treadle.script.builder.modules import named_global_info, named_vdevice


def shape(value: Sequence[Any]) -> ShapeExpr:
    if not isinstance(value, list | tuple):
        raise BadTypeError(f"R.shape takes a list of extents, not {type(value).__name__}")
    return ShapeExpr(value)


def tuple_of(*fields: Any) -> Tuple:
    return Tuple(fields)


def _listed(sinfo_args: Any) -> Sequence[StructInfo]:
    return sinfo_args if isinstance(sinfo_args, list | tuple | None) else [sinfo_args]  # type: ignore[return-value]


def call_packed(func: str | Expr, /, *args: Any, sinfo_args: Any = None, **attrs: Any) -> Call:
    """Call a function that the runtime finds by name, or any other callable value."""
    callee = ExternFunc(func) if isinstance(func, str) else func
    return Call(callee, args, DictAttrs(attrs) if attrs else None, _listed(sinfo_args))


def op_attrs(name: str, /, **attrs: Any) -> Attrs:
    """The attributes of a call of an operator, which another operator may hold as its own."""
    definition = Op.get(name).get_attr("definition")
    return DictAttrs(attrs) if definition is None else definition(**attrs)


def call_op(name: str, /, *args: Any, sinfo_args: Any = None, **attrs: Any) -> Call:
    """Call an operator by its full name, with exactly these operands and attributes."""
    return Call(Op.get(name), args, op_attrs(name, **attrs) if attrs else None, _listed(sinfo_args))


def emit_with_sinfo(op: str, args: Any, sinfo_args: Any = None) -> Call:
    return call_op(op, *args, sinfo_args=sinfo_args)


def to_vdevice(data: Expr, dst_vdevice: VDevice | str) -> Call:
    """Copy a tensor to a device, which may be one of the module's, named as in "cuda:1"."""
    is_name = isinstance(dst_vdevice, str)
    return op.to_vdevice(data, named_vdevice(str(dst_vdevice)) if is_name else dst_vdevice)


def _distributed_const(value: Any, struct_info: DTensorStructInfo) -> Constant:
    return Constant(const(value, struct_info.tensor_sinfo.dtype).data, struct_info)


class _Distributed:
    """`R.dist`: the operators of distributed tensors, and what spreads a call or a constant."""

    call_tir = staticmethod(op.call_tir)
    const = staticmethod(_distributed_const)
    device_mesh = DeviceMesh
    DTensor = DTensor

    def __getattr__(self, name: str) -> Any:
        function = getattr(op.distributed, name, None)
        if not inspect.isfunction(function):
            raise AttributeError(f"there is no R.dist.{name}")

        @functools.wraps(function)
        def with_named_meshes(*args: Any, **kwargs: Any) -> Any:
            return function(
                *map(_mesh_if_named, args), **{k: _mesh_if_named(v) for k, v in kwargs.items()}
            )

        return with_named_meshes


def _mesh_if_named(value: Any) -> Any:
    """One of the module's meshes, for a name such as "mesh[0]" that is not a placement."""
    is_name = isinstance(value, str) and re.fullmatch(r"(?!S\[)\w+\[\d+\]", value)
    return named_global_info(value) if is_name else value


dist = _Distributed()


def operator_function(path: str) -> Callable[..., Any] | None:
    """The function that a script calls as `R.<path>`, if there is one."""
    found: Any = dist if path.startswith("dist.") else op
    for name in path.removeprefix("dist.").split("."):
        found = getattr(found, name, None)
    return found if callable(found) else None
