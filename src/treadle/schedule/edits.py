"""The basic edits of a function, and the pieces of IR that several primitives build."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from treadle import tir
from treadle.analysis.dependence import variables_in
from treadle.analysis.nest import BlockSite, LoopSite, Nest, Site, is_one
from treadle.analysis.regions import relaxed
from treadle.arith import Facts, Poly
from treadle.dtype import INT32, DataType
from treadle.ir.node import Node
from treadle.ir.traversal import find, rewrite, walk
from treadle.ir.type import PointerType, PrimType
from treadle.tir import Buffer, BufferRegion, PrimExpr, Range, Stmt, Var, op
from treadle.tir.buffer import point
from treadle.tir.stmt import is_no_op, no_op

Edit: TypeAlias = Stmt | Callable[[Any], Stmt] | None
"""What takes a site's place: a statement, nothing, or a function of the site's own statement,
which has had the edits inside it."""


def edited(nest: Nest, edits: Mapping[Site, Edit]) -> tir.PrimFunc:
    """Apply edits, rebuilding only the paths to them. A loop that is left empty goes."""
    touched = {above for site in edits for above in (site, *site.ancestors())}
    results: dict[int, Stmt] = {}
    for site in sorted(touched, key=lambda site: -site.order):
        edit = edits.get(site, _unchanged)
        if callable(edit):
            edit = edit(_with_children(site, results))
        results[id(site.stmt)] = edit or no_op()
    return nest.func.replace(body=_swapped(nest.func.body, results))


def _unchanged(stmt: Stmt) -> Stmt:
    return no_op() if isinstance(stmt, tir.For) and is_no_op(stmt.body) else stmt


def _with_children(site: Site, results: Mapping[int, Stmt]) -> Stmt:
    if not any(id(child.stmt) in results for child in site.children):
        return site.stmt
    if isinstance(site, LoopSite):
        return site.stmt.replace(body=_swapped(site.stmt.body, results))
    assert isinstance(site, BlockSite)
    init = site.block.init and _swapped(site.block.init, results)
    return changing_block(init=init, body=_swapped(site.block.body, results))(site.stmt)


def _swapped(body: Stmt, results: Mapping[int, Stmt]) -> Stmt:
    def swap(node: Node) -> Node | None:
        is_between = isinstance(node, Stmt) and not isinstance(node, tir.For | tir.BlockRealize)
        return None if is_between else results.get(id(node), node)

    def flatten(node: Node) -> Node | None:
        return tir.sequence(node.seq) if isinstance(node, tir.SeqStmt) else None

    return results.get(id(body)) or rewrite(body, flatten, before=swap)


def changing_block(**fields: Any) -> Callable[[tir.BlockRealize], Stmt]:
    return lambda realize: realize.replace(block=realize.block.replace(**fields))


def allocating(scope: BlockSite, *buffers: Buffer) -> Edit:
    return changing_block(alloc_buffers=[*scope.block.alloc_buffers, *buffers])


def preceded_by(new: Stmt) -> Callable[[Stmt], Stmt]:
    return lambda stmt: tir.sequence([new, _unchanged(stmt)])


def followed_by(new: Stmt) -> Callable[[Stmt], Stmt]:
    return lambda stmt: tir.sequence([_unchanged(stmt), new])


def rebound(
    body: Stmt,
    values: Mapping[Var, PrimExpr],
    tidy: Callable[[PrimExpr], PrimExpr] = lambda value: value,
    guard: PrimExpr | None = None,
) -> Stmt:
    """Put values for loop variables, `tidy` the bindings that change, and guard each statement."""

    def visit(node: Node) -> Node | None:
        if isinstance(node, tir.SeqStmt | tir.For):
            return None
        if not isinstance(node, tir.BlockRealize):
            new = tir.substitute(node, values)
            return (
                tir.IfThenElse(guard, new) if guard is not None and isinstance(new, Stmt) else new
            )
        bindings = [(tir.substitute(old, values), old) for old in node.iter_values]
        predicate = tir.substitute(node.predicate, values)
        is_opaque = not variables_in(node.block).isdisjoint(values)
        return node.replace(
            iter_values=[old if new is old else tidy(new) for new, old in bindings],
            predicate=predicate if guard is None else op.all(predicate, guard),
            block=tir.substitute(node.block, values) if is_opaque else node.block,
        )

    return rewrite(body, before=visit)  # type: ignore[no-any-return]


def nested(loops: Iterable[tuple[Var, PrimExpr]], body: Stmt) -> Stmt:
    """Serial loops from zero, outermost first."""
    for var, extent in reversed(list(loops)):
        body = tir.For.over(var, extent, body)
    return body


def rewrapped(loops: Sequence[tir.For], body: Stmt) -> Stmt:
    """Copies of some loops, outermost first, around another body."""
    return functools.reduce(lambda inner, loop: loop.replace(body=inner), reversed(loops), body)


def condition(slacks: Iterable[Poly], facts: Facts) -> PrimExpr:
    """That no slack is negative, less what the facts imply, with running variables on one side."""
    parts = []
    for slack in dict.fromkeys(map(facts.recombined, slacks)):
        if facts.nonnegative(slack):
            continue
        if slack.value is not None:
            return tir.const(False)
        dtype = widest(slack.variables)
        rising = Poly({m: c for m, c in slack.terms.items() if m and c > 0})
        falling = rising - slack + slack.offset
        deepest = max(slack.terms, key=lambda monomial: (facts.depth(monomial), len(monomial)))
        if slack.terms[deepest] < 0:
            parts.append(facts.expr(falling, dtype) < facts.expr(slack + falling + 1, dtype))
        else:
            parts.append(facts.expr(rising - slack, dtype) <= facts.expr(rising, dtype))
    return op.all(*parts)


def like(
    buffer: Buffer, name: str | None = None, scope: str | None = None, **fields: Any
) -> Buffer:
    """A buffer with memory of its own."""
    pointer = buffer.data.type_annotation
    assert isinstance(pointer, PointerType)
    element = PrimType(fields["dtype"]) if "dtype" in fields else pointer.element_type
    data = Var(name or buffer.name, PointerType(element, scope or buffer.scope()))
    return buffer.replace(data=data, name=data.name, **fields)


def with_buffer(root: Node, old: Buffer, new: Buffer) -> Any:
    """Use another buffer of the same shape, and make the views of it agree with it."""
    values: dict[Any, Any] = {old: new, old.data: new.data}
    for view in find(tir.MatchBufferRegion, root):
        source = values.get(view.source.buffer)
        if source is None:
            continue
        target = view.buffer
        if source.scope() != view.source.buffer.scope():
            target = like(target, scope=source.scope())
        if source.axis_separators != view.source.buffer.axis_separators:
            dropped = len(source.shape) - len(target.shape)
            target = target.replace(
                axis_separators=[max(s - dropped, 0) for s in source.axis_separators]
            )
        values |= {view.buffer: target, view.buffer.data: target.data}
    return tir.substitute(root, values)


def reindexed(
    root: Node,
    old: Buffer,
    new: Buffer,
    move: Callable[[Sequence[PrimExpr]], Sequence[PrimExpr]],
    facts: Facts,
) -> Any:
    """Use another buffer, in which `move` finds each element. `facts` hold throughout `root`."""

    def moved(indices: Sequence[PrimExpr], known: Facts) -> list[PrimExpr]:
        kept = set(map(id, indices))
        return [i if id(i) in kept else known.simplify(i) for i in move(indices)]

    def visit(node: Node) -> Node | None:
        if isinstance(node, tir.BufferLoad | tir.BufferStore) and node.buffer is old:
            return node.replace(buffer=new, indices=moved(node.indices, facts))
        if not (isinstance(node, BufferRegion) and node.buffer is old):
            return None
        known, offsets, indices = facts.copy(), {}, []
        for axis in node.region:
            indices.append(axis.min)
            if not is_one(axis.extent):
                offset = Var("offset", axis.extent.dtype)
                offsets[offset] = Range(axis.extent)
                known.bind(offset, offsets[offset])
                indices[-1] += offset
        return relaxed(BufferRegion(new, list(map(point, moved(indices, known)))), offsets, known)

    return rewrite(root, visit)


def widest(values: Iterable[PrimExpr]) -> DataType:
    return max((value.dtype for value in values), key=lambda dtype: dtype.bits, default=INT32)


def innermost_block(nest: Stmt) -> tir.Block:
    while isinstance(nest, tir.For):
        nest = nest.body
    assert isinstance(nest, tir.BlockRealize)
    return nest.block


def with_fresh_variables(body: Stmt) -> Stmt:
    """A copy that can stand beside the original, since it defines no variable that that does."""
    defined: list[Var] = []
    for node in walk(body):
        if isinstance(node, tir.For):
            defined.append(node.loop_var)
        elif isinstance(node, tir.IterVar | tir.LetStmt | tir.Let):
            defined.append(node.var)
        elif isinstance(node, tir.Allocate | tir.AllocateConst):
            defined.append(node.buffer_var)
        elif isinstance(node, tir.Block):
            defined += [buffer.data for buffer in node.alloc_buffers]
        elif isinstance(node, tir.MatchBufferRegion):
            fields = node.buffer.data, node.buffer.elem_offset, *node.buffer.strides
            defined += [part for part in fields if isinstance(part, Var)]
    return tir.substitute(body, {var: var.renamed() for var in defined})  # type: ignore[no-any-return]


def site_of(nest: Nest, block: tir.Block) -> BlockSite:
    return next(site for site in nest.blocks if site.block is block)
