"""Turns the updates of a model's state into writes that touch only the elements that change.

An importer spells `cache[:, :, at] = new` as a copy of a view, scattered into, and then copied
back into a copy of the cache. The first pass makes that one write into a section of the cache. The
second drops the copy that is left, where nothing needs the old elements any more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial

from treadle.ir.transform import FunctionPass, Pass, PassInfo
from treadle.passes.aliases import is_fresh
from treadle.passes.peephole import Graph, Rule, extents, swept
from treadle.passes.views import VIEWS, section_read_by, view, viewed
from treadle.relax.expr import Binding, Call, Expr, Function, MatchCast, ShapeExpr, Tuple, Var
from treadle.relax.functor import Mutator
from treadle.relax.op.builtin import after_writes
from treadle.relax.op.definition import operator_of
from treadle.relax.sections import OverwriteSection, WriteSection
from treadle.relax.state import state_of
from treadle.relax.usage import uses

_WRITE, _SCATTERS = "treadle.write_section", ("index_put", "scatter_elements", "scatter_nd")


def ComposeStateUpdates() -> Pass:
    """Make each scatter or assignment into a view of the state a `write_section` of the state."""

    def compose(func: Function, *_: object) -> Function:
        if not (state := state_of(func)):
            return func
        rules: list[tuple[str, Rule]] = [(_WRITE, _written_back)]
        rules += [(name, partial(_through_views, state)) for name in (_WRITE, *_SCATTERS)]
        rules += [(name, partial(_one_view, state)) for name in VIEWS]
        return swept(func, rules)

    return FunctionPass(Function, compose, PassInfo(1, "ComposeStateUpdates"))


def _versions(graph: Graph, tensor: Expr) -> Iterator[tuple[Expr, Call | None]]:
    """A tensor, and those of which it is an update, newest first; each with its own write."""
    while write := graph.producer(tensor, _WRITE):
        yield tensor, write
        tensor = write.args[0]
    yield tensor, None


def _is_state(state: Collection[Var], graph: Graph, tensor: Expr) -> bool:
    return any(version in state for version, _ in _versions(graph, tensor))


def _through_views(state: Collection[Var], graph: Graph, call: Call) -> Expr | None:
    """A write into a view is that view of a write into the tensor."""
    operator, (source, section) = operator_of(call), viewed(graph.definition, call.args[0])
    if not _is_state(state, graph, source):
        return None
    if isinstance(operator, WriteSection):
        if source is call.args[0] or operator.scatter is not None:
            return None
        written = section.then(operator.section(call.args[1])).write(source, call.args[2])
    elif call.attrs is not None and call.attrs.get("reduction") == "mean":
        return None
    else:
        _, indices, values = call.args
        fields = indices.fields if isinstance(indices, Tuple) else [indices]
        written = section.write(source, values, *fields, scatter=operator)
    return view(graph.bound(written), section)


def _written_back(graph: Graph, call: Call) -> Expr | None:
    """A section of a later version, stored where it came from, when nothing else has changed."""
    operator, (data, bounds, values, *indices) = operator_of(call), call.args
    assert isinstance(operator, WriteSection)
    (later, taken), section = viewed(graph.definition, values), operator.section(bounds)
    for version, write in () if indices else _versions(graph, later):
        if version is data:
            return later if taken.is_same(section) else None
        if write is None or len(extents(later)) != len(extents(data)):
            break
        if not section.contains(write.attrs.section(write.args[1]), extents(data)):  # type: ignore[union-attr]
            break
    return None


def _one_view(state: Collection[Var], graph: Graph, call: Call) -> Expr | None:
    if (last := section_read_by(call)) is None:
        return None
    source, section = viewed(graph.definition, call.args[0])
    if not _is_state(state, graph, source):
        return None
    if (section := section.then(last)).is_same(section.whole(extents(source))):
        return source
    return None if source is call.args[0] else view(source, section)


def UpdateStateInPlace() -> Pass:
    """Overwrite each tensor of the state whose next value is a chain of writes into it."""

    def update(func: Function, *_: object) -> Function:
        # A call that lacks room for a tensor that grows is repeated, so it must change no other.
        entries = state_of(func).values()
        is_open = entries and not any("axis" in entry for entry in entries)
        return _Overwriter(func).updated() if is_open else func

    return FunctionPass(Function, update, PassInfo(1, "UpdateStateInPlace"))


class _Overwriter(Mutator):
    def __init__(self, func: Function) -> None:
        super().__init__()
        self._func = func
        self._bindings = {binding.var: binding for binding in func.body.bindings}
        self._order = {var: position for position, var in enumerate(self._bindings)}
        self._readers: defaultdict[Expr, list[Binding]] = defaultdict(list)
        for binding in self._bindings.values():
            for var in uses(binding):
                self._readers[var].append(binding)
        self._writes: set[Var] = set()
        self._in_place: set[int] = set()
        """The results that need not be returned."""

    def updated(self) -> Function:
        func, state = self._func, state_of(self._func)
        if not isinstance(results := self._value(func.body.body), Tuple):
            return func
        for position, param in enumerate(state, len(results.fields) - len(state)):
            if (chain := self._chain(results.fields[position], param)) is not None:
                self._writes.update(chain)
                self._in_place.add(position)
        return self.visit_function(func) if self._in_place else func

    def _value(self, expr: Expr) -> Expr | None:
        binding = self._bindings.get(expr)  # type: ignore[call-overload]
        return None if binding is None or isinstance(binding, MatchCast) else binding.value

    def _chain(self, result: Expr, param: Var) -> list[Var] | None:
        """The writes that make `result` of `param`, if each is the last to read its operand."""
        chain = []
        while result is not param:
            write = self._value(result)
            if not (isinstance(write, Call) and type(operator_of(write)) is WriteSection):
                return None
            assert isinstance(result, Var)
            readers = [x for x in self._all_readers(write.args[0]) if x is not result]
            if any(self._order[reader] > self._order[result] for reader in readers):
                return None
            if self._all_readers(write.args[0]).count(result) > 1:
                return None  # it also reads the tensor, under another name or the same
            chain.append(result)
            result = write.args[0]
        return chain

    def _all_readers(self, tensor: Expr) -> list[Var]:
        """Those of its aliases too. One that reads it twice comes twice."""
        readers = []
        for binding in self._readers[tensor]:
            readers.append(binding.var)
            readers += [] if is_fresh(binding.value) else self._all_readers(binding.var)
        return readers

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if var in self._writes:
            assert isinstance(value, Call)
            assert value.attrs is not None
            call = OverwriteSection(**dict(value.attrs.items()))(*value.args)
            return call.replace(span=value.span)
        if var is self._func.body.body:
            assert isinstance(value, Tuple)
            return Tuple(
                [
                    after_writes(field, ShapeExpr([])) if position in self._in_place else field
                    for position, field in enumerate(value.fields)
                ]
            )
        return value
