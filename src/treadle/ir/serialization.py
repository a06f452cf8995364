"""IR as JSON.

The text is `{"format": "treadle-ir", "version": 1, "nodes": [...], "root": value}`. A node is
`[type key, {field: value}]`, and refers only to nodes before it, so nesting stays shallow and
shared nodes stay shared. A value is a JSON scalar, a list, or a one-entry object whose key tells
its kind. Fields that are missing take their defaults.
"""

from __future__ import annotations

import base64
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import numpy as np

from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError, Error
from treadle.ir.attrs import DictAttrs
from treadle.ir.containers import Array, Map
from treadle.ir.expr import Op, RelaxExpr
from treadle.ir.node import NODE_TYPES, Node
from treadle.ir.span import Span
from treadle.ir.traversal import Steps, trampoline
from treadle.runtime.tensor import Tensor
from treadle.target import Target

FORMAT, VERSION = "treadle-ir", 1
_DIALECTS = (
    "treadle.tir",
    "treadle.relax",
    "treadle.relax.op",
    "treadle.relax.distributed",
    "treadle.algorithms.paged_attention",
)
_DEEPER = object()
_MAX_NESTING = 64
"""How deeply lists and maps may nest in one field. Nodes may nest to any depth."""


def save_json(root: Any, *, spans: bool = True) -> str:
    """Write a node, or a container of nodes, as text that `load_json` reads."""
    return _as_json(root, lambda content: base64.b64encode(content).decode(), spans)


def digest(root: Any, *, names: bool = True) -> str:
    """A cryptographic hash of all that `save_json` would write, weights included.

    Without `names`, it leaves out spans and whatever else structural equality ignores.
    """
    text = _as_json(root, lambda content: hashlib.sha256(content).hexdigest(), names, names)
    return hashlib.sha256(text.encode()).hexdigest()


def _as_json(root: Any, spell_bytes: Callable[[Any], str], spans: bool, names: bool = True) -> str:
    nodes: list[Any] = []
    references: dict[int, Any] = {}

    def at_once(value: Any) -> Any:
        """What needs no descent, or else `_DEEPER`."""
        if isinstance(value, Node):
            return references.get(id(value), _DEEPER)
        if isinstance(value, tuple | list | dict):
            return _DEEPER if value or isinstance(value, dict) else []
        return _encode_leaf(value, spell_bytes)

    def encode(value: Any) -> Steps[Any]:
        if isinstance(value, dict):
            return {"map": (yield encode(list(value.items())))}
        if not isinstance(value, Node):
            items = []
            for item in value:
                items.append((yield encode(item)) if (code := at_once(item)) is _DEEPER else code)
            return items
        fields = {}
        for name in _written_fields(value.type_key, spans, names):
            if (item := getattr(value, name)) is not None or name in value.argument_names:
                fields[name] = (yield encode(item)) if (code := at_once(item)) is _DEEPER else code
        references[id(value)] = {"node": len(nodes)}
        nodes.append([value.type_key, fields])
        return references[id(value)]

    [encoded] = trampoline(encode([root]))
    document = {"format": FORMAT, "version": VERSION, "nodes": nodes, "root": encoded}
    return json.dumps(document, check_circular=False)


@cache
def _written_fields(key: str, spans: bool, names: bool) -> list[str]:
    fields = [f.name for f in NODE_TYPES[key].node_fields if (f.saved if names else f.compare)]
    return [*fields, "span"] if spans else fields


def _encode_leaf(value: Any, spell_bytes: Callable[[Any], str]) -> Any:
    if isinstance(value, DataType):
        return {"dtype": str(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, Tensor):
        data = spell_bytes(value.array.reshape(-1).view(np.uint8))
        return {"tensor": [str(value.dtype), list(value.shape), data]}
    if isinstance(value, Target):
        return {"target": value.export()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadTypeError(f"a value of type {type(value).__name__} cannot be saved as JSON")


def load_json(json_str: str | bytes, *, dialects: Sequence[str] = _DIALECTS) -> Any:
    """Read what `save_json` wrote. Only the constructors of declared nodes are run.

    `dialects` are the modules that declare those, which are imported first.
    """
    for dialect in dialects:
        import_module(dialect)
    try:
        document = json.loads(
            json_str.removeprefix("\ufeff") if isinstance(json_str, str) else json_str
        )
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise BadValueError("this JSON was not written by Treadle's save_json")
        if document["version"] != VERSION:
            raise BadValueError(
                f"this JSON has format version {document['version']!r}, and this release of "
                f"Treadle reads version {VERSION}"
            )
        nodes: list[Node] = []
        for key, fields in document["nodes"]:
            nodes.append(_restore(key, {name: _decode(v, nodes) for name, v in fields.items()}))
        return _decode(document["root"], nodes)
    except Error:
        raise
    except RecursionError:
        raise BadValueError("malformed IR JSON: it is nested too deeply") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        AssertionError,
    ) as error:
        raise BadValueError(f"malformed IR JSON ({type(error).__name__}: {error})") from None


def make_node(type_key: str, /, **fields: Any) -> Node:
    """Build a node from the key under which JSON stores its class, and its fields."""
    return DictAttrs(fields) if type_key == DictAttrs.type_key else _restore(type_key, fields)


def _restore(key: str, fields: dict[str, Any]) -> Node:
    if key not in NODE_TYPES:
        raise BadValueError(f"there is no type of node {key!r}")
    cls = NODE_TYPES[key]
    if not isinstance(fields.get("span"), Span | None):
        raise BadTypeError(f"the span of a {key} is a Span, not {type(fields['span']).__name__}")
    # Most expressions get their struct info after construction.
    struct_info = None if "struct_info_" in cls.argument_names else fields.pop("struct_info_", None)
    restored = cls.from_arguments(**fields)
    if struct_info is not None:
        if not isinstance(struct_info, resolve_name("treadle.relax.struct_info:StructInfo")):
            raise BadTypeError(f"a {key} has a {type(struct_info).__name__} for its struct info")
        if isinstance(restored, RelaxExpr) and not isinstance(restored, Op):  # an Op is shared
            restored._set("struct_info_", struct_info)
    return restored


def _decode(value: Any, nodes: list[Node], depth: int = 0) -> Any:
    if depth > _MAX_NESTING:
        raise RecursionError
    match value:
        case list():
            return Array([_decode(item, nodes, depth + 1) for item in value])
        case {"node": int(index)} if index >= 0:
            return nodes[index]
        case {"map": pairs}:
            return Map(_decode(pairs, nodes, depth + 1))
        case {"dtype": str(name)}:
            return DataType(name)
        case {"float": str(text)}:
            return float(text)
        case {"tensor": [str(dtype), list(shape), str(data)]}:
            flat = np.frombuffer(base64.b64decode(data, validate=True), DataType(dtype).numpy)
            return Tensor(flat.reshape(shape).copy())
        case {"target": dict(config)}:
            return Target(config)
        case dict():
            raise ValueError(f"unknown kind of value {list(value)}")
    return value
