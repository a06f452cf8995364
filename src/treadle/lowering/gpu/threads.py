"""Loops that run on a GPU's threads. The outermost is a *launch*, and the rest is the host's."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from treadle import tir
from treadle.arith import Facts
from treadle.errors import BadValueError
from treadle.ir.traversal import Steps, trampoline
from treadle.lowering.gpu.intrinsics import is_barrier
from treadle.lowering.jumps import remove_jumps
from treadle.lowering.statements import guarded, rewrite_statements, walk_statements, with_parts
from treadle.tir import For, ForKind, IterVar, PrimExpr, Stmt, Var, op

BLOCK, THREAD, VIRTUAL = "blockIdx", "threadIdx", "vthread"
AXES = tuple(f"{level}.{axis}" for level in (BLOCK, THREAD) for axis in "xyz")
_LAUNCH_KEYS = "thread_extent", "virtual_thread"

LOCAL, SHARED = "local", "shared"
PER_BLOCK = "global.block"
"""The scope of what a block's threads share, but is too large for shared memory."""


def tag_of(stmt: Stmt) -> str:
    """The axis that a loop is bound to, such as "threadIdx.x", or else nothing."""
    thread = stmt.thread_binding if isinstance(stmt, For) else None
    return "" if thread is None else thread.thread_tag


def is_launch(stmt: Stmt) -> bool:
    """Whether a statement starts threads, as a bound loop or as `T.launch_thread`."""
    return bool(tag_of(stmt)) or (isinstance(stmt, tir.AttrStmt) and stmt.attr_key in _LAUNCH_KEYS)


def has_launch(body: Stmt) -> bool:
    return any(map(is_launch, walk_statements(body)))


def is_in_block(stmt: Stmt) -> bool:
    """Whether this is a loop over the threads of one block, real or virtual."""
    return tag_of(stmt).startswith((THREAD, VIRTUAL))


def scope_of(pointer: Var) -> str:
    scope = getattr(pointer.type_annotation, "storage_scope", "") or "global"
    return SHARED if scope == "shared.dyn" else scope


def bound_loop(var: Var, extent: PrimExpr, tag: str, body: Stmt) -> For:
    thread = IterVar(None, var.renamed(tag), IterVar.ThreadIndex, tag)
    return For(var, tir.const(0, var.dtype), extent, ForKind.THREAD_BINDING, body, thread)


def rewrite_launches(body: Stmt, change: Callable[[For], Stmt]) -> Stmt:
    return rewrite_statements(body, before=lambda stmt: change(stmt) if tag_of(stmt) else None)  # type: ignore[arg-type]


def threads_as_loops(body: Stmt) -> Stmt:
    """`T.launch_thread` becomes a bound loop, and a thread's `return` leaves only its own work."""

    def change(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, tir.AttrStmt) and stmt.attr_key in _LAUNCH_KEYS:
            var, tag = stmt.node.var, stmt.node.thread_tag
            tag = VIRTUAL if stmt.attr_key == "virtual_thread" else tag
            stmt = bound_loop(var, stmt.value.astype(var.dtype), tag, stmt.body)
        if isinstance(stmt, For) and stmt.kind == ForKind.VECTORIZED and has_launch(stmt):
            return stmt.replace(kind=ForKind.SERIAL)  # lanes cannot wait for each other
        if not (isinstance(stmt, For) and (tag := tag_of(stmt))):
            return None
        if tag not in AXES and not tag.startswith(VIRTUAL):
            raise BadValueError(
                f"a GPU has no axis {tag!r}; it has {', '.join(AXES)} and {VIRTUAL}"
            )
        for inner in walk_statements(stmt.body) if tag in AXES else ():
            if tag_of(inner) == tag and stmt.loop_var in set(tir.variables(inner)):
                raise BadValueError(
                    f"a loop that is bound to {tag} uses {stmt.loop_var.name}, which is bound to "
                    f"{tag} too: bind the two to different axes"
                )
        return stmt.replace(body=remove_jumps(stmt.body))

    return rewrite_statements(body, change)


def unify_threads(body: Stmt) -> Stmt:
    """Give each launch one loop for each axis, outermost, and as long as the longest that it had.

    A shorter loop becomes a guard. A loop inside another of its axis is run by the same threads.
    What lies outside every loop of an axis is done once, by that axis's first thread.
    """
    return rewrite_launches(body, _unified)


def _unified(launch: For) -> Stmt:
    facts = Facts()
    loops = [s for s in walk_statements(launch) if isinstance(s, For) and tag_of(s) in AXES]
    extents: dict[str, PrimExpr] = {}
    for loop in loops:
        longest = op.maximum(extents.get(tag_of(loop), loop.extent), loop.extent)
        extents[tag_of(loop)] = facts.simplify(longest)
    indices = {tag: Var(tag, extent.dtype) for tag, extent in extents.items()}

    def visit(stmt: Stmt, around: Mapping[str, For]) -> Steps[Stmt]:
        if isinstance(stmt, For) and (tag := tag_of(stmt)) in AXES:
            if tag in around and not facts.prove(stmt.extent <= around[tag].extent):
                raise BadValueError(
                    f"the loop {stmt.loop_var.name} is bound to {tag}, inside a shorter loop that "
                    "is too: give the two one extent"
                )
            inner: Stmt = yield visit(stmt.body, {**around, tag: stmt})
            is_longest = facts.equal(stmt.extent, extents[tag])
            return inner if is_longest else guarded(indices[tag] < stmt.extent, inner)
        if isinstance(stmt, tir.BufferStore | tir.Evaluate):
            outside = [tag for tag in indices if tag not in around and _is_seen_across(stmt, tag)]
            return guarded(op.all(*(op.equal(indices[tag], 0) for tag in outside)), stmt)
        return (yield from with_parts(stmt, lambda part: visit(part, around)))

    values = {loop.loop_var: indices[tag_of(loop)].astype(loop.loop_var.dtype) for loop in loops}
    result: Stmt = tir.substitute(trampoline(visit(launch, {})), values)
    for tag in sorted(indices, key=lambda tag: (tag.startswith(BLOCK), tag)):
        result = bound_loop(indices[tag], extents[tag], tag, result)
    return result if indices else bound_loop(Var(AXES[0], "int32"), tir.const(1), AXES[0], result)


def _is_seen_across(stmt: tir.BufferStore | tir.Evaluate, tag: str) -> bool:
    """Whether threads that differ along an axis would all see the effect of a statement."""
    if isinstance(stmt, tir.Evaluate):
        return not is_barrier(stmt)
    scope = scope_of(stmt.buffer.data)
    return scope != LOCAL and (tag.startswith(THREAD) or scope not in (SHARED, PER_BLOCK))
