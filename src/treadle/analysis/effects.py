"""Whether a PrimFunc changes anything that its caller can see."""

from __future__ import annotations

from treadle import tir
from treadle.errors import CheckError
from treadle.ir.expr import Op
from treadle.ir.traversal import walk
from treadle.tir.builtin import CallEffectKind

_HARMLESS = {*CallEffectKind} - {CallEffectKind.UpdateState}


def first_effect(func: tir.PrimFunc) -> str | None:
    """A store to memory that the function does not own, or a call that may change state."""
    own: set[tir.Var] = set()
    for node in walk(func.body):
        if isinstance(node, tir.Allocate):
            own.add(node.buffer_var)
        elif isinstance(node, tir.Block):
            own.update(buffer.data for buffer in node.alloc_buffers)
            own.update(v.buffer.data for v in node.match_buffers if v.source.buffer.data in own)
        elif isinstance(node, tir.BufferStore) and node.buffer.data not in own:
            return f"it writes to {node.buffer.name}, which it does not allocate"
        elif isinstance(node, tir.Call):
            if not isinstance(node.op, Op):
                return f"it calls the function {node.op.name_hint}"
            if node.op.get_attr("TCallEffectKind") not in _HARMLESS:
                return f"it calls {node.op.name}, which may change state"
    return None


def is_pure_function(func: tir.PrimFunc) -> bool:
    return first_effect(func) is None


def assert_pure_function(func: tir.PrimFunc) -> None:
    if (effect := first_effect(func)) is not None:
        raise CheckError(f"the function is not pure: {effect}")
