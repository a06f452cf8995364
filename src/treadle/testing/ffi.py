"""The few names of `tvm_ffi` that tests written for TVM use. Only the plugin installs them."""

from types import ModuleType
from typing import Any

from treadle.ir.containers import Array, Map
from treadle.ir.structural import AccessPath
from treadle.runtime import registry, tensor


def _from_dlpack(source: Any, **requirements: Any) -> tensor.Tensor:
    return tensor.from_dlpack(source)


def modules() -> dict[str, ModuleType]:
    """Entries for `sys.modules`."""
    made: dict[str, ModuleType] = {}

    def module(name: str, **members: Any) -> ModuleType:
        made[name] = ModuleType(name)
        vars(made[name]).update(members)
        return made[name]

    module(
        "tvm_ffi",
        access_path=module("tvm_ffi.access_path", AccessPath=AccessPath),
        container=module("tvm_ffi.container", Array=Array, Map=Map),
        Array=Array,
        Map=Map,
        Shape=registry.ShapeTuple,
        from_dlpack=_from_dlpack,
        get_global_func=registry.get_global_func,
        register_global_func=registry.register_global_func,
    )
    return made
