"""Relax's struct info as text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle import tir
from treadle.dtype import INT64
from treadle.ir.module import DummyGlobalInfo, VDevice
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement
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
from treadle.relax.type import ObjectType, PackedFuncType, ShapeType, TensorType
from treadle.script.printer.expressions import range_text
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
            shape, keywords = _tensor_arguments(info, page)
            return call(page.relax("Tensor"), *shape, **keywords).removesuffix("()")
        case DTensorStructInfo():
            return _distributed(info, page)
        case TupleStructInfo():
            fields = (text(field, page) for field in info.fields)
            return call(page.relax("Tuple"), *fields).removesuffix("()")
        case FuncStructInfo():
            return _callable(info, page)
    return page.stored(info)


def _tensor_arguments(
    info: TensorStructInfo, page: Page
) -> tuple[list[str], dict[str, str | None]]:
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


def _distributed(info: DTensorStructInfo, page: Page) -> str:
    shape, keywords = _tensor_arguments(info.tensor_sinfo, page)
    keywords |= {
        "device_mesh": text(info.device_mesh, page),
        "placement": text(info.placement, page),
    }
    if shape and keywords["dtype"]:
        shape += [str(keywords.pop(key)) for key in ("dtype", "device_mesh", "placement")]
    return call(page.relax("DTensor"), *shape, **keywords)


@text.register
def _mesh(mesh: DeviceMesh, page: Page) -> str:
    """A module lists its meshes, and its functions refer to them by position."""
    in_function = page.function is not page.scopes[0]
    for group, infos in page.module.global_infos.items() if page.module and in_function else ():
        if mesh in infos and group.isidentifier():
            return quoted(f"{group}[{infos.index(mesh)}]")
    if mesh.device_range is None:
        devices = text(mesh.device_ids, page)
    else:
        devices = range_text(
            mesh.device_range, (page.ir if page.module else page.relax)("Range"), page
        )
    return call(page.relax("device_mesh"), tupled(map(str, mesh.shape)), devices)


@text.register
def _placement(placement: Placement, page: Page) -> str:
    return quoted(repr(placement))


@text.register
def _static_type(node: ObjectType | PackedFuncType | ShapeType | TensorType, page: Page) -> str:
    fields = {name: text(getattr(node, name), page) for name in node.argument_names}
    return call(page.relax(type(node).__name__.removesuffix("Type")), **fields).removesuffix("()")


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
