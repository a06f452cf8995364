"""Weights that an importer left as parameters, with their values in the attribute `params`."""

from treadle.ir.module import IRModule
from treadle.runtime.tensor import Tensor


def detach_params(mod: IRModule) -> tuple[IRModule, dict[str, list[Tensor]]]:
    """Return the module without those values, and the values by the name of their function."""
    detached, params = mod.clone(), {}
    for var, func in mod.functions_items():
        if "params" in func.attrs:
            params[var.name_hint] = list(func.attrs["params"])
            detached[var] = func.without_attr("params")
    return detached, params
