"""How large a program may be. Each limit lies far above what real models need.

Past one, compiling would exhaust the stack, the memory or the user's patience, so the refusal comes
before the work. docs/limits.md lists them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from treadle.errors import UnsupportedError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, count: int, what: str) -> None:
        if count > self.most:
            raise UnsupportedError(
                f"{what} has {count:,} {self.unit}, and Treadle's limit is {self.most:,}"
            )


RANK = Limit(32, "axes")
NESTING = Limit(64, "levels of nesting")
LOOP_NESTING = Limit(256, "levels of loops")
NODES = Limit(1_000_000, "nodes")
LIST = Limit(4096, "entries")
"""For what an importer unrolls: a sequence of tensors, or a vector that it reads as sizes."""


def check_tuple_nesting(root: Any) -> None:
    """For a node whose `fields` may hold others of its class."""
    depth, level = 1, {id(root): root}
    while level := {id(x): x for one in level.values() for x in one.fields if type(x) is type(one)}:
        NESTING.check(depth := depth + 1, "a tuple")
