"""The lines of one kernel, its names, and the ways in which it can fail."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from treadle.codegen.gpu.arithmetic import Arithmetic
from treadle.codegen.gpu.prelude import Prelude
from treadle.codegen.gpu.values import Value, bare
from treadle.errors import BadValueError
from treadle.runtime.native import FAULT_VALUES

_NAME_LENGTH = 24
_ATOM = re.compile(r"[\w.+-]+")


class Writer(Arithmetic):
    """A thread that fails returns. If others may wait for it, it goes on, but touches no memory."""

    def __init__(self, prelude: Prelude, must_go_on: bool) -> None:
        super().__init__(prelude)
        self.lines: list[str] = []
        self.messages: dict[str, int] = {}
        self.is_sound = "is_sound" if must_go_on else None
        """The flag of a thread that has not failed, in a kernel that needs one."""
        self._depth, self._serial = 1, count()

    def name(self, hint: str = "t") -> str:
        """It is in lower case and ends in a number, so it is no keyword, macro or helper."""
        stem = re.sub(r"[^a-z0-9]+", "_", hint.lower()).lstrip("_0123456789")[:_NAME_LENGTH]
        return f"{stem.rstrip('_') or 't'}_{next(self._serial)}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def aside(self) -> Iterator[list[str]]:
        """Gathers lines apart, for a block that may turn out not to be needed."""
        kept, self.lines = self.lines, []
        self._depth += 1
        yield self.lines
        self._depth -= 1
        self.lines = kept

    def named(self, value: Value, hint: str = "t") -> Value:
        """Compute a value here, once."""
        if _ATOM.fullmatch(value.text):
            return value
        name = self.name(hint)
        self.line(f"const {value.kind} {name} = {bare(value)};")
        return value._replace(text=name)

    @contextmanager
    def failing(self, condition: str) -> Iterator[None]:
        with self.block(f"if ({condition})"):
            yield
            self.line(f"{self.is_sound} = false;" if self.is_sound else "return;")

    def report(self, message: str, values: Sequence[Value]) -> None:
        if len(values) > FAULT_VALUES:
            raise BadValueError(f"an error message can show at most {FAULT_VALUES} values")
        number = self.messages.setdefault(message, len(self.messages))
        shown = [*map(bare, values), *["0"] * (FAULT_VALUES - len(values))]
        self.line(f"{self.prelude.fail()}(fault, site, {number}, {', '.join(shown)});")
