"""The page that a script is written on: its lines, its scopes and the names that live in them."""

from __future__ import annotations

import functools
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import BadValueError
from treadle.ir.module import IRModule
from treadle.ir.node import Node

_MARK_START, _MARK_END = "\x02", "\x03"
"""These enclose what is to be underlined. No other text has them, for strings are escaped."""

_RESERVED = ("range", "float", "metadata", "tvm", "__debug__")


@dataclass(frozen=True)
class Options:
    """The keywords of `script()`."""

    name: str | None = None
    """The name of the outermost function or class."""
    show_meta: bool = False
    """Include the tensors and other values that have no syntax, so that the text parses."""
    ir_prefix: str = "I"
    tir_prefix: str = "T"
    relax_prefix: str = "R"
    module_alias: str = "cls"
    verbose_expr: bool = False
    """Declare the free variables of a lone expression."""
    indent_spaces: int = 4
    print_line_numbers: bool = False
    syntax_sugar: bool = True
    show_object_address: bool = False
    show_all_struct_info: bool = True
    obj_to_underline: Collection[Node] | None = None
    obj_to_annotate: Mapping[Node, str] | None = None

    def __post_init__(self) -> None:
        optional = filter(None, (self.name, self.module_alias))
        for name in (self.ir_prefix, self.tir_prefix, self.relax_prefix, *optional):
            if identifier(name) != name:
                raise BadValueError(f"{name!r} cannot be a name in a script: it is no identifier")


def identifier(name: str) -> str:
    """The Python identifier that is closest to a name."""
    if not (name.isascii() and name.isidentifier()):
        letters = unicodedata.normalize("NFKC", name)
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in letters)
        name = name if name.isidentifier() else f"_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def quoted(text: str) -> str:
    return '"' + "".join('\\"' if c == '"' else repr(c)[1:-1] for c in text) + '"'


@dataclass
class Scope:
    """An indented suite. It joins its parent only when it ends, so declarations can precede it."""

    depth: int
    header: str = ""
    leaks: bool = False
    """Whether what is defined here stays visible afterwards."""
    lines: list[str] = field(default_factory=list)
    defined: list[Node] = field(default_factory=list)
    claimed: list[tuple[str, str, int]] = field(default_factory=list)
    """Each name that is taken here, with its stem and the stem's last suffix before that."""


class Page:
    def __init__(self, root: Node, options: Options) -> None:
        self.root, self.options = root, options
        self.scopes = [Scope(0)]
        self.function = self.scopes[0]
        """Where free variables are declared."""
        self.module: IRModule | None = None
        self.module_name = ""
        """How the function that is being written refers to its module."""
        self.function_names: dict[str, str] = {}
        self.declares = True
        self.in_relax = False
        self.dialects: set[str] = set()
        self.metadata: dict[str, list[Any]] = {}
        self.facts: dict[Any, Any] = {}
        """What the writers work out once and look up later."""
        self._names: dict[int, tuple[str, Scope]] = {}
        self._suffixes: dict[str, int] = {}
        self._taken = {*_RESERVED, options.ir_prefix, options.tir_prefix, options.relax_prefix}
        self._underlined = {id(node) for node in options.obj_to_underline or ()}
        self._notes = {id(node): note for node, note in (options.obj_to_annotate or {}).items()}

    def ir(self, name: str) -> str:
        self.dialects.add("ir")
        return f"{self.options.ir_prefix}.{name}"

    def tir(self, name: str) -> str:
        self.dialects.add("tir")
        return f"{self.options.tir_prefix}.{name}"

    def relax(self, name: str) -> str:
        self.dialects.add("relax")
        return f"{self.options.relax_prefix}.{name}"

    def claim(self, hint: str, scope: Scope | None = None) -> str:
        """Take a name that nothing visible has, until the scope ends."""
        stem = name = identifier(hint)
        before = suffix = self._suffixes.get(stem, 0)
        while name in self._taken:
            suffix += 1
            name = f"{stem}_{suffix}"
        self._suffixes[stem] = suffix
        self._taken.add(name)
        (scope or self.scopes[-1]).claimed.append((name, stem, before))
        return name

    def define(self, node: Node, hint: str, scope: Scope | None = None) -> str:
        """Give a variable or a buffer a name of its own."""
        hint = f"{hint}_{id(node):#x}" if self.options.show_object_address else hint
        return self.alias(node, self.claim(hint, scope), scope)

    def alias(self, node: Node, text: str, scope: Scope | None = None) -> str:
        """Say how a node is referred to until the scope ends."""
        scope = scope or self.scopes[-1]
        self._names[id(node)] = text, scope
        scope.defined.append(node)
        return text

    def name_of(self, node: Node) -> str | None:
        known = self._names.get(id(node))
        return known and known[0]

    def scope_of(self, node: Node) -> Scope:
        """The scope that defines a node, or the one that would declare it."""
        known = self._names.get(id(node))
        return known[1] if known and known[1].depth > self.function.depth else self.function

    def scope_before_statement(self) -> Scope | None:
        """Where a line goes to precede what is being written; nowhere, in a signature or lambda."""
        top = self.scopes[-1]
        if top.header or len(self.scopes) == 1:
            return top
        is_header = top is not self.function and top.depth > self.scopes[-2].depth
        return self.scopes[-2] if is_header else None

    def is_local(self, node: Node) -> bool:
        """Whether the innermost function declares a node."""
        return id(node) in self._names and self._names[id(node)][1] is self.function

    def is_marked(self, node: Node) -> bool:
        return id(node) in self._underlined or id(node) in self._notes

    def marked(self, text: str, node: Node | None) -> str:
        return f"{_MARK_START}{text}{_MARK_END}" if id(node) in self._underlined else text

    def line(self, text: str, node: Node | None = None, scope: Scope | None = None) -> None:
        scope = scope or self.scopes[-1]
        note = f"  {_comment(self._notes[id(node)])}" if id(node) in self._notes else ""
        indent = " " * (self.options.indent_spaces * scope.depth) if text else ""
        scope.lines.append(indent + self.marked(text, node) + note)

    def declare(self, text: str, scope: Scope) -> None:
        """Write the declaration of something that is used where nothing defines it."""
        if self.declares:
            self.line(text, scope=scope)

    @contextmanager
    def suite(self, header: str = "", *nodes: Node, leaks: bool = False) -> Iterator[Scope]:
        """Write a compound statement. Its header may be set later, once names are known."""
        parent = self.scopes[-1]
        scope = Scope(parent.depth + 1, header, leaks)
        self.scopes.append(scope)
        yield scope
        self.scopes.pop()
        *decorators, last = scope.header.split("\n")
        for text in [_comment(self._notes[id(n)]) for n in nodes if id(n) in self._notes]:
            self.line(text)
        for text in decorators:
            self.line(text)
        self.line(functools.reduce(self.marked, nodes, f"{last}:"))
        if not scope.lines:
            self.line("pass", scope=scope)
        parent.lines += scope.lines
        if leaks:
            parent.claimed += scope.claimed
            for node in scope.defined:
                self.alias(node, self._names[id(node)][0])
        else:
            self._forget(scope)

    @contextmanager
    def function_suite(self, node: Node) -> Iterator[Scope]:
        """The suite of a function, in which its free variables are declared."""
        outer = self.function
        with self.suite("", node) as self.function:
            yield self.function
        self.function = outer

    @contextmanager
    def unbroken(self) -> Iterator[None]:
        """A scope that is not indented. No declaration comes between its lines."""
        scope = Scope(self.scopes[-1].depth)
        self.scopes.append(scope)
        yield
        self._forget(self.scopes.pop())
        self.scopes[-1].lines += scope.lines

    def _forget(self, scope: Scope) -> None:
        for node in scope.defined:
            self._names.pop(id(node), None)
        for name, stem, suffix in reversed(scope.claimed):
            self._taken.discard(name)
            self._suffixes[stem] = suffix

    def stored(self, value: Any) -> str:
        """Refer to a value that has no syntax."""
        key = ("metadata", id(value))
        if key not in self.facts:
            kind = getattr(value, "type_key", type(value).__name__)
            values = self.metadata.setdefault(kind, [])
            self.facts[key] = f"metadata[{quoted(kind)}][{len(values)}]"
            values.append(value)
        return str(self.facts[key])


def _comment(note: str) -> str:
    return "# " + " ".join(note.split())


def with_underlines(lines: list[str], numbered: bool) -> Iterator[str]:
    """Put carets under what is marked, and optionally a number before each line."""
    width = len(str(len(lines))) + 1 if numbered else 0
    for number, line in enumerate(lines, 1):
        margin = f"{number:>{width - 1}} " if numbered else ""
        if _MARK_START not in line:
            yield margin + line
            continue
        plain, carets, depth = "", "", 0
        for piece in re.split(f"([{_MARK_START}{_MARK_END}])", line):
            if piece in (_MARK_START, _MARK_END):
                depth += 1 if piece == _MARK_START else -1
            else:
                plain += piece
                carets += ("^" if depth else " ") * len(piece)
        yield margin + plain
        yield " " * width + carets.rstrip()
