"""Structural equality and hashing: the same program, up to the names of bound variables."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partialmethod
from itertools import repeat, zip_longest
from typing import Any

import numpy as np

from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.runtime.tensor import Tensor

_HASHED_ELEMENTS = 256
"""A tensor's hash reads this many elements, so that hashing a model does not read its weights."""

_SHOWN_LINES = 12
"""A mismatch's message shows this much of each side."""

_COMPOUND = Node, tuple, list, dict

_Step = tuple[str, Any]
_Trail = tuple["_Trail", str, Any, Any] | None
"""How a pair was reached: from where, by what kind of step, and with which key on each side."""
_Pair = tuple[Any, Any, bool, _Trail]
"""Two values to compare, whether they are in a binding position, and how they were reached."""


@dataclass(frozen=True)
class AccessPath:
    """The way from a root to one of its parts, through fields, positions and keys."""

    steps: tuple[_Step, ...] = ()

    @classmethod
    def root(cls) -> AccessPath:
        return cls()

    def _then(self, kind: str, key: Any) -> AccessPath:
        return AccessPath((*self.steps, (kind, key)))

    attr = partialmethod(_then, "attr")
    array_item = map_item = partialmethod(_then, "item")
    array_item_missing = map_item_missing = partialmethod(_then, "missing")

    def __str__(self) -> str:
        return "<root>" + "".join(
            f".{key}" if kind == "attr" else f"[{key!r}]" if kind == "item" else f"[no {key!r}]"
            for kind, key in self.steps
        )


class _Absent:
    """The partner of an item that only one side has."""

    def __repr__(self) -> str:
        return "(nothing)"


_ABSENT = _Absent()


@dataclass(frozen=True)
class Mismatch:
    """The first difference: the values there, and the way to them on each side."""

    lhs: Any
    rhs: Any
    lhs_path: AccessPath
    rhs_path: AccessPath


def first_mismatch(
    lhs: Any, rhs: Any, map_free_vars: bool = False, skip_tensor_content: bool = False
) -> Mismatch | None:
    """Find where two values first differ. `map_free_vars` pairs up unbound variables too.

    As in TVM, and unlike in `structural_equal`, a buffer that nothing declares is paired with
    whichever buffer of its shape stands opposite.
    """
    found = _compare(lhs, rhs, map_free_vars, skip_tensor_content, pairs_buffers=True)
    if found is None:
        return None
    a, b, _, trail = found
    left: list[_Step] = []
    right: list[_Step] = []
    while trail is not None:
        trail, kind, left_key, right_key = trail
        left.append(("missing" if a is _ABSENT and not left else kind, left_key))
        right.append(("missing" if b is _ABSENT and not right else kind, right_key))
    return Mismatch(a, b, AccessPath(tuple(left[::-1])), AccessPath(tuple(right[::-1])))


def _compare(
    lhs: Any, rhs: Any, map_free_vars: bool, skip_tensor_content: bool, pairs_buffers: bool = False
) -> _Pair | None:
    partner: dict[int, Node] = {}
    taken: set[int] = set()
    compared: set[tuple[int, int]] = set()
    stack: list[_Pair] = [(lhs, rhs, map_free_vars, None)]
    while stack:
        a, b, binds, trail = pair = stack.pop()
        parts: list[_Pair] = []
        if isinstance(a, Node):
            same = type(a) is type(b)
            if same and a.is_variable:
                if id(a) in partner:
                    same = partner[id(a)] is b
                elif same := id(b) not in taken and (binds or a is b):
                    partner[id(a)] = b
                    taken.add(id(b))
            if same and (id(a), id(b)) not in compared:
                compared.add((id(a), id(b)))
                may_define = pairs_buffers or not a.is_atom
                parts = [
                    (x, y, binds or (defines and may_define), (trail, "attr", name, name))
                    for (name, x, defines), (_, y, _) in zip(
                        a.compared(), b.compared(), strict=True
                    )
                ]
        elif isinstance(a, tuple | list):
            if same := isinstance(b, tuple | list):
                items = enumerate(zip_longest(a, b, fillvalue=_ABSENT))
                parts = [(x, y, binds, (trail, "item", i, i)) for i, (x, y) in items]
        elif isinstance(a, dict):
            if same := isinstance(b, dict):
                keys = {partner.get(id(key), key): key for key in a}
                parts = [
                    (a[own], b.get(key, _ABSENT), binds, (trail, "item", own, key))
                    for key, own in keys.items()
                ]
                parts += [(_ABSENT, b[k], binds, (trail, "item", k, k)) for k in b if k not in keys]
        else:
            same = a is not _ABSENT and _same_leaf(a, b, skip_tensor_content)
        if not same:
            return pair
        stack += reversed(parts)
    return None


def _same_leaf(a: Any, b: Any, skip_tensor_content: bool) -> bool:
    if isinstance(a, Tensor):
        if not isinstance(b, Tensor) or (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return a is b or skip_tensor_content or np.array_equal(_bytes(a), _bytes(b))
    if isinstance(a, float):
        return isinstance(b, float) and _float_bits(a) == _float_bits(b)
    return not isinstance(b, Node | Tensor | float) and bool(a == b)


def _bytes(tensor: Tensor) -> Any:
    return tensor.array.reshape(-1).view(np.uint8)


def _float_bits(value: float) -> bytes:
    """Tell 0.0 from -0.0, and let every NaN equal every other."""
    return struct.pack("d", value) if value == value else b"nan"


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    return _compare(lhs, rhs, map_free_vars, False) is None


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise an error that shows the first difference, if there is one."""
    mismatch = first_mismatch(lhs, rhs, map_free_vars)
    if mismatch is None:
        return
    steps = mismatch.lhs_path.steps
    left, right = _shown(mismatch.lhs), _shown(mismatch.rhs)
    lines = [f"the two sides differ at {mismatch.lhs_path}", f"left:  {left}", f"right: {right}"]
    if type(mismatch.lhs) is not type(mismatch.rhs):
        if _ABSENT is not mismatch.lhs and _ABSENT is not mismatch.rhs:
            lines[0] += f", which is {type(mismatch.lhs).__name__} on the left"
            lines[0] += f" and {type(mismatch.rhs).__name__} on the right"
    elif isinstance(mismatch.lhs, Node) and mismatch.lhs.is_variable:
        lines[0] += ", where the variables are not bound in the same place"
    # A number or a name says little alone, so climb until there is something to read.
    for depth in reversed(range(len(steps))):
        if min(len(left), len(right)) > 30:
            break
        left = _shown(_part(lhs, steps[:depth]))
        right = _shown(_part(rhs, mismatch.rhs_path.steps[:depth]))
        lines[3:] = [f"within {AccessPath(steps[:depth])}", f"left:  {left}", f"right: {right}"]
    raise BadValueError("\n".join(lines))


def _part(value: Any, steps: tuple[_Step, ...]) -> Any:
    for kind, key in steps:
        value = {name: x for name, x, _ in value.compared()}[key] if kind == "attr" else value[key]
    return value


def _shown(value: Any) -> str:
    lines = repr(value).splitlines()
    rest = [f"... ({len(lines) - _SHOWN_LINES} more lines)"] * (len(lines) > _SHOWN_LINES)
    return "\n       ".join(line[:300] for line in lines[:_SHOWN_LINES] + rest)


def structural_hash(value: Any, map_free_vars: bool = False) -> int:
    """A hash that equal values share. With no free variable, it is the same in every process."""
    known: dict[int, int] = {}
    variables = 0
    # The hash of each container is built up in `hashes` while its parts are taken from `parts`.
    item: Any = None
    hashes: list[int] = []
    parts: Iterator[tuple[Any, Any, bool]] = iter([(None, value, False)])
    binds = map_free_vars
    outer: list[tuple[Any, list[int], Iterator[tuple[Any, Any, bool]], bool]] = []
    while True:
        for _, part, defines in parts:
            if part is None:
                hashes.append(0)
            elif id(part) in known:
                hashes.append(known[id(part)])
            elif not isinstance(part, _COMPOUND):
                hashes.append(_hash_leaf(part))
            elif not isinstance(part, Node) and not part:
                hashes.append(1)
            else:
                outer.append((item, hashes, parts, binds))
                item, hashes, binds = part, [], binds or defines
                if isinstance(part, Node):
                    hashes.append(_hash_text(part.type_key))
                    if part.is_variable:
                        variables += 1
                        hashes.append(variables if binds else id(part))
                        known[id(part)] = hashes[-1]
                    parts = iter(part.compared())
                    break
                if isinstance(part, dict):
                    keyed = {known.get(id(k)) or _hash_leaf(k): x for k, x in part.items()}
                    hashes += sorted(keyed)
                    part = [keyed[key] for key in hashes]
                parts = zip(repeat(None), part, repeat(False))
                break
        else:
            combined = hash(tuple(hashes))
            if not outer:
                return combined & 0xFFFF_FFFF_FFFF_FFFF
            if isinstance(item, Node):
                known[id(item)] = combined
            item, hashes, parts, binds = outer.pop()
            hashes.append(combined)


@lru_cache(1024)
def _hash_text(text: str) -> int:
    """Python's own hash of a string differs from one process to the next."""
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _hash_leaf(value: Any) -> int:
    if isinstance(value, str):
        return _hash_text(value)
    if isinstance(value, int):
        return hash(value)
    if isinstance(value, float):
        return zlib.crc32(_float_bits(value))
    if isinstance(value, Tensor):
        flat = value.array.reshape(-1)
        sample = flat[:: max(1, flat.size // _HASHED_ELEMENTS)]
        return hash((*value.shape, zlib.crc32(sample.tobytes())))
    if isinstance(value, Node):
        return id(value)
    return _hash_text(str(value))


class StructuralKey:
    """Wraps a value so that dicts and sets compare it structurally."""

    __slots__ = ("_hash", "map_free_vars", "value")

    def __init__(self, value: Any, map_free_vars: bool = False) -> None:
        self.value, self.map_free_vars = value, map_free_vars
        self._hash = structural_hash(value, map_free_vars)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StructuralKey) and structural_equal(
            self.value, other.value, self.map_free_vars
        )
