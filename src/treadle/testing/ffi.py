"""The few names of `tvm_ffi` that tests written for TVM use. Only the plugin installs them."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from treadle.ir.attrs import Attrs
from treadle.ir.containers import Array, Map
from treadle.ir.node import node
from treadle.ir.structural import AccessPath
from treadle.runtime import registry, tensor


@node("attrs.TestAttrs")
class _TestAttrs(Attrs):
    """A class of attributes that exists for tests of `make_node`."""

    axis: int = 10
    name: str = ""
    padding: Sequence[int] = (0, 0)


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
