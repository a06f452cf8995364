"""Recognising how a reduction block combines its terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import tir
from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.ir.structural import structural_equal
from treadle.ir.traversal import find, rewrite
from treadle.tir import BufferLoad, BufferStore, PrimExpr, Stmt, Var

_IDENTITIES: dict[type, int | None] = {
    tir.Add: 0,
    tir.Mul: 1,
    tir.Min: None,
    tir.Max: None,
    tir.And: None,
    tir.Or: None,
}
"""What a partial result must start from. With None, to count a start twice does no harm."""


class NoReductionError(BadValueError):
    """In the message, `{0}` stands for the block."""


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise NoReductionError(reason)


@dataclass(frozen=True)
class Reduction:
    """`targets[k] = result[k](targets, terms)` at each point, starting from `starts[k]`."""

    targets: Sequence[BufferLoad]
    starts: Sequence[PrimExpr]
    terms: Sequence[PrimExpr]
    combiner: tir.CommReducer

    @classmethod
    def of(cls, block: tir.Block) -> Reduction:
        stores = _updates(block)
        inits = tir.statements(block.init) if block.init else []
        starts = {s.buffer: s for s in inits if isinstance(s, BufferStore)}
        buffers = [store.buffer for store in stores]
        is_paired = len(inits) == len(starts) == len(buffers) and set(buffers) == set(starts)
        _require(is_paired, "the init of {0} is not one store for each that its body makes")
        for store in (*stores, *starts.values()):
            shapes = [store.indices, store.buffer.shape], [stores[0].indices, buffers[0].shape]
            _require(structural_equal(*shapes), "the results of {0} differ in shape or index")
        targets = [BufferLoad(store.buffer, store.indices) for store in stores]
        values = [starts[buffer].value for buffer in buffers]
        terms = [_term(*each) for each in zip(stores, targets, values, strict=True)]
        lhs, rhs = ([Var(name, t.dtype) for t in targets] for name in ("x", "y"))
        result = [_abstracted(store.value, [*targets, *terms], lhs + rhs) for store in stores]
        is_closed = not find(BufferLoad, *result) and set(tir.variables(*result)) <= {*lhs, *rhs}
        is_fresh = not any(load.buffer in buffers for load in find(BufferLoad, *terms))
        is_constant = not tir.variables(*values) and not find(BufferLoad, *values)
        _require(is_closed and is_fresh and is_constant, _UNKNOWN)
        return cls(targets, values, terms, tir.CommReducer(lhs, rhs, result, values))

    def init(self, targets: Sequence[BufferLoad], values: Sequence[PrimExpr] | None = None) -> Stmt:
        pairs = zip(targets, values or self.starts, strict=True)
        return tir.sequence(BufferStore(t.buffer, value, t.indices) for t, value in pairs)

    def update(self, targets: Sequence[BufferLoad], terms: Sequence[PrimExpr]) -> Stmt:
        """The statement that adds `terms` into `targets`."""
        given = dict(zip([*self.combiner.lhs, *self.combiner.rhs], [*targets, *terms], strict=True))
        values = [tir.substitute(result, given) for result in self.combiner.result]
        if len(values) == 1:
            return self.init(targets, values)
        names = [Var(f"v_{target.buffer.name}", target.dtype) for target in targets]
        body = self.init(targets, names)
        for name, value in zip(names[::-1], values[::-1], strict=True):
            body = tir.LetStmt(name, value, body)
        return body


_UNKNOWN = "{0} is no sum, product, minimum, maximum or choice that starts from its identity"


def _updates(block: tir.Block) -> list[BufferStore]:
    """The stores of a block. Several must first bind their values, so as to act at once."""
    body, bound = block.body, {}
    while isinstance(body, tir.LetStmt):
        bound[body.var], body = body.value, body.body
    parts = tir.statements(body)
    stores = {s.value: s for s in parts if isinstance(s, BufferStore) and s.predicate is None}
    if not bound and len(stores) == len(parts) == 1:
        return list(stores.values())
    is_paired = len(parts) == len(bound) and set(map(id, stores)) == set(map(id, bound))
    _require(is_paired, "the body of {0} is not one store, or one for each value that it binds")
    return [stores[var].replace(value=value) for var, value in bound.items()]


def _term(store: BufferStore, target: BufferLoad, start: PrimExpr) -> PrimExpr:
    """What an update combines with its target."""
    value, operands = store.value, store.value.children()[-2:]
    identity = _IDENTITIES.get(type(value))
    is_neutral = identity is None or getattr(start, "value", None) == identity
    if (type(value) in _IDENTITIES or isinstance(value, tir.Select)) and is_neutral:
        for own, other in operands, operands[::-1]:
            if structural_equal(own, target) and isinstance(other, PrimExpr):
                return other
    raise NoReductionError(_UNKNOWN)


def _abstracted(value: PrimExpr, parts: Sequence[PrimExpr], names: Sequence[Var]) -> PrimExpr:
    def name_of(node: Node) -> Node | None:
        pairs = zip(parts, names, strict=True)
        return next(
            (n for p, n in pairs if type(p) is type(node) and structural_equal(p, node)), None
        )

    return rewrite(value, before=name_of)  # type: ignore[no-any-return]
