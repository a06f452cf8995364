"""The functions of `I`, which build a module."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import BadKeyError, BadValueError
from treadle.ir.expr import BaseFunc, GlobalVar
from treadle.ir.module import GlobalInfo, IRModule, VDevice
from treadle.relax import StructInfo
from treadle.script.builder.frames import Frame, IRBuilder, enclosing, innermost


class ModuleFrame(Frame):
    def __init__(self) -> None:
        self.names: dict[str, GlobalVar] = {}
        self.functions: dict[GlobalVar, BaseFunc] = {}
        self.attrs: dict[str, Any] = {}
        self.global_infos: dict[str, Sequence[GlobalInfo]] = {}
        self.value = self

    def declare(self, name: str, info: StructInfo | None) -> GlobalVar:
        if name in self.names:
            raise BadValueError(f"the module already has a function named {name!r}")
        self.names[name] = GlobalVar(name)
        self.names[name]._set("struct_info_", info)
        return self.names[name]

    def define(self, name: str, func: BaseFunc) -> GlobalVar:
        var = self.names.get(name)
        if var is None or var in self.functions:
            var = self.declare(name, None)
        self.functions[var] = func
        var._set("struct_info_", func.struct_info)  # the body may tell more than the declaration
        return var

    def finish(self) -> None:
        for name, var in self.names.items():
            if var not in self.functions:
                raise BadValueError(f"the function {name!r} is declared, but never defined")
        IRBuilder.current().result = IRModule(self.functions, self.attrs, self.global_infos)


def deliver(func: BaseFunc, name: str | None) -> None:
    """Hand a finished function to the module that is being built, or else to the builder."""
    module = innermost(ModuleFrame)
    if module is None:
        IRBuilder.current().result = func
    elif name is None:
        raise BadValueError("a function in a module needs a name: call func_name")
    else:
        module.define(name, func)


def function_attrs(attrs: Mapping[str, Any], name: str | None, private: bool) -> Mapping[str, Any]:
    """A public function's name is its symbol, unless its attributes give another."""
    return attrs if private or name is None else {"global_symbol": name, **attrs}


def add_attrs(attrs: dict[str, Any], added: Mapping[str, Any], private: bool = False) -> None:
    for key, value in added.items():
        if key in attrs:
            raise BadValueError(f"{key!r} is given twice: as {attrs[key]}, and as {value}")
        if private and key == "global_symbol":
            raise BadValueError("a private function has no `global_symbol`")
        attrs[key] = value


def decl_function(func_name: str, func_signature: BaseFunc) -> GlobalVar:
    """Make the name of a function known before `def_function` gives its body."""
    module = enclosing(ModuleFrame, "I.decl_function", "a module")
    return module.declare(func_name, func_signature.struct_info)


# Python runs the body of a class before the parser reads it. Then the next three do nothing.


def def_function(func_name: str, func: BaseFunc) -> GlobalVar | None:
    module = innermost(ModuleFrame)
    return module.define(func_name, func) if module else None


def module_attrs(attrs: Mapping[str, Any], allow_overwrite: bool = False) -> None:
    if module := innermost(ModuleFrame):
        if allow_overwrite:
            module.attrs.clear()
        add_attrs(module.attrs, attrs)


def module_global_infos(global_infos: Mapping[str, Sequence[GlobalInfo]]) -> None:
    if module := innermost(ModuleFrame):
        add_attrs(module.global_infos, global_infos)


def module_get_attr(attr_key: str) -> Any:
    return enclosing(ModuleFrame, "I.module_get_attr", "a module").attrs.get(attr_key)


def module_set_attr(attr_key: str, attr_value: Any, allow_override: bool = False) -> None:
    attrs = enclosing(ModuleFrame, "I.module_set_attr", "a module").attrs
    if allow_override:
        attrs.pop(attr_key, None)
    add_attrs(attrs, {attr_key: attr_value})


def _global_infos(group: str) -> Sequence[Any]:
    module = innermost(ModuleFrame)
    return module.global_infos.get(group, ()) if module else ()


def lookup_vdevice(target_kind: str = "vdevice", device_index: int = 0) -> VDevice:
    """One of the module's devices of a kind. The kind "vdevice" counts them all."""
    devices: list[VDevice] = [
        device
        for device in _global_infos("vdevice")
        if target_kind in ("vdevice", device.target and device.target.kind.name)
    ]
    if not 0 <= device_index < len(devices):
        raise BadKeyError(
            f"there is no device {target_kind}:{device_index}; I.module_global_infos lists "
            f"{len(devices)} of that kind"
        )
    return devices[device_index]


def named_vdevice(name: str) -> VDevice:
    """The device that a text such as "cuda" or "cuda:1" names."""
    kind, index, *_ = *name.split(":"), "0"
    if not index.isdecimal():
        raise BadValueError(f'a device is named as in "llvm" or "cuda:1", not {name!r}')
    return lookup_vdevice(kind, int(index))


def named_global_info(name: str) -> Any:
    """What a text such as "mesh[0]" names."""
    parts = re.fullmatch(r"(\w+)\[(\d+)\]", name)
    if parts is None or int(parts[2]) >= len(_global_infos(parts[1])):
        raise BadKeyError(f"I.module_global_infos lists nothing as {name!r}")
    return _global_infos(parts[1])[int(parts[2])]
