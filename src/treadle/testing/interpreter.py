"""A slow, strict interpreter of TensorIR with blocks, against which to test transformations.

It refuses an index out of bounds, a block outside its domain, and a race in a parallel or
vectorised loop. Scratch memory starts as NaN. As in compiled code, a buffer that is used only
inside a loop is a new one in each iteration.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from treadle import tir
from treadle.analysis.nest import LoopSite, Nest
from treadle.errors import CheckError, UnsupportedError
from treadle.ir.expr import Op
from treadle.ir.traversal import find
from treadle.lowering.views import remove_views
from treadle.tir import Buffer, ForKind, IterVar, PrimExpr, Stmt, Var, builtin
from treadle.tir.dots import without_dots
from treadle.tir.stmt import no_op

_Value = Callable[[], Any]
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    tir.Add: operator.add,
    tir.Sub: operator.sub,
    tir.Mul: operator.mul,
    tir.FloorDiv: operator.floordiv,
    tir.FloorMod: operator.mod,
    tir.Min: lambda a, b: a if a <= b or a != a else b,
    tir.Max: lambda a, b: a if a >= b or a != a else b,
}
_SHIFTS = {"tir.shift_left": operator.lshift, "tir.shift_right": operator.rshift}


def interpret(func: tir.PrimFunc, *arrays: np.ndarray[Any, Any]) -> None:
    """Run a function on NumPy arrays, in Python's own floats and integers."""
    func = func.with_body(without_dots(remove_views(func.body)))
    machine = _Machine(func)
    buffers = [func.buffer_map[param] for param in func.params]
    for buffer, array in zip(buffers, arrays, strict=True):
        sizes = zip(buffer.shape, array.shape, strict=True)
        machine.values.update((size, n) for size, n in sizes if isinstance(size, Var))
        machine.shapes[buffer] = array.shape
        machine.memory[buffer] = dict(
            zip(np.ndindex(array.shape), array.ravel().tolist(), strict=True)
        )
    machine.statement(func.body)()
    for buffer, array in zip(buffers, arrays, strict=True):
        array[...] = np.reshape(list(machine.memory[buffer].values()), array.shape)


class _Machine:
    """Turns each node into a closure, once."""

    def __init__(self, func: tir.PrimFunc) -> None:
        self.values: dict[Var, Any] = {}
        self.shapes: dict[Buffer, Sequence[int]] = {}
        self.memory: dict[Buffer, dict[tuple[int, ...], Any]] = {}
        self.races: list[tuple[Var, dict[Any, tuple[set[int], set[int]]]]] = []
        """For each concurrent loop under way, the iterations that read and wrote each element."""
        self.owned: dict[Var, list[Buffer]] = defaultdict(list)
        for scope in Nest(func).blocks:
            for buffer in scope.block.alloc_buffers:
                users = [site for site, _ in scope.accesses(buffer)]
                if any(_goes_round(block, buffer) for block in find(tir.Block, scope.stmt)):
                    continue
                for loop in (site for site in scope.descendants if isinstance(site, LoopSite)):
                    if (
                        users
                        and all(map(loop.encloses, users))
                        and loop not in users[0].reduction_loops
                    ):
                        self.owned[loop.var].append(buffer)

    def element(self, node: tir.BufferLoad | tir.BufferStore) -> Callable[[], tuple[int, ...]]:
        buffer, indices = node.buffer, list(map(self.expression, node.indices))
        writes = isinstance(node, tir.BufferStore)

        def locate() -> tuple[int, ...]:
            at = tuple([index() for index in indices])
            if not all(0 <= i < n for i, n in zip(at, self.shapes[buffer], strict=True)):
                raise CheckError(f"{buffer.name}{list(at)} is outside {self.shapes[buffer]}")
            for var, log in self.races:
                readers, writers = log[buffer, at]
                (writers if writes else readers).add(self.values[var])
                if writers and len(readers | writers) > 1 and buffer not in self.owned[var]:
                    raise CheckError(f"iterations of {var.name} race on {buffer.name}{list(at)}")
            return at

        return locate

    def expression(self, node: PrimExpr) -> _Value:
        values, memory = self.values, self.memory
        if isinstance(node, tir.IntImm | tir.FloatImm):
            return lambda: node.value
        if isinstance(node, Var):
            return lambda: values[node]
        if isinstance(node, tir.BufferLoad):
            locate = self.element(node)
            return lambda: memory[node.buffer].get(locate(), math.nan)
        parts = [self.expression(part) for part in node.children() if isinstance(part, PrimExpr)]
        if isinstance(node, tir.Select) or builtin.is_call(node, builtin.IF_THEN_ELSE):
            return lambda: parts[1]() if parts[0]() else parts[2]()
        if isinstance(node, tir.And | tir.Or):
            settle = all if isinstance(node, tir.And) else any
            return lambda: settle(part() for part in parts)
        apply = _function(node)
        if len(parts) == 2:
            a, b = parts
            return lambda: apply(a(), b())
        return lambda: apply(*(part() for part in parts))

    def statement(self, node: Stmt) -> _Value:
        match node:
            case tir.For():
                return self.loop(node)
            case tir.BlockRealize():
                return self.block(node)
            case tir.SeqStmt():
                parts = list(map(self.statement, node.seq))
                return lambda: [part() for part in parts]
            case tir.BufferStore():
                value, locate = self.expression(node.value), self.element(node)
                return lambda: self.memory[node.buffer].__setitem__(locate(), value())
            case tir.LetStmt():
                return partial(
                    self.let, node.var, self.expression(node.value), self.statement(node.body)
                )
            case tir.IfThenElse():
                condition = self.expression(node.condition)
                cases = [
                    self.statement(case or no_op()) for case in (node.else_case, node.then_case)
                ]
                return lambda: cases[bool(condition())]()
            case tir.Evaluate():
                return self.expression(node.value)
        raise UnsupportedError(f"the interpreter does not run a {type(node).__name__}")

    def let(self, var: Var, value: _Value, body: _Value) -> None:
        self.values[var] = value()
        body()

    def loop(self, node: tir.For) -> _Value:
        start, extent = self.expression(node.min), self.expression(node.extent)
        var, body = node.loop_var, self.statement(node.body)
        is_concurrent = node.kind in (ForKind.PARALLEL, ForKind.VECTORIZED)

        def run() -> None:
            outer = len(self.races)
            if is_concurrent:
                self.races.append((var, defaultdict(lambda: (set(), set()))))
            for self.values[var] in range(start(), start() + extent()):
                for buffer in self.owned[var]:
                    self.memory[buffer] = {}
                body()
            del self.races[outer:]

        return run

    def block(self, node: tir.BlockRealize) -> _Value:
        block, predicate = node.block, self.expression(node.predicate)
        axes = [
            (axis, [self.expression(e) for e in (value, axis.domain.min, axis.domain.extent)])
            for axis, value in zip(block.iter_vars, node.iter_values, strict=True)
        ]
        init, body = self.statement(block.init or no_op()), self.statement(block.body)

        def run() -> None:
            if not predicate():
                return
            is_first = True
            for axis, (value, first, extent) in axes:
                self.values[axis.var] = position = value()
                if not 0 <= position - first() < extent():
                    raise CheckError(
                        f"{axis.var.name} = {position} in {block.name_hint!r} is outside its domain"
                    )
                is_first &= axis.iter_type != IterVar.CommReduce or position == first()
            for buffer in block.alloc_buffers:
                self.shapes[buffer] = [self.expression(size)() for size in buffer.shape]
                self.memory[buffer] = {}
                for var, _ in self.races:
                    self.owned[var] += [buffer] * (buffer not in self.owned[var])
            if is_first:
                init()
            body()

        return run


def _goes_round(block: tir.Block, buffer: Buffer) -> bool:
    """Whether a block writes a ring, whose values last from one iteration to the next."""
    written = [region for region in block.writes if region.buffer is buffer]
    turning = set(tir.variables(*find(tir.FloorMod, *written)))
    return any(a.iter_type == IterVar.Opaque and a.var in turning for a in block.iter_vars)


def _function(node: PrimExpr) -> Callable[..., Any]:
    """What a node does with the values of its operands."""
    match node:
        case tir.CmpExpr():
            return node.holds
        case tir.Not():
            return operator.not_
        case tir.Cast() if node.dtype.is_int and node.value.dtype.is_int:
            return lambda value: int(tir.op.wrapped(int(value), node.dtype))  # type: ignore[call-overload]
        case tir.Cast():
            return float if node.dtype.is_float else int
        case tir.Div() if node.dtype.is_float:
            return np.divide
        case tir.Call(op=tir.builtin.WRAPPING):
            return lambda value: int(tir.op.wrapped(value, node.dtype))  # type: ignore[call-overload]
        case tir.Call(op=Op(name=name)) if name in _SHIFTS:
            return _SHIFTS[name]
        case tir.Call(op=Op(name=name)) if hasattr(np, name.removeprefix("tir.")):
            return getattr(np, name.removeprefix("tir."))  # type: ignore[no-any-return]
    if type(node) not in _OPERATORS:
        raise UnsupportedError(f"the interpreter does not evaluate {node}")
    return _OPERATORS[type(node)]
