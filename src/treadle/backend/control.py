"""Keeps branches and loops inside the open stretch, where their shapes allow it.

A loop is a call of a function that calls itself only as its last act. Each construct is simply
tried. If it turns out to need the machine, for a callback or for a shape that differs between two
paths, the regions made for it are dropped, and the caller writes instructions instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from treadle import tir
from treadle.backend.assembly import Assembly
from treadle.backend.code import Code, Computed, Held, Value
from treadle.backend.places import CPU
from treadle.backend.regions import NeedsMachine, Region, allocation
from treadle.backend.sizes import literal
from treadle.backend.values import ShapeValue, Storage, TensorValue, as_word, from_word
from treadle.dtype import HANDLE, INT32, INT64
from treadle.errors import Error
from treadle.ir.expr import GlobalVar
from treadle.ir.span import origin
from treadle.relax import expr as rx
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.subtyping import is_base_of
from treadle.runtime.interrupts import INTERRUPTED, POLL
from treadle.tir import PrimExpr, Stmt, builtin
from treadle.tir.stmt import no_op

Atom: TypeAlias = TensorValue | PrimExpr
"""What a value is made of, once its tuples and shapes are taken apart."""

_GOES_ON = tir.index(0)
"""The first of a loop's words. The others hold what it carries."""


class Reader(Protocol):
    def evaluate(self, expr: rx.Expr) -> Value: ...

    def bind_up_to_tail(self, sequence: rx.SeqExpr) -> rx.Expr: ...

    def bind_parameters(self, func: rx.Function, arguments: Sequence[Value], name: str) -> None: ...


@dataclass(frozen=True, eq=False)
class _Parts:
    """A value taken apart, in the region that has it."""

    region: Region
    value: Value
    atoms: Sequence[Atom]


@dataclass(eq=False)
class _Ends:
    """How the paths through a construct end: with its result, or with the call that repeats it."""

    callee: rx.Expr | None = None
    results: list[_Parts] = field(default_factory=list)
    repeats: list[_Parts] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Carried:
    """An argument of a loop that changes. A tensor goes to and fro between two buffers."""

    word: tir.BufferLoad
    initial: Atom
    buffers: tuple[Storage, Storage] = field(default_factory=lambda: (Storage(), Storage()))

    def current(self, head: Region) -> Atom:
        if isinstance(self.initial, TensorValue):
            address = builtin.reinterpret(HANDLE, self.word)
            return replace(self.initial, storage=head.storage(address=address))
        return head.sizes.define(from_word(self.word, self.initial.dtype))

    def spare(self, current: TensorValue) -> PrimExpr:
        one, other = (as_word(buffer.pointer) for buffer in self.buffers)
        is_taken = tir.EQ(as_word(current.storage.pointer), one)
        return builtin.reinterpret(HANDLE, tir.Select(is_taken, other, one))

    def set(self, value: PrimExpr) -> Stmt:
        return tir.BufferStore(self.word.buffer, as_word(value), self.word.indices)


class Control:
    def __init__(self, reader: Reader, code: Code, assembly: Assembly) -> None:
        self._reader, self._code, self._assembly = reader, code, assembly
        self._entered: list[rx.Expr] = []
        """The functions of the loops that are being read."""

    def natively(self, expr: rx.Expr) -> Value | None:
        """The value of a branch or a loop, if the open stretch can compute it."""
        is_loop = isinstance(expr, rx.Call) and self._assembly.is_recursive(expr.op)
        if not (is_loop or isinstance(expr, rx.If)):
            return None
        if self._code.is_nested:
            return self._construct(expr)
        try:
            with self._code.tentatively():
                return self._construct(expr)
        except (NeedsMachine, Error):  # a fault of the program is found again, and reported then
            self._entered.clear()
            return None

    def _construct(self, expr: rx.Expr) -> Value:
        self._require_cpu(expr)
        self._code.work_on(CPU)
        if isinstance(expr, rx.Call):
            return self._loop(expr)
        assert isinstance(expr, rx.If)
        ends = _Ends()
        arms, statement = self._arms(expr, ends)
        result = self._joined(ends.results, origin(expr.span) or "a branch")
        self._region.nest(arms, statement)
        return result

    @property
    def _region(self) -> Region:
        return self._code.stretch.region

    def _require_cpu(self, *exprs: rx.Expr) -> None:
        """A GPU's host code never reads a tensor, so it cannot decide by one."""
        if not all(self._assembly.places.is_on_cpu(expr.struct_info) for expr in exprs):
            raise NeedsMachine

    # Paths

    def _follow(self, region: Region, sequence: rx.SeqExpr, ends: _Ends) -> None:
        """Read a sequence into a region, to the end of each path through it."""
        with self._code.stretch.inside(region):
            last = self._reader.bind_up_to_tail(sequence)
            if isinstance(last, rx.If):
                arms, statement = self._arms(last, ends)
                self._region.nest(arms, statement)
            elif isinstance(last, rx.Call) and last.op is ends.callee:
                ends.repeats.append(self._parts(list(map(self._reader.evaluate, last.args))))
            else:
                ends.results.append(self._parts(self._reader.evaluate(last)))

    def _arms(self, choice: rx.If, ends: _Ends) -> tuple[list[Region], Callable[..., Stmt]]:
        truth, arms = self._truth(choice.cond), [self._region.inner(), self._region.inner()]
        for arm, sequence in zip(arms, (choice.true_branch, choice.false_branch), strict=True):
            self._follow(arm, sequence, ends)
        return arms, lambda yes, no: tir.IfThenElse(truth, yes, no)

    def _truth(self, condition: rx.Expr) -> PrimExpr:
        self._require_cpu(condition)
        match self._parts(self._reader.evaluate(condition)).atoms:
            case [PrimExpr() as number] if not number.dtype.is_handle:
                return number.astype("bool")
            case [TensorValue(dtype=dtype) as tensor] if dtype.is_bool:
                if all(self._region.sizes.are_equal(n, tir.index(1)) for n in tensor.extents):
                    return tensor.element(tir.index(0))
        raise NeedsMachine

    def _parts(self, value: Value) -> _Parts:
        def leaves(value: Value) -> Value:
            if isinstance(value, Held):
                raise NeedsMachine
            if isinstance(value, list):
                return list(map(leaves, value))
            leaf = self._code.leaf(value)
            if isinstance(leaf, TensorValue):
                self._region.use(leaf.storage)
                atoms.append(leaf)
                return self._code.computed(leaf)
            atoms.extend(leaf.extents if isinstance(leaf, ShapeValue) else [leaf])
            return leaf

        atoms: list[Atom] = []
        return _Parts(self._region, leaves(value), atoms)

    def _rebuilt(self, like: Value, atoms: Iterator[Atom]) -> Value:
        if isinstance(like, list):
            return [self._rebuilt(part, atoms) for part in like]
        if isinstance(like, ShapeValue):
            return ShapeValue([_number(next(atoms)) for _ in like.extents])
        atom = next(atoms)
        return self._code.computed(atom) if isinstance(atom, TensorValue) else atom

    # Results

    def _joined(self, results: Sequence[_Parts], where: str) -> Value:
        """One value for the open region, whichever of these is reached."""
        if not results or any(_form(one.value) != _form(results[0].value) for one in results):
            raise NeedsMachine
        regions = [one.region for one in results]
        columns = list(zip(*(one.atoms for one in results), strict=True))
        # All that can fail comes first, since the open region is not to be left with any of it.
        shared = [self._shared(regions, column) for column in columns]
        for position, (atom, column) in enumerate(zip(shared, columns, strict=True)):
            if isinstance(atom, TensorValue) and not self._is_passed_on(column):
                stretch, what = self._code.stretch, f"the result of {where}"
                shared[position] = result = stretch.allocate(atom.extents, atom.dtype, what)
                for region, tensor in zip(regions, column, strict=True):
                    with stretch.inside(region):
                        stretch.deliver(_tensor(tensor), result.storage.pointer)
        return self._rebuilt(results[0].value, iter(shared))

    def _shared(self, regions: Sequence[Region], column: Sequence[Atom]) -> Atom:
        """The first of a column, in the sizes of the open region. All must agree in those."""
        if not isinstance(first := column[0], TensorValue):
            return self._shared_number(regions, list(map(_number, column)))
        tensors = list(map(_tensor, column))
        if self._assembly.mutates and not all(map(self._is_new, tensors)):
            raise NeedsMachine  # where the result is that very tensor, and sees what is written
        axes = zip(*(tensor.extents for tensor in tensors), strict=True)
        return replace(first, extents=[self._shared_number(regions, axis) for axis in axes])

    def _shared_number(self, regions: Sequence[Region], numbers: Sequence[PrimExpr]) -> PrimExpr:
        sizes, known = self._region.sizes, []
        for region, number in zip(regions, numbers, strict=True):
            if (hoisted := region.sizes.hoisted(number, sizes)) is None:
                raise NeedsMachine
            known.append(hoisted)
        if not all(sizes.are_equal(known[0], other) for other in known[1:]):
            raise NeedsMachine
        return known[0]

    def _is_new(self, tensor: TensorValue) -> bool:
        return tensor.storage.life is not None and not self._region.sees(tensor.storage)

    def _is_passed_on(self, column: Sequence[Atom]) -> bool:
        """Whether every path gives one tensor from outside, which then needs no copy."""
        first, *others = (_tensor(atom).storage for atom in column)
        return self._region.sees(first) and all(other is first for other in others)

    # Loops

    def _loop(self, call: rx.Call) -> Value:
        """Every argument is taken to stay as it is, until a reading of the body shows otherwise."""
        assert isinstance(call.op, GlobalVar)
        func = self._assembly.mod[call.op]
        if call.op in self._entered or self._assembly.mutates or not _keeps_its_word(func):
            raise NeedsMachine
        self._require_cpu(*call.args)
        self._entered.append(call.op)
        func, where = copy_with_new_vars(func), origin(call.span) or call.op.name_hint
        start = self._parts(list(map(self._reader.evaluate, call.args)))
        words = tir.decl_buffer([tir.index(1 + len(start.atoms))], INT64, "loop")
        carried: dict[int, _Carried] = {}
        while True:
            head, ends = self._region.inner(), _Ends(call.op)
            atoms = [
                carried[k].current(head) if k in carried else x for k, x in enumerate(start.atoms)
            ]
            with self._code.stretch.inside(head):
                arguments = self._rebuilt(start.value, iter(atoms))
                assert isinstance(arguments, list)
                for extent in _extents(arguments):
                    message = f"{literal(where)} is given the negative extent %d"
                    head.sizes.require(extent >= 0, message, extent)
                self._reader.bind_parameters(func, arguments, where)
            self._follow(head, func.body, ends)
            changed = {k for one in ends.repeats for k in _changes(one, start.value, atoms)}
            if changed <= carried.keys():
                break
            for k in sorted(changed - carried.keys()):
                carried[k] = _Carried(words[tir.index(1 + k)], start.atoms[k])
        self._entered.pop()
        result = self._joined(ends.results, where)
        for one in ends.repeats:
            self._repeat(one, atoms, carried)
            one.region.steps.append(tir.BufferStore(words, tir.index(1), [_GOES_ON]))
        for each in carried.values():
            if isinstance(each.initial, TensorValue):
                for buffer in each.buffers:
                    self._region.reserve(buffer, each.initial.size)
        self._region.nest([head], lambda body: _while(words, [*carried.values()], body))
        return result

    def _repeat(self, given: _Parts, atoms: Sequence[Atom], carried: dict[int, _Carried]) -> None:
        """End a step by setting the words, which are not read until the next begins."""
        with self._code.stretch.inside(region := given.region):
            for k, each in carried.items():
                old, new = atoms[k], given.atoms[k]
                if not isinstance(old, TensorValue):
                    region.steps.append(each.set(_number(new)))
                elif _tensor(new).storage is not old.storage:
                    self._code.stretch.deliver(_tensor(new), each.spare(old))
                    region.steps.append(each.set(each.spare(old)))


def _keeps_its_word(func: rx.Function) -> bool:
    """Whether a function's result needs no check against its signature."""
    return is_base_of(func.ret_struct_info, func.body.body.struct_info)


def _changes(given: _Parts, like: Value, atoms: Sequence[Atom]) -> Iterator[int]:
    """The positions at which the next step's arguments differ from this one's."""
    if _form(given.value) != _form(like):
        raise NeedsMachine
    are_equal = given.region.sizes.are_equal
    for k, (old, new) in enumerate(zip(atoms, given.atoms, strict=True)):
        if not isinstance(old, TensorValue):
            if not are_equal(old, _number(new)):
                yield k
        elif not all(map(are_equal, old.extents, _tensor(new).extents)):
            raise NeedsMachine
        elif _tensor(new).storage is not old.storage:
            yield k


def _while(words: tir.Buffer, carried: Sequence[_Carried], body: Stmt) -> Stmt:
    is_undisturbed = builtin.call_extern(INT32, POLL) == 0
    step = [
        tir.AssertStmt(is_undisturbed, builtin.formatted(INTERRUPTED), no_op()),
        tir.BufferStore(words, tir.index(0), [_GOES_ON]),
        body,
    ]
    steps = [
        *(
            each.set(x.storage.pointer if isinstance(x := each.initial, TensorValue) else x)
            for each in carried
        ),
        tir.BufferStore(words, tir.index(1), [_GOES_ON]),
        tir.While(words[_GOES_ON] != 0, tir.sequence(step)),
    ]
    return allocation(words.data, INT64, words.shape[0], tir.sequence(steps))


def _form(value: Value) -> object:
    """All of a value that is fixed when code is compiled."""
    match value:
        case list():
            return list(map(_form, value))
        case Computed(tensor):
            return "tensor", tensor.dtype, len(tensor.extents)
        case ShapeValue(extents):
            return "shape", len(extents)
    assert isinstance(value, PrimExpr)
    return value.dtype


def _extents(value: Value) -> Sequence[PrimExpr]:
    if isinstance(value, list):
        return [extent for part in value for extent in _extents(part)]
    return value.extents if isinstance(value, ShapeValue) else ()


def _tensor(atom: Atom) -> TensorValue:
    assert isinstance(atom, TensorValue)
    return atom


def _number(atom: Atom) -> PrimExpr:
    assert isinstance(atom, PrimExpr)
    return atom
