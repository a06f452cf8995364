"""Structural equality and hashing: the same program, up to the names of bound variables."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.errors import BadValueError
from treadle.ir.node import Node
from treadle.runtime.tensor import Tensor

_HASHED_ELEMENTS = 256
"""A tensor's hash reads this many elements, so that hashing a model does not read its weights."""

_Path = tuple["_Path", str | int] | None
_Pair = tuple[Any, Any, bool, _Path]
"""Two values to compare, whether they are in a binding position, and how they were reached."""


@dataclass(frozen=True)
class Mismatch:
    """The first difference. A step of `path` is a field's name, or a position in a sequence."""

    path: tuple[str | int, ...]
    lhs: Any
    rhs: Any

    def __str__(self) -> str:
        return "<root>" + "".join(f".{s}" if isinstance(s, str) else f"[{s}]" for s in self.path)


def first_mismatch(
    lhs: Any, rhs: Any, map_free_vars: bool = False, skip_tensor_content: bool = False
) -> Mismatch | None:
    """Find where two values first differ. `map_free_vars` pairs up unbound variables too."""
    partner: dict[int, Node] = {}
    taken: set[int] = set()
    compared: set[tuple[int, int]] = set()
    stack: list[_Pair] = [(lhs, rhs, map_free_vars, None)]
    while stack:
        a, b, binds, path = stack.pop()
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
                parts = [
                    (x, y, binds or defines, (path, name))
                    for (name, x, defines), (_, y, _) in zip(
                        a.compared(), b.compared(), strict=True
                    )
                ]
        elif isinstance(a, tuple | list):
            if same := isinstance(b, tuple | list) and len(a) == len(b):
                parts = [(x, b[i], binds, (path, i)) for i, x in enumerate(a)]
        elif isinstance(a, dict):
            keys = {key: partner.get(id(key), key) for key in a}
            if same := isinstance(b, dict) and b.keys() == set(keys.values()):
                parts = [(x, b[keys[k]], binds, (path, _key_name(k))) for k, x in a.items()]
        else:
            same = _same_leaf(a, b, skip_tensor_content)
        if not same:
            return Mismatch(tuple(reversed(list(_steps(path)))), a, b)
        stack += reversed(parts)
    return None


def _key_name(key: Any) -> str:
    return str(getattr(key, "name", key))


def _steps(path: _Path) -> Iterator[str | int]:
    while path is not None:
        path, step = path
        yield step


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
    return first_mismatch(lhs, rhs, map_free_vars) is None


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    """Raise an error that shows the first difference, if there is one."""
    mismatch = first_mismatch(lhs, rhs, map_free_vars)
    if mismatch is not None:
        raise BadValueError(
            f"the two sides are not structurally equal: at {mismatch}, the left has\n"
            f"{mismatch.lhs!r}\nand the right has\n{mismatch.rhs!r}\n\n"
            f"The left side is\n{lhs!r}\n\nThe right side is\n{rhs!r}"
        )


def structural_hash(value: Any, map_free_vars: bool = False) -> int:
    """A hash that equal values share. With no free variable, it is the same in every process."""
    known: dict[int, int] = {}
    variables = 0
    results: list[int] = []
    # An entry with a count combines that many results, once they are there.
    stack: list[tuple[Any, bool, int | None]] = [(value, map_free_vars, None)]
    while stack:
        item, binds, count = stack.pop()
        if count is not None:
            start = len(results) - count
            combined = hash(tuple(results[start:]))
            results[start:] = [combined]
            if isinstance(item, Node):
                known[id(item)] = combined
            continue
        parts: list[tuple[Any, bool]]
        if isinstance(item, Node):
            if id(item) in known:
                results.append(known[id(item)])
                continue
            parts = [(item.type_key, False), *((x, binds or d) for _, x, d in item.compared())]
            if item.is_variable:
                variables += 1
                known[id(item)] = variables if binds else id(item)
                parts.append((known[id(item)], False))
        elif isinstance(item, tuple | list):
            parts = [(x, binds) for x in item]
        elif isinstance(item, dict):
            keyed = {known.get(id(k)) or _hash_leaf(k): x for k, x in item.items()}
            parts = [(pair, binds) for pair in sorted(keyed.items(), key=lambda pair: pair[0])]
        else:
            results.append(_hash_leaf(item))
            continue
        stack.append((item, binds, len(parts)))
        stack += [(part, defines, None) for part, defines in reversed(parts)]
    return results[0] & 0xFFFF_FFFF_FFFF_FFFF


def _hash_leaf(value: Any) -> int:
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
    return zlib.crc32(str(value).encode(errors="surrogatepass"))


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
