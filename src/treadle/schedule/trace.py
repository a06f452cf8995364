"""Traces: the steps of a schedule, which print as Python, save as JSON, and replay."""

from __future__ import annotations

import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from treadle import tir
from treadle.analysis.nest import sizes_of
from treadle.errors import BadKeyError, BadValueError
from treadle.ir.node import Node
from treadle.ir.serialization import load_json, save_json
from treadle.schedule.handles import BlockRV, Handle, LoopRV

_Names = Mapping[Any, str]


class InstructionKind(Handle):
    """What a trace knows of a primitive. All of it derives from the method's signature.

    A parameter whose annotation names a handle (`...RV`) is an input. The last input may be a
    sequence, which the instruction holds spread out. The other parameters are attributes.
    """

    _registry: ClassVar[dict[str, InstructionKind]] = {}

    def __init__(self, method: Callable[..., Any], is_pure: bool) -> None:
        self.method_name, self.is_pure = method.__name__, is_pure
        self.name = self.method_name.title().replace("_", "")
        self.signature = inspect.signature(method)
        self.parameters = list(self.signature.parameters.values())[1:]
        self.is_random = "decision" in self.signature.parameters
        self.inputs = [p for p in self.parameters if "RV" in p.annotation]
        self.attrs = [
            p for p in self.parameters if "RV" not in p.annotation and p.name != "decision"
        ]
        self.spreads = any(
            p.kind is p.VAR_POSITIONAL or p.annotation.startswith("Sequence") for p in self.inputs
        )
        self.returns_list = self.signature.return_annotation.startswith("list")
        self._registry[self.name] = self

    @classmethod
    def get(cls, name: str) -> InstructionKind:
        if name not in cls._registry:
            raise BadKeyError(f"there is no schedule primitive {name!r}")
        return cls._registry[name]

    @classmethod
    def all(cls) -> list[InstructionKind]:
        return list(cls._registry.values())

    def instruction(self, arguments: Mapping[str, Any], outputs: Sequence[Any]) -> Instruction:
        inputs = [arguments[p.name] for p in self.inputs]
        if self.spreads:
            inputs += inputs.pop() or ()
        return Instruction(self, inputs, [arguments[p.name] for p in self.attrs], outputs)

    def arguments(self, inputs: Sequence[Any], attrs: Sequence[Any]) -> dict[str, Any]:
        """The arguments of the method, by name and in its order."""
        fixed = len(self.inputs) - self.spreads
        values = [*inputs[:fixed], list(inputs[fixed:])] if self.spreads else list(inputs)
        if len(values) != len(self.inputs) or len(attrs) != len(self.attrs):
            raise BadValueError(
                f"{self.name} takes the inputs {[p.name for p in self.inputs]} and the attributes "
                f"{[p.name for p in self.attrs]}, not {len(inputs)} and {len(attrs)} values"
            )
        given = dict(
            zip((p.name for p in self.inputs + self.attrs), [*values, *attrs], strict=True)
        )
        return {p.name: given[p.name] for p in self.parameters if p.name in given}

    def call(
        self, sch: Any, inputs: Sequence[Any], attrs: Sequence[Any], decision: Any
    ) -> list[Any]:
        """Take the step on a schedule, and return its outputs."""
        named = self.arguments(*_mapped([inputs, attrs], lambda value: _sized(value, sch)))
        starred = next((named.pop(p.name) for p in self.inputs if p.kind is p.VAR_POSITIONAL), ())
        if self.is_random:
            named["decision"] = decision
        result = getattr(sch, self.method_name)(*starred, **named)
        return result if self.returns_list else [] if result is None else [result]


class Instruction(Handle):
    """One step: a primitive, its arguments, and the handles that it returned."""

    def __init__(
        self,
        kind: InstructionKind,
        inputs: Sequence[Any],
        attrs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        self.kind = kind
        self.inputs, self.attrs, self.outputs = list(inputs), list(attrs), list(outputs)

    def as_python(self, names: _Names, decision: Any = None) -> str:
        shown = []
        starred = {p.name for p in self.kind.inputs if p.kind is p.VAR_POSITIONAL}
        for name, value in self.kind.arguments(self.inputs, self.attrs).items():
            if name in starred:
                shown += [_python(item, names) for item in value]
            elif name != "consumer_blocks" or value:
                shown.append(f"{name}={_python(value, names)}")
        if decision is not None:
            shown.append(f"decision={_python(decision, names)}")
        targets = ", ".join(names.get(output, "_") for output in self.outputs)
        if self.kind.returns_list and len(self.outputs) == 1:
            targets += ","
        return f"{targets and targets + ' = '}sch.{self.kind.method_name}({', '.join(shown)})"

    def __str__(self) -> str:
        return self.as_python({})


class Trace:
    """Steps, and the decisions that the random ones took."""

    def __init__(self, insts: Iterable[Instruction], decisions: Mapping[Instruction, Any]) -> None:
        self.insts, self.decisions = list(insts), dict(decisions)

    def get_decision(self, inst: Instruction) -> Any:
        return self.decisions.get(inst)

    def append(self, inst: Instruction, decision: Any = None) -> None:
        self.insts.append(inst)
        if decision is not None:
            self.decisions[inst] = decision

    def pop(self) -> Instruction | None:
        if not self.insts:
            return None
        self.decisions.pop(self.insts[-1], None)
        return self.insts.pop()

    def _steps(self, remove_postproc: bool) -> list[Instruction]:
        def is_kept(inst: Instruction) -> bool:
            return not (remove_postproc and inst.kind.name == "EnterPostproc")

        return list(itertools.takewhile(is_kept, self.insts))

    def _names(self) -> dict[Any, str]:
        outputs = (out for inst in self.insts for out in inst.outputs if out is not None)
        letters = {BlockRV: "b", LoopRV: "l"}
        return {out: f"{letters.get(type(out), 'v')}{k}" for k, out in enumerate(outputs)}

    def with_decision(self, inst: Instruction, decision: Any, remove_postproc: bool) -> Trace:
        return self._subset(self._steps(remove_postproc), {**self.decisions, inst: decision})

    def simplified(self, remove_postproc: bool) -> Trace:
        """The trace without the queries whose results no step uses."""
        kept: list[Instruction] = []
        used: set[Any] = set()
        for inst in reversed(self._steps(remove_postproc)):
            if not inst.kind.is_pure or not used.isdisjoint(inst.outputs):
                kept.append(inst)
                used.update(_handles([inst.inputs, inst.attrs]))
        return self._subset(kept[::-1], self.decisions)

    @staticmethod
    def _subset(insts: Sequence[Instruction], decisions: Mapping[Instruction, Any]) -> Trace:
        return Trace(insts, {inst: decisions[inst] for inst in insts if inst in decisions})

    def apply_to_schedule(
        self,
        sch: Any,
        remove_postproc: bool = False,
        decision_provider: Callable[[Instruction, list[Any], list[Any], Any], Any] | None = None,
    ) -> None:
        """Take the same steps on another schedule."""
        theirs: dict[Any, Any] = {}
        for inst in self._steps(remove_postproc):
            inputs, attrs = _mapped([inst.inputs, inst.attrs], lambda v: _translated(v, theirs))
            decision = self.get_decision(inst)
            if decision_provider is not None:
                decision = decision_provider(inst, inputs, attrs, decision)
            outputs = inst.kind.call(sch, inputs, attrs, decision)
            theirs.update(_paired(inst.outputs, outputs, inst.kind))

    def as_python(self, remove_postproc: bool = False) -> list[str]:
        names = self._names()
        return [i.as_python(names, self.get_decision(i)) for i in self._steps(remove_postproc)]

    def as_json(self, remove_postproc: bool = False) -> list[Any]:
        """The steps and the decisions as plain data, in TVM's layout.

        Among inputs, a handle is a name, and text is quoted. A `FloatImm` stays one, as in TVM:
        `save_json` is what gives text.
        """
        names, steps = self._names(), self._steps(remove_postproc)

        def encode(value: Any, quoted: bool) -> Any:
            if isinstance(value, Handle | tir.Var) and value in names:
                return names[value]
            if isinstance(value, tir.FloatImm):
                return value
            if isinstance(value, tir.IntImm) and value.dtype in _PLAIN_DTYPES:
                return bool(value) if value.dtype.is_bool else value.value
            if isinstance(value, Node):
                return {_IR: save_json(_named(value, names))}
            return f'"{value}"' if quoted and isinstance(value, str) else value

        insts = [
            [
                inst.kind.name,
                _mapped(inst.inputs, lambda value: encode(value, quoted=True)),
                _mapped(inst.attrs, lambda value: encode(value, quoted=False)),
                [names.get(output) for output in inst.outputs],
            ]
            for inst in steps
        ]
        decided = ((k, self.decisions[i]) for k, i in enumerate(steps) if i in self.decisions)
        return [insts, [[k, _mapped(d, lambda value: encode(value, False))] for k, d in decided]]

    def save_json(self, remove_postproc: bool = False) -> str:
        """The text of a file that holds the trace, and says which format that is."""
        saved = {**_FORMAT, "trace": self.as_json(remove_postproc)}
        return json.dumps(saved, default=lambda node: {_IR: save_json(node)})

    @staticmethod
    def apply_json_to_schedule(json_obj: Any, sch: Any) -> None:
        """Take the steps that `as_json` or `save_json` wrote."""
        json_obj = _unwrapped(json_obj) if isinstance(json_obj, str) else json_obj
        try:
            steps = [(InstructionKind.get(k), [*i], [*a], [*o]) for k, i, a, o in json_obj[0]]
            decisions = dict(json_obj[1])
        except (TypeError, ValueError, LookupError) as error:
            raise BadValueError(f"this is not a trace as `as_json` writes it: {error}") from None
        handles: dict[str, Any] = {}

        def decode(value: Any, quoted: bool) -> Any:
            if isinstance(value, dict):
                node = load_json(value[_IR])
                sampled = (v for v in tir.variables(node) if v.name.startswith(_SAMPLED))
                return tir.substitute(node, {v: decode(v.name[1:], True) for v in sampled})
            if not (quoted and isinstance(value, str)):
                return value
            if not (value in handles or (len(value) > 1 and value[0] == value[-1] == '"')):
                raise BadValueError(f"the trace uses {value!r}, which no earlier step returns")
            return handles.get(value, value[1:-1])

        for position, (kind, inputs, attrs, names) in enumerate(steps):
            inputs = _mapped(inputs, lambda value: decode(value, quoted=True))
            attrs = _mapped(attrs, lambda value: decode(value, quoted=False))
            outputs = kind.call(sch, inputs, attrs, decisions.get(position))
            handles.update(_paired(names, outputs, kind))

    def show(self, style: str | None = None, black_format: bool = False) -> None:
        print(self)

    def __str__(self) -> str:
        lines = "\n".join(f"  {line}" for line in self.as_python() or ["pass"])
        return f"# from tvm import tir\ndef apply_trace(sch: tir.Schedule) -> None:\n{lines}"


_IR, _SAMPLED = "treadle.ir", "$"
"""In JSON: the key of a saved node, and the mark of a sampled variable's name inside one."""
_PLAIN_DTYPES = ("int32", "bool")
_FORMAT = {"format": "treadle.trace", "version": 1}


def _unwrapped(text: str) -> Any:
    try:
        saved = json.loads(text)
        found = {key: saved[key] for key in _FORMAT}
    except (TypeError, ValueError, KeyError) as error:
        raise BadValueError(f"this is not a trace as `save_json` writes it: {error!r}") from None
    if found != _FORMAT:
        raise BadValueError(f"expected a trace with {_FORMAT}, not {found}")
    return saved.get("trace")


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Change what some nested lists and dicts hold."""
    if isinstance(value, list | tuple):
        return [_mapped(item, change) for item in value]
    if isinstance(value, Mapping) and _IR not in value:
        return {key: _mapped(item, change) for key, item in value.items()}
    return change(value)


def _handles(value: Any) -> Iterator[Any]:
    leaves: list[Any] = []
    _mapped(value, leaves.append)
    for leaf in leaves:
        yield from (
            tir.variables(leaf) if isinstance(leaf, Node) else [leaf] * isinstance(leaf, Handle)
        )


def _translated(value: Any, theirs: Mapping[Any, Any]) -> Any:
    if isinstance(value, Handle | tir.Var):
        return theirs.get(value, value)
    return tir.substitute(value, theirs) if isinstance(value, Node) else value


def _sized(value: Any, sch: Any) -> Any:
    """An argument in which a size of another function gives way to ours of the same name."""
    if not isinstance(value, tir.PrimExpr | tir.IndexMap | tir.PrimFunc):
        return value
    own = value.initial_indices if isinstance(value, tir.IndexMap) else getattr(value, "params", ())
    foreign = set(tir.variables(value)).difference(own, sch._samples)
    if not foreign:
        return value
    versions = sorted(sch._versions.values(), key=lambda version: version.name == sch._working_on)
    sizes = [var for version in versions for var in sizes_of(version.nest.func)]
    named = {(var.name, var.dtype): var for var in sizes}
    return tir.substitute(
        value, {var: named.get((var.name, var.dtype), var) for var in foreign.difference(sizes)}
    )


def _named(node: Node, names: _Names) -> Any:
    sampled = (var for var in tir.variables(node) if var in names)
    return tir.substitute(node, {var: var.renamed(_SAMPLED + names[var]) for var in sampled})


def _paired(ours: Sequence[Any], theirs: Sequence[Any], kind: InstructionKind) -> dict[Any, Any]:
    if len(theirs) < len(ours):
        raise BadValueError(
            f"the trace does not fit the function: {kind.method_name} returned {len(theirs)} "
            f"handles, not {len(ours)}"
        )
    return dict(zip(ours, theirs, strict=False))


def _python(value: Any, names: _Names) -> str:
    if isinstance(value, Handle):
        return names.get(value, "_")
    if isinstance(value, list | tuple):
        items = ", ".join(_python(item, names) for item in value)
        return f"({items})" if type(value) is tuple and len(value) > 1 else f"[{items}]"
    if isinstance(value, Mapping):
        pairs = (f"{_python(key, names)}: {_python(item, names)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, tir.IntImm | tir.FloatImm | tir.StringImm):
        return _python(bool(value) if value.dtype.is_bool else value.value, names)
    if isinstance(value, tir.IndexMap):
        parameters = ", ".join(var.name for var in value.initial_indices)
        return f"lambda {parameters}: {_python(list(value.final_indices), names)}"
    if isinstance(value, tir.PrimFunc) and isinstance(value.body, tir.Evaluate):
        parameters = ", ".join(var.name for var in value.params)
        return f"lambda {parameters}: {_python(value.body.value, names)}"
    if isinstance(value, Node):
        sampled = {v: v.renamed(names[v]) for v in tir.variables(value) if v in names}
        return str(tir.substitute(value, sampled)).splitlines()[-1]
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return json.dumps(value) if isinstance(value, str) else repr(value)
