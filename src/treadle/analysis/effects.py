"""Whether a PrimFunc changes anything that its caller can see."""

from __future__ import annotations

from treadle import tir
from treadle.errors import CheckError
from treadle.ir.expr import Op
from treadle.ir.traversal import walk
from treadle.tir import builtin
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


def written_pointers(func: tir.PrimFunc) -> set[tir.Var]:
    """The memory that may be written to: by a store, through a view, or by a call that is given it.

    A block that declares a buffer among its reads, and not its writes, vouches for its calls.
    """
    written: set[tir.Var] = set()
    exposed: set[tir.Var] = set()
    read: set[tir.Var] = set()
    aliases: list[tuple[tir.Var, set[tir.Var]]] = []
    for node in walk(func.body):
        if isinstance(node, tir.BufferStore):
            written.add(node.buffer.data)
        elif isinstance(node, tir.Block):
            written.update(region.buffer.data for region in node.writes)
            read.update(region.buffer.data for region in node.reads)
            aliases += [(v.buffer.data, {v.source.buffer.data}) for v in node.match_buffers]
        elif isinstance(node, tir.LetStmt) and node.var.dtype.is_handle:
            aliases.append((node.var, _pointers_in(node.value)))
        elif isinstance(node, tir.Call) and not builtin.is_pure(node):
            exposed |= set() if node.op is builtin.PREFETCH else _pointers_in(node)
    for alias, sources in reversed(aliases):
        for group in written, exposed:
            group |= sources if alias in group else set()
    return written | (exposed - read)


def _pointers_in(expr: tir.PrimExpr) -> set[tir.Var]:
    pointers = set()
    for part in walk(expr):
        match part:
            case tir.Var() if part.dtype.is_handle:
                pointers.add(part)
            case tir.Call(op=builtin.ADDRESS_OF, args=[tir.BufferLoad(buffer=buffer)]):
                pointers.add(buffer.data)
    return pointers


def is_pure_function(func: tir.PrimFunc) -> bool:
    return first_effect(func) is None


def assert_pure_function(func: tir.PrimFunc) -> None:
    if (effect := first_effect(func)) is not None:
        raise CheckError(f"the function is not pure: {effect}")
