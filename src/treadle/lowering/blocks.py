"""Replaces each block by what it means: a guard, a conditional `init`, allocations and a body."""

from __future__ import annotations

from treadle import tir
from treadle.arith.facts import reads_state
from treadle.errors import BadValueError
from treadle.lowering.addresses import span_of
from treadle.lowering.loops import trip_count
from treadle.lowering.statements import guarded, rewrite_statements, walk_statements
from treadle.tir import Block, BlockRealize, Buffer, IntImm, IterVar, PrimExpr, Stmt, Var, op
from treadle.tir.stmt import no_op


def lower_inits(body: Stmt) -> Stmt:
    """An `init` becomes a branch, taken where every reduction variable is at its start.

    A reduction over an empty loop is started all the same.
    """
    if not _has_init(body):
        return body
    return rewrite_statements(rewrite_statements(body, _started_if_empty), _init_as_branch)


def _has_init(body: Stmt) -> bool:
    return any(isinstance(stmt, Block) and stmt.init is not None for stmt in walk_statements(body))


def _init_as_branch(block: Stmt) -> Stmt | None:
    if not isinstance(block, Block) or block.init is None:
        return None
    reductions = [v for v in block.iter_vars if v.iter_type == IterVar.CommReduce]
    at_start = op.all(*(op.equal(v.var, v.domain.min) for v in reductions))
    return block.replace(init=None, body=tir.sequence([guarded(at_start, block.init), block.body]))


def _started_if_empty(loop: Stmt) -> Stmt | None:
    if not isinstance(loop, tir.For):
        return None
    var, is_empty = loop.loop_var, trip_count(loop) <= 0
    if isinstance(is_empty, IntImm) and not is_empty:
        return None

    def init_alone(stmt: Stmt) -> Stmt | None:
        match stmt:
            case tir.For() | tir.SeqStmt():
                return None
            case tir.IfThenElse(condition=test) if not (_mentions(test, var) or reads_state(test)):
                return None
            case BlockRealize(block=block) if block.init is not None:
                bindings = zip(block.iter_vars, stmt.iter_values, strict=True)
                kinds = {v.iter_type for v, value in bindings if _mentions(value, var)}
                if kinds == {IterVar.CommReduce}:
                    kept = [c for c in op.conjuncts(stmt.predicate) if not _mentions(c, var)]
                    return stmt.replace(predicate=op.all(*kept), block=block.replace(body=no_op()))
        return no_op()

    inits = rewrite_statements(loop.body, before=init_alone)
    if not _has_init(inits):
        return None
    return tir.sequence([guarded(is_empty, tir.substitute(inits, {var: loop.min})), loop])


def _mentions(expr: PrimExpr, var: Var) -> bool:
    return var in set(tir.variables(expr))


def make_blocks_opaque(body: Stmt) -> Stmt:
    """Each block's iteration variables are replaced by the values that are bound to them."""
    return rewrite_statements(body, _opaque)


def _opaque(realize: Stmt) -> Stmt | None:
    if not isinstance(realize, BlockRealize) or not realize.iter_values:
        return None
    block, pairs = realize.block, zip(realize.block.iter_vars, realize.iter_values, strict=True)
    values = {v.var: value.astype(v.dtype) for v, value in pairs}
    for var in values.keys() & tir.variables(realize.predicate):
        raise BadValueError(
            f"the predicate of {block.name_hint!r} uses {var.name}, which only the block defines"
        )
    # A value that is read from memory is read once: the block may overwrite it.
    loaded = {var: values.pop(var) for var in list(values) if reads_state(values[var])}
    block = tir.substitute(block.replace(iter_vars=()), values)
    if not loaded:
        return BlockRealize((), realize.predicate, block)
    body: Stmt = BlockRealize((), tir.const(True), block)
    for var, value in loaded.items():
        body = tir.LetStmt(var, value, body)
    return guarded(realize.predicate, body)


def remove_blocks(body: Stmt) -> Stmt:
    """What is left of a block becomes a branch around its allocations and its body."""
    return rewrite_statements(body, _unwrapped)


def _unwrapped(realize: Stmt) -> Stmt | None:
    if not isinstance(realize, BlockRealize):
        return None
    body = realize.block.body
    for buffer in reversed(realize.block.alloc_buffers):
        body = allocating(buffer, body)
    return guarded(realize.predicate, body)


def allocating(buffer: Buffer, body: Stmt) -> Stmt:
    is_dense = not buffer.strides and buffer.elem_offset == 0
    extents = buffer.shape if is_dense else [span_of(buffer)]
    declared = tir.DeclBuffer(buffer, body)
    return tir.Allocate(buffer.data, buffer.dtype, extents, tir.const(True), declared)
