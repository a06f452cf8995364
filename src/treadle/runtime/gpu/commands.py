"""The work of a stretch on a GPU for one set of sizes, before it has any memory."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class Space(IntEnum):
    NULL = 0
    ARENA = 1
    OPERAND = 2
    """The stretch's tensors, inputs first. They alone move from one call to the next."""
    WEIGHT = 3
    IMAGE = 4
    FAULT = 5


class Address(NamedTuple):
    space: Space
    number: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Image:
    dtype: str
    height: int
    width: int
    depth: int
    """How many allocations are alive under it. Equal images never live at the same time."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Address | Image | bytes, ...]
    """The fault record, the site, and then one for each parameter. A scalar is packed."""
    where: str
    """The part of the model that this stands for, if any."""

    def __str__(self) -> str:
        return f"{self.where}{self.where and ': '}the kernel {self.kernel}"


@dataclass(frozen=True)
class Copy:
    target: Address | Image
    source: Address | Image
    size: int


@dataclass(frozen=True)
class Graph:
    """Commands that touch no operand, so that a driver can keep them whole."""

    commands: tuple[Command, ...]


Command = Launch | Copy | Graph
