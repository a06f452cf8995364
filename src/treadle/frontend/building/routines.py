"""Branches and loops. Each is a call of a private function, so its caller stays one dataflow block.

A loop halves its range until one step is left. So the depth of its calls is logarithmic, and the
rows that its steps give are joined in O(n log n), with no tensor written twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from treadle import relax, tir
from treadle.dtype import BOOL, DataType
from treadle.errors import BadTypeError, UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.values import Value
from treadle.ir.expr import GlobalVar
from treadle.relax import op
from treadle.te.topi.shapes import ONE, ZERO, equal
from treadle.tir import IntImm, PrimExpr

Values: TypeAlias = Sequence[Value]
Body: TypeAlias = Callable[[Builder, Values], Values]


@dataclass(frozen=True)
class _Result:
    """What a caller knows of a result. An extent is None if only the call can tell it."""

    shape: Sequence[PrimExpr | None]
    dtype: DataType

    def joined(self, other: _Result) -> _Result:
        """What is known of a value that is either."""
        if self.dtype != other.dtype:
            raise BadTypeError(f"a value is {self.dtype} on one path, and {other.dtype} on another")
        if len(self.shape) != len(other.shape):
            raise UnsupportedError(
                f"a rank must be fixed, but a value has {len(self.shape)} axes on one path, and "
                f"{len(other.shape)} on another"
            )
        pairs = zip(self.shape, other.shape, strict=True)
        shared = [a if a is not None and b is not None and equal(a, b) else None for a, b in pairs]
        return _Result(shared, self.dtype)


def _numbers(value: Value) -> list[PrimExpr]:
    return [*value.shape, *(() if value.elements is None else value.elements.flat)]


def _is_passed(value: Value) -> bool:
    """Whether a value needs a parameter, rather than being written out again inside."""
    return value.elements is None and not isinstance(value.expr, relax.Constant)


def _with_sizes(values: Values) -> list[Value]:
    """The values, and a last one in which each of their sizes stands alone."""
    return [*values, Value.tracked(tir.variables(*(n for v in values for n in _numbers(v))))]


class _Routine:
    """A private function of values like `patterns`. Their sizes are its first parameter."""

    def __init__(self, caller: Builder, name: str, patterns: Values) -> None:
        self._caller, self._name, self._patterns = caller, name, patterns
        sizes = tir.variables(*(number for value in patterns for number in _numbers(value)))
        self._own: dict[tir.Var, PrimExpr] = {size: size.renamed() for size in sizes}
        self._tensors = {
            position: relax.Var("tensor", relax.TensorStructInfo(self._inner(v.shape), v.dtype))
            for position, v in enumerate(patterns)
            if _is_passed(v)
        }
        own = relax.Var("sizes", relax.ShapeStructInfo(list(self._own.values())))
        self._params = [own, *self._tensors.values()]
        self._var: GlobalVar | None = None
        self._results: Sequence[_Result] = ()

    def _inner(self, numbers: Sequence[PrimExpr]) -> list[PrimExpr]:
        return [tir.substitute(number, self._own) for number in numbers]

    def argument(self, position: int) -> Value:
        """A value as the function sees it."""
        pattern = self._patterns[position]
        if pattern.elements is None:
            return Value.of(self._tensors.get(position) or self._caller.expr(pattern))
        elements = np.array(self._inner(list(pattern.elements.flat)), object)
        return Value.tracked(elements.reshape(pattern.elements.shape), pattern.dtype)

    def trace(self, body: Body) -> tuple[relax.SeqExpr, Values]:
        """One path through the function, and the values that it gives."""
        blocks = self._caller.blocks
        blocks.begin_scope(self._params)
        blocks.begin_block(dataflow=True)
        b = Builder(blocks, self._caller.span)
        values = body(b, [self.argument(position) for position in range(len(self._patterns))])
        output = blocks.emit_output(relax.Tuple([b.expr(value) for value in values]))
        block = blocks.end_block()
        blocks.end_scope()
        return blocks.sequence([block], output), values

    def seen(self, value: Value, hidden: Sequence[PrimExpr] = ()) -> _Result:
        """A value of the function, in the sizes of the patterns that are not `hidden`."""
        unseen = set(hidden)
        outer = {own: size for size, own in self._own.items() if size not in unseen}
        shape = [
            tir.substitute(extent, outer) if set(tir.variables(extent)) <= outer.keys() else None
            for extent in value.shape
        ]
        return _Result(shape, value.dtype)

    def declare(self, results: Sequence[_Result]) -> None:
        """Name the function, so that it can be called."""
        self._results = results
        tensors = [relax.TensorStructInfo(None, r.dtype, None, len(r.shape)) for r in results]
        self._returned = relax.TupleStructInfo(tensors)
        signature = relax.FuncStructInfo([p.struct_info for p in self._params], self._returned)
        name = self._caller.blocks.get_unique_name(self._name)
        self._var = GlobalVar(name).set_struct_info(signature)

    def define(self, body: relax.Expr) -> None:
        assert self._var is not None
        function = relax.Function(self._params, body, self._returned, span=self._caller.span)
        self._caller.blocks.update_func(self._var, self._caller.blocks.normalize_function(function))

    def call(self, b: Builder, values: Values) -> list[Value]:
        """Each size of the patterns must stand alone somewhere in them."""
        assert self._var is not None
        sizes: dict[tir.Var, PrimExpr] = {}
        for pattern, value in zip(self._patterns, values, strict=True):
            for formal, actual in zip(_numbers(pattern), _numbers(value), strict=False):
                if isinstance(formal, tir.Var):
                    sizes.setdefault(formal, actual)
        tensors = [b.expr(values[position]) for position in self._tensors]
        given = relax.ShapeExpr([sizes[size] for size in self._own])
        fields = b.fields(b.emit(relax.Call(self._var, [given, *tensors])))
        return [
            b.shaped(field, [n if n is None else tir.substitute(n, sizes) for n in result.shape])
            for field, result in zip(fields, self._results, strict=True)
        ]


def verdict(b: Builder, condition: Value) -> bool | None:
    """The truth of a scalar, if it is the same on every run."""
    if condition.elements is not None:
        truth = b.simplify(condition.elements.item())
        return bool(truth.value) if isinstance(truth, IntImm) else None
    array = b.known(condition)
    return None if array is None else bool(array)


def branch(b: Builder, condition: Value, values: Values, yes: Body, no: Body) -> Values:
    """Apply one of two bodies to `values`, which are all that they may read."""
    if (truth := verdict(b, condition)) is not None:
        return (yes if truth else no)(b, values)
    arguments = _with_sizes([condition, *values])
    routine = _Routine(b, "branch", arguments)
    first, these = routine.trace(lambda inner, given: yes(inner, given[1:-1]))
    second, those = routine.trace(lambda inner, given: no(inner, given[1:-1]))
    pairs = zip(these, those, strict=True)
    routine.declare([routine.seen(this).joined(routine.seen(that)) for this, that in pairs])
    own = routine.argument(0)
    test = b.expr(own) if own.elements is None else relax.PrimValue(own.elements.item())
    routine.define(relax.If(test, first, second))
    return routine.call(b, arguments)


Step: TypeAlias = Callable[[Builder, Value, Values, Values], tuple[Value, Values, Values]]
"""From the iteration's number, the state and the shared values: whether to go on, the new state,
and a row of each output."""


class Loop:
    """A step, compiled once for every iteration. Extents of the state may change as it goes."""

    def __init__(self, b: Builder, state: Values, shared: Values, step: Step) -> None:
        self._b, self._state = b, state
        self._shared = [*shared, _with_sizes([*state, *shared])[-1]]
        self._first, self._count = b.fresh(), b.fresh()
        self._carried = [_Result(value.shape, value.dtype) for value in state]
        while not self._trace(step):
            pass

    def _trace(self, step: Step) -> bool:
        """Try the step on what is assumed of the state. If it breaks that, assume less."""
        b, length = self._b, len(self._state)
        self._patterns = [
            Value([b.fresh() if n is None else n for n in result.shape], result.dtype)
            for result in self._carried
        ]
        steady = set(tir.variables(*_numbers(self._shared[-1])))
        varying = [n for pattern in self._patterns for n in pattern.shape if n not in steady]
        self._step = _Routine(b, "step", [Value.tracked(self._first), *self._inputs])

        def body(inner: Builder, given: Values) -> Values:
            goes_on, state, rows = step(
                inner, given[0], given[1 : 1 + length], given[1 + length : -1]
            )
            self._may_stop = verdict(inner, goes_on) is not True
            return [goes_on, *state, *(inner.reshape(row, [ONE, *row.shape]) for row in rows)]

        code, values = self._step.trace(body)
        results = [self._step.seen(value, [self._first, *varying]) for value in values]
        assumed = self._carried
        self._carried = list(map(_Result.joined, assumed, results[1:]))
        if _unknowns(self._carried) != _unknowns(assumed):
            return False
        self._rows = results[1 + length :]
        self._step.declare([results[0], *self._carried, *self._rows])
        self._step.define(code)
        return True

    @property
    def _inputs(self) -> list[Value]:
        return [*self._patterns, *self._shared]

    def run(self, count: PrimExpr, goes_on: Value) -> Values:
        """The last state, then the stacked rows, after at most `count` steps."""
        b, length = self._b, len(self._state)
        steps = self._steps()
        is_counted = not self._may_stop and verdict(b, goes_on) is True
        starts = b.elementwise(
            op.logical_and, tir.op.logical_and, goes_on, Value.tracked(count > 0, BOOL)
        )

        def some(inner: Builder, given: Values) -> Values:
            return steps.call(inner, [Value.tracked(ZERO), *given])[1:]

        def none(inner: Builder, given: Values) -> Values:
            sizes = dict(zip(_numbers(self._shared[-1])[1:], _numbers(given[-1])[1:], strict=True))
            empty = []
            for row in self._rows:
                shape = [ZERO if n is None else tir.substitute(n, sizes) for n in row.shape[1:]]
                rows = _number(given[0]) if is_counted else ZERO
                empty.append(inner.stretch(inner.scalar(0, row.dtype), [rows, *shape]))
            return [*given[1 : 1 + length], *empty]

        return branch(b, starts, [Value.tracked(count), *self._state, *self._shared], some, none)

    def _steps(self) -> _Routine:
        """The function that takes one step or more. It gives what a step gives."""
        length = len(self._state)
        span = [Value.tracked(self._first), Value.tracked(self._count)]
        steps = _Routine(self._b, "loop", [*span, *self._inputs])
        taken = None if self._may_stop else self._count
        rows = [_Result([taken, *row.shape[1:]], row.dtype) for row in self._rows]
        steps.declare([_Result([], BOOL), *self._carried, *rows])

        def one(b: Builder, given: Values) -> Values:
            return self._step.call(b, [given[0], *given[2:]])

        def halves(b: Builder, given: Values) -> Values:
            first, count = map(_number, given[:2])
            early = steps.call(b, [given[0], Value.tracked(count // 2), *given[2:]])
            rest = [Value.tracked(first + count // 2), Value.tracked(count - count // 2)]
            arguments = [*early, *rest, *given[2 + length :]]
            if not self._may_stop:
                return second_half(b, arguments)
            return branch(b, early[0], arguments, second_half, lambda _, v: v[: len(early)])

        def second_half(b: Builder, given: Values) -> Values:
            state, early = given[1 : 1 + length], given[1 + length : 1 + length + len(rows)]
            first, count, *shared = given[1 + length + len(rows) :]
            late = steps.call(b, [first, count, *state, *shared])
            pairs = zip(early, late[1 + length :], strict=True)
            return [*late[: 1 + length], *(_stacked(b, *pair) for pair in pairs)]

        is_last = relax.PrimValue(_number(steps.argument(1)) == 1)
        steps.define(relax.If(is_last, steps.trace(one)[0], steps.trace(halves)[0]))
        return steps


def _number(value: Value) -> PrimExpr:
    assert value.elements is not None
    number: PrimExpr = value.elements.item()
    return number


def _unknowns(results: Sequence[_Result]) -> int:
    return sum(extent is None for result in results for extent in result.shape)


def _stacked(b: Builder, early: Value, late: Value) -> Value:
    return b.call(op.concat, [early, b.conform(late, [late.shape[0], *early.shape[1:]])], 0)
