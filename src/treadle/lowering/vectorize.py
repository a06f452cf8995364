"""Turns each vectorised loop into operations on vectors, and its guards into masks.

A loop that holds something with no vector form runs serially, which means the same.
"""

from __future__ import annotations

from treadle import tir
from treadle.arith import Facts, Poly
from treadle.arith.facts import is_index, reads_state
from treadle.dtype import BOOL, INT32
from treadle.ir.expr import Op
from treadle.ir.traversal import find, postorder
from treadle.lowering.checking import with_checks
from treadle.lowering.statements import rewrite_statements
from treadle.tir import For, ForKind, IntImm, PrimExpr, Stmt, Var, builtin, op
from treadle.tir.builtin import ANY_LANE
from treadle.tir.stmt import is_no_op

_MAX_LANES = 1024
_LINEAR = tir.Add, tir.Sub, tir.Mul, tir.Cast


class _NoVectorFormError(Exception):
    pass


def vectorize_loops(body: Stmt) -> Stmt:
    def change(loop: Stmt) -> Stmt | None:
        if not (isinstance(loop, For) and loop.kind == ForKind.VECTORIZED):
            return None
        if isinstance(loop.extent, IntImm) and 1 < loop.extent.value <= _MAX_LANES:
            try:
                return _Vectorizer(loop.loop_var, loop.extent.value).stmt(loop.body, None)
            except _NoVectorFormError:
                pass
        return loop.replace(kind=ForKind.SERIAL)

    return rewrite_statements(body, change)


class _Vectorizer:
    """`mask` is the vector of lanes that are running, or None for all of them."""

    def __init__(self, var: Var, lanes: int) -> None:
        self._var, self._lanes = var, lanes
        self._facts = Facts()
        self._widened: dict[Var, PrimExpr] = {var: self._ramp(tir.const(0, var.dtype), 1)}

    def _ramp(self, base: PrimExpr, stride: tir.ExprLike) -> PrimExpr:
        return tir.Ramp(base, tir.index(stride, base.dtype), tir.const(self._lanes))

    def _wide(self, expr: PrimExpr) -> PrimExpr:
        return tir.Broadcast(expr, tir.const(self._lanes)) if expr.dtype.lanes == 1 else expr

    def _both(self, mask: PrimExpr | None, condition: PrimExpr) -> PrimExpr:
        return condition if mask is None else tir.And(mask, condition)

    def stmt(self, stmt: Stmt, mask: PrimExpr | None) -> Stmt:
        match stmt:
            case tir.BufferStore(predicate=None):
                indices = _along_last([self.expr(position, mask) for position in stmt.indices])
                value = self._wide(self.expr(stmt.value, mask))
                return tir.BufferStore(stmt.buffer, value, indices, mask)
            case tir.Evaluate() if is_no_op(stmt):
                return stmt
            case tir.SeqStmt():
                return tir.sequence(self.stmt(part, mask) for part in stmt.seq)
            case tir.IfThenElse():
                return self._branch(stmt, mask)
            case For() if (extent := self.expr(stmt.extent, mask)).dtype.lanes == 1:
                return stmt.replace(extent=extent, body=self.stmt(stmt.body, mask))
            case tir.LetStmt():
                var, value = self._let(stmt.var, stmt.value, mask)
                return tir.LetStmt(var, value, self.stmt(stmt.body, mask))
        raise _NoVectorFormError

    def _let(self, var: Var, value: PrimExpr, mask: PrimExpr | None) -> tuple[Var, PrimExpr]:
        value = self.expr(value, mask)
        if value.dtype is var.dtype:
            return var, value
        wide = self._widened[var] = Var(var.name, value.dtype)
        return wide, value

    def _split(
        self, condition: PrimExpr, mask: PrimExpr | None
    ) -> tuple[PrimExpr, PrimExpr | None]:
        """The part of a condition that all lanes share, and the part that differs between them."""
        parts = [self.expr(part, mask) for part in op.conjuncts(condition)]
        varying = [part for part in parts if part.dtype.lanes > 1]
        shared = op.all(*(part for part in parts if part.dtype.lanes == 1))
        return shared, op.all(*varying) if varying else None

    def _branch(self, stmt: tir.IfThenElse, mask: PrimExpr | None) -> Stmt:
        shared, varying = self._split(stmt.condition, mask)
        if varying is None:
            otherwise = None if stmt.else_case is None else self.stmt(stmt.else_case, mask)
            return tir.IfThenElse(shared, self.stmt(stmt.then_case, mask), otherwise)
        # The mask is computed once: the statements under it may change what it reads.
        taken = Var("taken", varying.dtype)
        parts: list[Stmt] = [
            tir.IfThenElse(shared, self.stmt(stmt.then_case, self._both(mask, taken)))
        ]
        if stmt.else_case is not None:
            if op.conjuncts(shared):
                raise _NoVectorFormError
            parts.append(self.stmt(stmt.else_case, self._both(mask, tir.Not(taken))))
        return tir.LetStmt(taken, varying, tir.sequence(parts))

    def expr(self, root: PrimExpr, mask: PrimExpr | None) -> PrimExpr:
        """The value in each lane; a scalar if they all have the same."""
        done: dict[int, PrimExpr] = {}

        def enter(node: PrimExpr) -> bool:
            if (special := self._as_a_whole(node, mask)) is not None:
                done[id(node)] = special
            return special is None

        for node in postorder(root, enter):
            if isinstance(node, PrimExpr) and id(node) not in done:
                if node.dtype.lanes > 1:
                    raise _NoVectorFormError
                done[id(node)] = self._from_operands(node, done, mask)
        return done[id(root)]

    def _from_operands(
        self, node: PrimExpr, done: dict[int, PrimExpr], mask: PrimExpr | None
    ) -> PrimExpr:
        if isinstance(node, Var):
            return self._widened.get(node, node)
        if isinstance(node, tir.Call) and not builtin.is_pure(node):
            raise _NoVectorFormError
        operands = [done[id(child)] for child in node.children() if isinstance(child, PrimExpr)]
        if all(operand.dtype.lanes == 1 for operand in operands):
            same = node.map_children(lambda child: done.get(id(child), child))
            risky = isinstance(node, tir.BufferLoad) or builtin.is_call(node, builtin.CHECKED_INDEX)
            if risky and mask is not None:  # it must not run when no lane does
                running = tir.Call(BOOL, ANY_LANE, [mask])
                return op.if_then_else(running, same, tir.const(0, node.dtype))
            return same
        dtype = node.dtype.with_lanes(self._lanes)
        match node:
            case tir.BufferLoad(predicate=None):
                return tir.BufferLoad(node.buffer, _along_last(operands), mask)
            case tir.Call(op=builtin.BOUNDED):
                return with_checks(self._wide(operands[0]), operands[1:])
            case tir.Cast():
                return tir.Cast(dtype, operands[0])
            case tir.Call(op=Op() as intrinsic) if intrinsic.get_attr("TVectorizable"):
                return tir.Call(dtype, intrinsic, list(map(self._wide, operands)))
            case tir.BinaryOpExpr() | tir.Not() | tir.Select():
                return node.map_children(lambda child: self._wide(done[id(child)]))
        raise _NoVectorFormError

    def _as_a_whole(self, node: PrimExpr, mask: PrimExpr | None) -> PrimExpr | None:
        """The nodes that are not simply their operation on their operands' lanes."""
        if isinstance(node, tir.Call) and node.op is builtin.IF_THEN_ELSE:
            return self._choice(*node.args, mask)  # type: ignore[call-arg]
        if isinstance(node, tir.BufferLoad) and mask is None:
            return self._spread(node)
        if isinstance(node, tir.Let):
            return tir.Let(*self._let(node.var, node.value, mask), self.expr(node.body, mask))
        if (
            isinstance(node, tir.LT)
            and not reads_state(node)
            and (line := self._line(tir.Sub(node.b, node.a)))
            and line[1] == -1
        ):
            # `lane < count`, in the narrow integers that a mask is best made from
            count = op.maximum(op.minimum(self._facts.expr(line[0]), self._lanes), 0)
            return tir.LT(self._ramp(tir.const(0), 1), self._wide(count.astype(INT32)))
        if isinstance(node, _LINEAR) and (line := self._line(node)):
            if line[1].value is None and reads_state(node):
                return None
            # The base is the index as written, whose order of terms suits hoisting.
            base = (
                self.expr(_without(node, self._var), mask)
                if reads_state(node)
                else _without(node, self._var)
            )
            return base if line[1] == 0 else self._ramp(base, self._facts.expr(line[1], node.dtype))
        return None

    def _spread(self, load: tir.BufferLoad) -> PrimExpr | None:
        """Packed integers, as in `words[k // 8]`, are loaded as a run and need no gather."""
        *others, index = load.indices
        if others or not load.dtype.is_int or load.predicate is not None or reads_state(index):
            return None
        if self._widened.keys() & tir.variables(index) != {self._var} or not is_index(index):
            return None
        divisions = [*find(tir.FloorDiv, index), *find(tir.FloorMod, index)]
        if self._var not in set(tir.variables(*divisions)) or load.dtype.lanes > 1:
            return None
        lanes = (tir.const(lane, self._var.dtype) for lane in range(self._lanes))
        places = [self._facts.poly(tir.substitute(index, {self._var: lane})) for lane in lanes]
        picks = [(place - places[0]).value for place in places]
        count = len(set(picks))
        if count < 2 or set(picks) != set(range(count)):
            return None
        run = tir.Ramp(_without(index, self._var), tir.const(1, index.dtype), tir.const(count))
        return tir.Shuffle([load.buffer[run]], list(map(tir.const, picks)))

    def _line(self, expr: PrimExpr) -> tuple[Poly, Poly] | None:
        """For an index that is `base + lane * stride`, give the base and the stride."""
        if not is_index(expr) or self._widened.keys() & tir.variables(expr) != {self._var}:
            return None
        # Such a load may cancel out of the polynomial, as in `A[i] // A[i]`, and yet matter.
        if self._var in set(tir.variables(*find(tir.BufferLoad, expr))):
            return None
        poly, lane = self._facts.poly(expr), Poly.of(self._var).atom
        assert lane is not None
        stride, base = poly.split(lane)
        return None if self._var in base.variables | stride.variables else (base, stride)

    def _choice(
        self, condition: PrimExpr, a: PrimExpr, b: PrimExpr, mask: PrimExpr | None
    ) -> PrimExpr:
        shared, varying = self._split(condition, mask)
        otherwise = self.expr(b, mask)
        if varying is None:
            chosen = self.expr(a, mask)
        else:
            chosen = tir.Select(
                varying,
                self._wide(self.expr(a, self._both(mask, varying))),
                self._wide(self.expr(b, self._both(mask, tir.Not(varying)))),
            )
        return op.if_then_else(shared, chosen, otherwise)


def _along_last(indices: list[PrimExpr]) -> list[PrimExpr]:
    """The indices of a vector access: the last has to be a vector, and no other can be."""
    if [axis for axis, i in enumerate(indices, 1) if i.dtype.lanes > 1] != [len(indices)]:
        raise _NoVectorFormError
    return indices


def _without(expr: PrimExpr, var: Var) -> PrimExpr:
    return tir.substitute(expr, {var: tir.const(0, var.dtype)})  # type: ignore[no-any-return]
