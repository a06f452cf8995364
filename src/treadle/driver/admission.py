"""Turns away a module that is beyond the limits, before any pass has worked on it."""

from __future__ import annotations

from treadle import relax, tir
from treadle.ir import limits
from treadle.ir.module import IRModule
from treadle.ir.traversal import postorder

_NESTS = relax.If, relax.Function


def check_limits(mod: IRModule) -> None:
    bindings = 0
    for var, func in mod.functions.items():
        what = f"the function {var.name_hint!r}"
        is_kernel = isinstance(func, tir.PrimFunc)
        nests, limit = (tir.For, limits.LOOP_NESTING) if is_kernel else (_NESTS, limits.NESTING)
        depths: dict[int, int] = {}
        for part in postorder(func):
            inner = () if part.is_atom else part.children()
            below = max([depths.get(id(child), 0) for child in inner], default=0)
            if depth := below + isinstance(part, nests):
                depths[id(part)] = depth
            bindings += isinstance(part, relax.Binding)
            info = part.var.struct_info_ if isinstance(part, relax.Binding) else part
            if isinstance(info, relax.TensorStructInfo):
                limits.RANK.check(info.ndim, f"a tensor in {what}")
            elif isinstance(info, tir.Buffer):
                limits.RANK.check(len(info.shape), f"the buffer {info.name!r} in {what}")
        limit.check(depths.get(id(func), 0), what)
    limits.NODES.check(bindings, "the module")
