"""Relax's struct info as text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import tir
from treadle.dtype import INT64
from treadle.ir.module import DummyGlobalInfo, VDevice
from treadle.relax.expr import ShapeExpr
from treadle.relax.struct_info import (
    UNKNOWN_NDIM,
    FuncStructInfo,
    ObjectStructInfo,
    PrimStructInfo,
    ShapeStructInfo,
    StructInfo,
    TensorStructInfo,
    TupleStructInfo,
)
from treadle.script.printer.page import Page, quoted
from treadle.script.printer.text import call, listed, text, tupled


@contextmanager
def signature(page: Page) -> Iterator[None]:
    """While a function's signature is written: its body has not yet declared its variables."""
    page.facts["signature"] = True
    yield
    del page.facts["signature"]


def extent(value: tir.PrimExpr, page: Page) -> str:
    """An expression where a plain integer means an int64."""
    if isinstance(value, tir.IntImm) and value.dtype is INT64:
        return str(value.value)
    outer, page.in_relax = page.in_relax, True
    written = text(value, page)
    page.in_relax = outer
    if "signature" in page.facts and any(map(page.is_local, tir.variables(value))):
        return quoted(written)
    return written


@text.register
def _struct_info(info: StructInfo, page: Page) -> str:
    match info:
        case ObjectStructInfo():
            return page.relax("Object")
        case PrimStructInfo(value=None):
            return call(page.relax("Prim"), text(info.dtype, page))
        case PrimStructInfo(value=tir.PrimExpr() as value):
            return call(page.relax("Prim"), value=extent(value, page))
        case ShapeStructInfo(values=None):
            return call(page.relax("Shape"), ndim=str(info.ndim))
        case ShapeStructInfo(values=tuple() as values):
            return call(page.relax("Shape"), listed(extent(value, page) for value in values))
        case TensorStructInfo():
            shape, keywords = tensor_arguments(info, page)
            return call(page.relax("Tensor"), *shape, **keywords).removesuffix("()")
        case TupleStructInfo():
            fields = (text(field, page) for field in info.fields)
            return call(page.relax("Tuple"), *fields).removesuffix("()")
        case FuncStructInfo():
            return _callable(info, page)
    return page.stored(info)


def tensor_arguments(info: TensorStructInfo, page: Page) -> tuple[list[str], dict[str, str | None]]:
    """The shape, if one is known, and the keywords of `R.Tensor`."""
    if isinstance(info.shape, ShapeExpr):
        shape = [tupled(extent(value, page) for value in info.shape.values)]
    else:
        shape = [] if info.shape is None else [text(info.shape, page)]
    return shape, {
        "dtype": quoted(info.dtype) if info.dtype else None,
        "ndim": None if shape or info.ndim == UNKNOWN_NDIM else str(info.ndim),
        "vdevice": None if info.vdevice is None else _device_name(info.vdevice, page),
    }


def _device_name(device: VDevice, page: Page) -> str:
    """`"kind:index"`, if the module lists the device."""
    known = page.module.global_infos.get("vdevice", ()) if page.module else ()
    if device.target is None or device not in known:
        return text(device, page)
    kind = device.target.kind.name
    alike = [d for d in known if isinstance(d, VDevice) and d.target and d.target.kind.name == kind]
    return quoted(f"{kind}:{alike.index(device)}")


def _callable(info: FuncStructInfo, page: Page) -> str:
    function = page.relax("Callable")
    if info.params is not None:
        params = tupled(text(param, page) for param in info.params)
        return call(function, params, text(info.ret, page), str(info.purity))
    return call(
        function,
        ret=None if isinstance(info.ret, ObjectStructInfo) else text(info.ret, page),
        purity="True" if info.purity else None,
        derive_func=None if info.derive_func is None else text(info.derive_func, page),
    ).removesuffix("()")


@text.register
def _device(device: VDevice, page: Page) -> str:
    target = device.target and device.target.export()
    fields = (text(value, page) for value in (target, device.vdevice_id, device.memory_scope))
    return call(page.ir("vdevice"), *fields)


@text.register
def _dummy(info: DummyGlobalInfo, page: Page) -> str:
    return call(page.ir("dummy_global_info"))
