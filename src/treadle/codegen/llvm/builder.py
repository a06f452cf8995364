"""Writes LLVM IR as text, which is many times faster than building it from objects."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count

from treadle.codegen.llvm.types import (
    constant,
    literal_vector,
    mangled,
    quoted,
    register_type,
    vector_of,
)
from treadle.dtype import BOOL, INT64, DataType
from treadle.target import Cpu

Value = str | int
"""An operand: a register's name, or a literal."""
Typed = tuple[str, Value]

_REGISTER = re.compile(r"%v\d+")
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@dataclass(frozen=True)
class Unit:
    """The LLVM IR for one object file."""

    text: str
    imports: Sequence[str] = ()
    """Modules of the user's, whose definitions `text` may call."""
    is_foreign: bool = False
    """Whether the user chose some of the instructions, so that LLVM may refuse them."""
    vectorizes: bool = False
    """Whether LLVM may vectorise serial loops."""
    is_tidy: bool = False
    """Whether its loops are scheduled and hold nothing invariant, so a few passes are enough."""


def kernel_symbol(name: str) -> str:
    """A prefix keeps a user's function from taking the place of one in the C library."""
    return f"treadle.{name}"


def call_text(name: str, result: str, arguments: Sequence[Typed]) -> str:
    return f"call {result} {name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"


class ModuleBuilder:
    def __init__(self, cpu: Cpu, symbols: Mapping[str, str]) -> None:
        self.cpu, self._symbols = cpu, symbols
        self.imports: list[str] = []
        self.is_foreign = False
        self.is_tidy = True
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._strings: dict[str, str] = {}
        self._serial = count()

    def kernel_symbol(self, name: str) -> str:
        return f'@"{quoted(kernel_symbol(self._symbols.get(name, name)))}"'

    def private_name(self, hint: str) -> str:
        return f'@"{quoted(hint)}.{next(self._serial)}"'

    def define(self, text: str) -> None:
        self._definitions.append(text)

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self._declarations.setdefault(name, f"declare {result} {name}({', '.join(parameters)})")

    def imported(self, symbol: str, kind: str) -> str:
        """The address of a variable that the loader defines."""
        self._declarations.setdefault(f"@{symbol}", f"@{symbol} = external global {kind}")
        return f"@{symbol}"

    def mark_defined(self, name: str) -> None:
        """Note that a function is defined here, so that calls of it need no declaration."""
        self._declarations[name] = ""

    def data(self, content: bytes, alignment: int = 1) -> str:
        """The address of constant bytes."""
        name, escaped = self.private_name("data"), "".join(f"\\{byte:02X}" for byte in content)
        self.define(
            f'{name} = private constant [{len(content)} x i8] c"{escaped}", align {alignment}'
        )
        return name

    def string(self, text: str) -> str:
        if text not in self._strings:
            self._strings[text] = self.data(
                text.encode(errors="backslashreplace").replace(b"\0", b"?") + b"\0"
            )
        return self._strings[text]

    def unit(self, vectorizes: bool) -> Unit:
        header = f'target triple = "{quoted(self.cpu.triple)}"'
        shared = f'attributes #0 = {{ nounwind "tune-cpu"="{quoted(self.cpu.name)}" }}'
        text = "\n\n".join([header, *self._definitions, *self._declarations.values(), shared])
        return Unit(
            text, self.imports, self.is_foreign or bool(self.imports), vectorizes, self.is_tidy
        )


@dataclass
class _Loop:
    """One that is being written."""

    preheader: list[str]
    """It runs once, if the body runs at all."""
    changed: Container[object]
    """The memory that it stores to."""
    regions: int
    """How many are open in its body."""
    may_have_left: bool = False
    is_innermost: bool = True
    hoisted: dict[str, str] = field(default_factory=dict)
    rewritten: set[object] = field(default_factory=set)
    """The memory in which it stores to the same place again and again."""


class FunctionBuilder:
    """Appends instructions to one function.

    A pure one that is already at hand is not repeated, and one that is invariant goes ahead of its
    loop. That spares LLVM the passes which take most of its time.
    """

    def __init__(self, module: ModuleBuilder) -> None:
        self.module = module
        self.block = "entry"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._pieces = [self._lines]
        self._loops: list[_Loop] = []
        self._depths: dict[str, int] = {}
        """In how many loops each register is defined, if in any."""
        self._regions = 0
        self.unaliased: Container[object] = ()
        """The memory that changes only by `store`, or as `note_changes` is told."""
        self._versions: Counter[object] = Counter()
        self.accumulators: set[object] = set()
        """The memory that an innermost loop has rewritten, which belongs in registers."""
        self.available: dict[Hashable, Value] = {}
        """The values at hand here, each under the instruction or other key that stands for it."""
        self._serial = count()

    def name(self) -> str:
        return f"%v{next(self._serial)}"

    def label(self, hint: str) -> str:
        return f"{hint}{next(self._serial)}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        return self._defined(instruction, self._lines, len(self._loops))

    def _defined(self, instruction: str, lines: list[str], depth: int) -> str:
        name = self.name()
        lines.append(f"  {name} = {instruction}")
        self._depths[name] = depth
        return name

    def pure(self, instruction: str) -> Value:
        """It has no effect and never traps, so it may also run where it is not needed."""
        name = self.available.get(instruction)
        if name is None:
            if (depth := self._depth(instruction)) == len(self._loops):
                name = self.value(instruction)
            elif (name := (loop := self._loops[depth]).hoisted.get(instruction)) is None:
                name = loop.hoisted[instruction] = self._defined(instruction, loop.preheader, depth)
            self.available[instruction] = name
        return name

    def load(self, instruction: str, memory: object) -> Value:
        """It is like a pure instruction until `memory` changes, but never runs unless it must."""
        if memory not in self.unaliased:
            return self.value(instruction)
        key, depth = (instruction, self._versions[memory]), len(self._loops)
        if key not in self.available:
            if depth and memory not in (loop := self._loops[-1]).changed:
                is_certain = loop.regions == self._regions and not loop.may_have_left
                depth -= is_certain and self._depth(instruction) < depth
            is_hoisted = depth < len(self._loops)
            lines = self._loops[-1].preheader if is_hoisted else self._lines
            self.available[key] = self._defined(instruction, lines, depth)
        return self.available[key]

    def store(self, instruction: str, address: Value, memory: object) -> None:
        self.do(instruction)
        self.note_changes([memory])
        if self._depth(str(address)) < len(self._loops):
            self._loops[-1].rewritten.add(memory)

    def note_changes(self, memories: Iterable[object]) -> None:
        self._versions.update(memories)

    def _depth(self, instruction: str) -> int:
        operands = _REGISTER.findall(instruction) if self._loops else ()
        return max([0, *[self._depths.get(name, 0) for name in operands]])

    def leave(self, status: int) -> None:
        self.do(f"ret i32 {status}")
        for loop in self._loops:
            loop.may_have_left = True

    def call(self, name: str, result: str, arguments: Sequence[Typed], pure: bool = False) -> Value:
        self.module.declare(name, result, [kind for kind, _ in arguments])
        return self.invoke(name, result, arguments, pure)

    def invoke(
        self, name: str, result: str, arguments: Sequence[Typed], pure: bool = False
    ) -> Value:
        """A call that declares nothing."""
        text = call_text(name, result, arguments)
        if result == "void":
            self.do(text)
            return ""
        return self.pure(text) if pure else self.value(text)

    def slot(self, llvm_type: str, alignment: int = 8) -> str:
        """Stack memory that lasts as long as the function."""
        name = self.name()
        self._slots.append(f"  {name} = alloca {llvm_type}, align {alignment}")
        return name

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def region(self, label: str) -> Iterator[None]:
        """Code that may be skipped, so its values are not at hand afterwards."""
        self.start(label)
        known = len(self.available)
        self._regions += 1
        yield
        self._regions -= 1
        while len(self.available) > known:
            self.available.popitem()

    @contextmanager
    def loop(self, begin: Value, end: Value, changed: Collection[object]) -> Iterator[str]:
        """Gives the int64 counter."""
        ahead, body, latch, done = map(self.label, ["ahead", "loop", "next", "done"])
        self.do(f"br i1 {self.compare('lt', INT64, begin, end)}, label %{ahead}, label %{done}")
        self.start(ahead)
        self.note_changes(changed)
        preheader, self._lines = self._lines, [f"  br label %{body}"]
        self._pieces.append(self._lines)
        with self.region(body):
            self._loops.append(_Loop(preheader, changed, self._regions))
            following = self.name()
            yield (counter := self.value(f"phi i64 [{begin}, %{ahead}], [{following}, %{latch}]"))
            self.do(f"br label %{latch}")
            self.start(latch)
            self.do(f"{following} = add nuw nsw i64 {counter}, 1")
            goes_on = self.value(f"icmp ne i64 {following}, {end}")
            self.do(f"br i1 {goes_on}, label %{body}, label %{done}")
            if (closed := self._loops.pop()).is_innermost:
                self.accumulators |= closed.rewritten
        for outer in self._loops:
            outer.is_innermost = False
        self.start(done)

    def finish(self, header: str) -> None:
        lines = chain([f"{header} #0 {{", "entry:"], self._slots, *self._pieces, ["}"])
        self.module.define("\n".join(lines))

    # Single instructions on scalars and vectors, by dtype

    def plain(self, opcode: str, dtype: DataType, a: Value, b: Value) -> Value:
        if isinstance(a, int) and isinstance(b, int) and opcode in _FOLDS:
            return constant(_FOLDS[opcode](a, b), dtype)
        if b == 0 and opcode in ("add", "sub"):
            return a
        return self.pure(f"{opcode} {register_type(dtype)} {a}, {b}")

    def select(
        self, condition: Value, dtype: DataType, a: Value, b: Value, lanes: int | None = None
    ) -> Value:
        """`lanes` is that of the condition, if it has fewer than the values."""
        kind, test = register_type(dtype), vector_of("i1", lanes or dtype.lanes)
        return self.pure(f"select {test} {condition}, {kind} {a}, {kind} {b}")

    def intrinsic(self, name: str, dtype: DataType, *operands: Value) -> Value:
        """Call an LLVM intrinsic whose operands and result are all of one type."""
        kind = register_type(dtype)
        return self.call(f"@llvm.{name}.{mangled(kind)}", kind, [(kind, x) for x in operands], True)

    def broadcast(self, value: Value, dtype: DataType) -> Value:
        """A scalar in each lane of the vector type `dtype`."""
        kind, element = register_type(dtype), register_type(dtype.scalar)
        if not str(value).startswith("%"):
            return f"splat ({element} {value})"
        first = self.pure(f"insertelement {kind} poison, {element} {value}, i32 0")
        mask = vector_of("i32", dtype.lanes)
        return self.pure(f"shufflevector {kind} {first}, {kind} poison, {mask} zeroinitializer")

    def lane(self, vector: Value, dtype: DataType, position: int) -> Value:
        if dtype.lanes == 1:
            return vector
        return self.pure(f"extractelement {register_type(dtype)} {vector}, i32 {position}")

    def shuffled(
        self, vector: Value, kind: str, picks: Sequence[int], second: Value = "poison"
    ) -> Value:
        order = f"{vector_of('i32', len(picks))} {literal_vector('i32', picks)}"
        return self.pure(f"shufflevector {kind} {vector}, {kind} {second}, {order}")

    def across_lanes(self, operation: str, dtype: DataType, vector: Value) -> Value:
        """Combine the lanes with one of LLVM's integer reductions."""
        if dtype.lanes == 1:
            return vector
        kind, element = register_type(dtype), register_type(dtype.scalar)
        name = f"@llvm.vector.reduce.{operation}.{mangled(kind)}"
        return self.call(name, element, [(kind, vector)], pure=True)

    def from_lanes(self, values: list[Value], dtype: DataType) -> Value:
        if dtype.lanes == 1:
            return values[0]
        vector: Value = "poison"
        kind, element = register_type(dtype), register_type(dtype.scalar)
        for position, value in enumerate(values):
            vector = self.pure(f"insertelement {kind} {vector}, {element} {value}, i32 {position}")
        return vector

    def compare(self, relation: str, dtype: DataType, a: Value, b: Value) -> Value:
        """`relation` is eq, ne, lt, le, gt or ge. Only `ne` holds of NaN."""
        if isinstance(a, int) and isinstance(b, int) and dtype.is_signed:
            return constant(getattr(operator, relation)(a, b), BOOL)
        if dtype.is_float:
            opcode = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if dtype.is_signed else "u"
            opcode = f"icmp {sign}{relation}"
        return self.plain(opcode, dtype, a, b)

    def convert(self, opcode: str, value: Value, source: str, target: str) -> Value:
        return value if source == target else self.pure(f"{opcode} {source} {value} to {target}")

    def advanced(self, pointer: Value, element: DataType, count: Value, lanes: int = 1) -> Value:
        step = f"[{element.itemsize} x i8]"
        return self.pure(f"getelementptr {step}, ptr {pointer}, {vector_of('i64', lanes)} {count}")
