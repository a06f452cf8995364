"""Ties some of a model's outputs to its inputs, which makes them its state.

Any pair can be tied, since the runtime then passes each output back. But where the output only
appends to the input, as a decoder's `present` does to its `past`, the tensor is given spare room.
The append becomes a write into that, and both `past` and `present` are sections of it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from treadle import tir
from treadle.arith.facts import same_extents
from treadle.errors import BadKeyError, BadTypeError, BadValueError, UnsupportedError
from treadle.ir.module import IRModule
from treadle.passes.peephole import dtype_of, extents, is_open_to_rules, name_of
from treadle.passes.views import viewed
from treadle.relax import op
from treadle.relax.assertions import assertion
from treadle.relax.expr import (
    Binding,
    BindingBlock,
    Call,
    DataflowBlock,
    Expr,
    Function,
    MatchCast,
    ShapeExpr,
    Tuple,
    Var,
    VarBinding,
)
from treadle.relax.functor import Mutator
from treadle.relax.op.builtin import after_writes
from treadle.relax.op.gathering import IndexPut
from treadle.relax.sections import Section
from treadle.relax.state import STATE, declared
from treadle.relax.struct_info import ShapeStructInfo, TensorStructInfo, TupleStructInfo
from treadle.relax.usage import uses
from treadle.runtime.model import ENTRY
from treadle.runtime.program import NO_ROOM
from treadle.te.topi.shapes import ONE, ZERO, replaced, shown, simplified, without

USUAL_TIES = [
    *(("present*", "past_key_values*"), ("present*", "past*")),
    *((output, "*") for output in ("*N", "*n", "*_out", "*_next", "new_*", "next_*")),
    *(("*_out", "*_in"), ("out_*", "in_*")),
]
"""What `state="auto"` looks for."""
_APPENDED, _POSITIONS = "treadle.appended_cache", 2


def with_state(mod: IRModule, ties: str | Mapping[str, str] | None) -> IRModule:
    """`ties` is "auto", or maps patterns of outputs' names to those of inputs."""
    if ties is None:
        return mod
    func = mod[ENTRY]
    if STATE in func.attrs:
        raise BadValueError("the model has state already, so it takes no `state`")
    tier = _Tier(func)
    tied = mod.clone()
    tied[ENTRY] = tier.tied(_pairs(ties, tier.output_names, tier.input_names))
    return tied


def _pairs(ties: Any, outputs: Sequence[str], inputs: Sequence[str]) -> dict[int, int]:
    """For each input that is tied, in order, the position of its output."""
    is_map = isinstance(ties, Mapping) and all(isinstance(x, str) for x in [*ties, *ties.values()])
    if not (is_map or ties == "auto"):
        raise BadTypeError(f'`state` is "auto", or a dict from outputs to inputs, not {ties!r}')
    listed = f"its outputs are {list(outputs)} and its inputs {list(inputs)}"
    pairs: dict[int, int] = {}
    for source, target in ties.items() if is_map else USUAL_TIES:
        if source.count("*") != target.count("*"):
            raise BadValueError(f"{source!r} and {target!r} must have as many `*` as each other")
        pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))))
        matches = {k: found for k, name in enumerate(outputs) if (found := pattern.fullmatch(name))}
        if is_map and not matches:
            raise BadKeyError(f"the model has no output {source!r}: {listed}")
        for k, found in matches.items():
            name = target.replace("%", "%%").replace("*", "%s") % found.groups()
            if is_map and name not in inputs:
                raise BadKeyError(f"the model has no input {name!r} for {outputs[k]!r}: {listed}")
            if name in inputs and inputs.index(name) not in pairs and k not in pairs.values():
                pairs[inputs.index(name)] = k
            elif is_map:
                raise BadValueError(f"{outputs[k]!r} or {name!r} is tied twice")
    if not pairs:
        raise BadValueError(f"no output of the model is tied to an input: {listed}")
    return dict(sorted(pairs.items()))


class _Tier(Mutator):
    def __init__(self, func: Function) -> None:
        super().__init__()
        self._func = func
        self._values = {binding.var: binding.value for binding in func.body.bindings}
        self._casts = list(filter(_is_tensor_cast, func.body.bindings))
        results = self._values.get(func.body.body)  # type: ignore[call-overload]
        if not isinstance(results, Tuple) or any(
            isinstance(x.struct_info, TupleStructInfo) for x in (*results.fields, *func.params)
        ):
            raise UnsupportedError(
                "`state` needs a model with several outputs, none of them nested"
            )
        self._results = results.fields
        self.input_names = list(func.attrs.get("input_names") or (p.name_hint for p in func.params))
        numbered = (f"output_{k}" if k else "output" for k in range(len(self._results)))
        self.output_names = list(func.attrs.get("output_names") or numbered)
        self._rooms: dict[Var, Var] = {}
        """For each input that grows, the parameter that holds it, with room to spare."""
        self._appends: dict[Var, tuple[Var, int]] = {}
        """For each binding that appends, to which input, and along which axis."""
        self._next: dict[Var, Expr] = {}
        """What the function is to return for each input that is tied."""
        self._written: set[Expr] = set()
        self._kept: list[int] = []
        self._checks: list[Binding] = []

    def tied(self, pairs: Mapping[int, int]) -> Function:
        func, names = self._func, self.input_names
        fed = {name: func.params[k] for k, name in enumerate(names) if k not in pairs}
        self._kept = [k for k in range(len(self._results)) if k not in pairs.values()]
        state: dict[str, Var] = {}
        lengths: dict[str, Var] = {}
        entries = []
        for k, position in pairs.items():
            past, present, name = func.params[k], self._results[position], names[k]
            _require_fit(past, present, f"{self.output_names[position]!r} to {name!r}")
            self._next[past], state[name], axis = present, past, self._growth(past, present)
            if axis is not None:
                shape = replaced(extents(past), axis, tir.SizeVar(f"room{len(lengths)}", "int64"))
                room = Var(past.name_hint, TensorStructInfo(shape, dtype_of(past)))
                state[name] = self._rooms[past] = room
                length = ShapeStructInfo([extents(past)[axis]])
                lengths[f"the length of {name}"] = Var(f"{past.name_hint}_length", length)
            first = self._first_shape(name, past, present, axis, list(fed.values()))
            entries.append(declared(name, first, axis=axis))
        params = fed | state | lengths
        outputs = [self.output_names[k] for k in [*self._kept, *pairs.values()]]
        attrs = {"input_names": list(params), "output_names": outputs, STATE: entries}
        self._written.update(self._rooms.values())
        return self.visit_function(func.replace(params=list(params.values()))).with_attrs(attrs)

    def _uncast(self, tensor: Expr) -> Expr:
        while isinstance(value := self._values.get(tensor), Var):  # type: ignore[call-overload]
            tensor = value
        return tensor

    @cached_property
    def _readers(self) -> Counter[Expr]:
        """How often each tensor is used, apart from the casts that only rename it."""
        values = (value for value in self._values.values() if not isinstance(value, Var))
        return Counter(self._uncast(var) for value in values for var in uses(value))

    def _growth(self, past: Var, present: Expr) -> int | None:
        """The axis along which `present` appends to `past`, if it does."""
        var = self._uncast(present)
        blocks = (block for block in self._func.body.blocks if isinstance(block, DataflowBlock))
        call = next((x.value for block in blocks for x in block.bindings if x.var is var), None)
        if not (isinstance(call, Call) and is_open_to_rules(call)) or var in self._appends:
            return None
        if name_of(call) == "concat" and isinstance(parts := call.args[0], Tuple):
            first, axis = parts.fields[0], cast(Any, call.attrs).axis
            if axis is None:
                return None
            axis %= len(extents(call))
            sides = [without(extents(part), [axis]) for part in parts.fields]
            is_safe = all(same_extents(sides[0], side) for side in sides)
        elif name_of(call) == _APPENDED:  # which may overwrite what the past has at its end
            first, axis = call.args[0], _POSITIONS
            is_safe = self._readers[past] == 1
        else:
            return None
        if not is_safe or self._uncast(first) is not past:
            return None
        assert isinstance(var, Var)
        self._appends[var] = past, axis
        return int(axis)

    def _first_shape(
        self, name: str, past: Var, present: Expr, axis: int | None, fed: Sequence[Var]
    ) -> list[int | str]:
        """Each extent is a number, a size of the other inputs, or a name that only a user knows."""
        shapes = [getattr(param.struct_info, "extents", None) or () for param in fed]
        given = {n for shape in shapes for n in shape if isinstance(n, tir.Var)}
        batch = next((shape[0] for shape in shapes if shape), ONE)
        first: list[tir.PrimExpr] = []
        for k, (own, later) in enumerate(zip(extents(past), extents(present), strict=True)):
            equals = own, later, *self._cast_to(own)
            known = [n for n in equals if isinstance(n, tir.IntImm) or n in given]
            changes = own is not later and own in set(tir.variables(later)) - given
            if changes or (k == axis and not isinstance(own, tir.IntImm)):
                first.append(ZERO)
            elif known:
                first.append(known[0])
            elif getattr(own, "name", "") == f"{name}_dim{k}":  # which the model left unnamed
                rule = f"axis {k} of the state was taken for the batch, but goes from %d to %d"
                self._checks.append(assertion(tir.EQ(own, later), rule, [own, later]))
                first.append(batch)
            else:
                first.append(own)
        return [n.value if isinstance(n, tir.IntImm) else getattr(n, "name", str(n)) for n in first]

    def _cast_to(self, size: tir.PrimExpr) -> Iterator[tir.PrimExpr]:
        """The extents that a size must equal, since a cast compares them with it."""
        for binding in self._casts:
            for pair in zip(extents(binding.value), extents(binding.var), strict=False):
                yield from pair if any(n is size for n in pair) else ()

    # Rewriting

    def visit_block(self, block: BindingBlock) -> BindingBlock:
        if block is not self._func.body.blocks[0]:
            return super().visit_block(block)
        reads = [
            VarBinding(past, Section.whole(extents(past)).read(room))
            for past, room in self._rooms.items()
        ]
        return super().visit_block(block.replace(bindings=[*reads, *block.bindings]))

    def visit_binding(self, binding: Binding) -> None:
        """A cast of a section checks its shape, and does not take the section."""
        if _is_tensor_cast(binding):
            source, section = viewed(self._definition, self.visit_expr(binding.value))
            if source in self._written and dtype_of(source) == dtype_of(binding.var):
                shape = ShapeStructInfo(extents(binding.var))
                check = MatchCast(
                    type(binding.var)("checked", shape), ShapeExpr(section.shape), shape
                )
                self.builder.emit_normalized(check.replace(span=binding.span))
                read = replace(section, shape=extents(binding.var)).read(source)
                binding = VarBinding(binding.var, read)
        super().visit_binding(binding)

    def _definition(self, tensor: Expr) -> Expr | None:
        return self.builder.lookup_binding(tensor) if isinstance(tensor, Var) else None

    def rewrite(self, value: Expr, var: Var) -> Expr:
        if var in self._appends:
            assert isinstance(value, Call)
            return self._appended(value, *self._appends[var])
        if var is not self._func.body.body:
            return value
        assert isinstance(value, Tuple)
        for check in self._checks:
            self.builder.emit_normalized(check)
        return Tuple(
            [*(value.fields[k] for k in self._kept), *map(self.visit_expr, self._next.values())]
        )

    def _appended(self, call: Call, past: Var, axis: int) -> Expr:
        room, present, emit = self._rooms[past], Section.whole(extents(call)), self.builder.emit
        needed, held = present.shape[axis], extents(room)[axis]
        self.builder.emit_normalized(assertion(needed <= held, NO_ROOM, [needed, held]))

        def write(section: Section, *operands: Expr, **how: Any) -> Var:
            write = section.write(room, *operands, in_place=True, **how)
            return emit(write.replace(span=call.span))

        if name_of(call) == _APPENDED:
            _, new, starts, _ = call.args
            batch, count = extents(new)[:2]
            rows, steps = (op.arange(ZERO, n, ONE, "int64") for n in (batch, count))
            rows, starts = (op.reshape(x, ShapeExpr([batch, ONE])) for x in (rows, starts))
            by_position = Section.transposed(present.shape, [0, 2, 1, 3])
            room = write(by_position, new, rows, op.add(starts, steps), scatter=IndexPut())
        else:
            end = extents(past)[axis]
            for part in call.args[0].fields[1:]:  # type: ignore[attr-defined]
                count = extents(part)[axis]
                room = write(Section.sliced(present.shape, axis, end, count), part)
                end = simplified(end + count)
        self._written.add(room)
        self._next[past] = after_writes(room, ShapeExpr([needed]))
        return present.read(room)


def _is_known(info: Any) -> bool:
    return isinstance(info, TensorStructInfo) and info.extents is not None and bool(info.dtype)


def _is_tensor_cast(binding: Binding) -> bool:
    sides = binding.var, binding.value
    return isinstance(binding, MatchCast) and all(_is_known(x.struct_info) for x in sides)


def _require_fit(past: Expr, present: Expr, what: str) -> None:
    if not (_is_known(past.struct_info) and _is_known(present.struct_info)):
        raise UnsupportedError(f"cannot tie {what}: both must be tensors of known dtype and shape")
    own, later = extents(past), extents(present)
    pairs = (p for p in zip(own, later, strict=False) if all(isinstance(n, tir.IntImm) for n in p))
    if (dtype_of(past), len(own)) != (dtype_of(present), len(later)) or any(
        a != b for a, b in pairs
    ):
        raise BadValueError(
            f"cannot tie {what}: one is {dtype_of(present)}{shown(later)}, and the other "
            f"{dtype_of(past)}{shown(own)}"
        )
