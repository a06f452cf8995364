"""Nodes: immutable, slotted records that are declared once.

    @node("tir.While")
    class While(Stmt):
        condition: PrimExpr
        body: Stmt

From that, `While` has a constructor that checks and converts its arguments by their annotations,
and is understood by traversal, structural equality, hashing and JSON.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_changes
from functools import partial
from operator import is_
from types import NoneType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

from treadle.errors import BadTypeError
from treadle.ir.coercion import MismatchError, coercion
from treadle.ir.containers import Array, Map
from treadle.ir.late import late

if TYPE_CHECKING:
    from treadle.ir.span import Span

N = TypeVar("N", bound="Node")
_REQUIRED: Any = inspect.Parameter.empty
_PLAIN_TYPES = (str, int, float, bool)
_new = object.__new__

NODE_TYPES: dict[str, type[Node]] = {}
"""Every declared node class, by the key under which JSON stores it."""


@dataclass(frozen=True)
class Field:
    """What the declaration says of one field. See `field`."""

    default: Any = _REQUIRED
    init: bool = True
    compare: bool = True
    binds: bool = False
    saved: bool = False
    name: str = ""
    annotation: Any = None
    module: str = ""

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED


def field(
    *,
    default: Any = _REQUIRED,
    init: bool = True,
    compare: bool = True,
    binds: bool = False,
    saved: bool = False,
) -> Any:
    """Qualify a field.

    `binds`: variables first met here are defined here, so equality pairs them up.
    `compare=False`: equality and hashing ignore the field, as they do a name.
    `init=False`: the field is no argument, but a fact that starts as `default` and that `_finish`
    or a cache sets. It is neither traversed nor compared, and JSON keeps it only if `saved`.
    """
    return Field(default, init, compare and init, binds, saved or init)


class Node:
    """The base of every IR node. Each constructor takes an optional `span` after the fields."""

    __slots__ = ("span",)
    span: Span | None

    type_key: ClassVar[str]
    node_fields: ClassVar[tuple[Field, ...]] = ()
    argument_names: ClassVar[tuple[str, ...]] = ()
    is_atom: ClassVar[bool] = False
    """Traversals visit an atom, such as a variable or a buffer, but do not enter it."""
    is_variable: ClassVar[bool] = False
    """A variable equals another only where the two are bound in the same place."""

    def _initialise(self, *args: Any, **kwargs: Any) -> None:
        """Convert and store the arguments. A class with a constructor of its own calls this."""
        raise BadTypeError(f"{type(self).__name__} is abstract")

    def _finish(self) -> None:
        """Check the fields against each other, and `_set` those that derive from them."""

    _set = object.__setattr__

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable; use replace({name}=...)")

    @classmethod
    def from_arguments(cls, *args: Any, **kwargs: Any) -> Self:
        """Build a node from its declared fields, whatever its public constructor takes."""
        built = object.__new__(cls)
        built._initialise(*args, **kwargs)
        return built

    def replace(self, **changes: Any) -> Self:
        """Return a node with some fields changed, or this one if they are what it has."""
        for name, value in changes.items():
            if getattr(self, name) is not value:
                return self._replaced(**changes)
        return self

    def _replaced(self, **changes: Any) -> Self:
        raise NotImplementedError  # `_derive` writes it

    def children(self) -> list[Node]:
        """The nodes that the fields hold, in the order of the declaration."""
        raise NotImplementedError  # `_derive` writes it

    def map_children(self, change: Callable[[Any], Any]) -> Self:
        """Return a node with `change` applied to each child, or this one if nothing changed."""
        raise NotImplementedError  # `_derive` writes it

    def compared(self) -> list[tuple[str, Any, bool]]:
        """The name, value and `binds` flag of what equality looks at, in the order it does."""
        return self._compared()

    def _compared(self) -> list[tuple[str, Any, bool]]:
        raise NotImplementedError  # `_derive` writes it

    def same_as(self, other: object) -> bool:
        return self is other

    script = late("treadle.script.printer:script")
    show = late("treadle.script.printer:show")

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.argument_names)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_save_json(self),)


_save_json = late("treadle.ir.serialization:save_json")
_load_json = late("treadle.ir.serialization:load_json")


def _unpickle(text: str) -> Any:
    return _load_json(text)


def _nodes_in(value: Any) -> list[Node]:
    if isinstance(value, Node):
        return [value]
    parts = value.items() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return [found for part in parts for found in _nodes_in(part)]


def _map_items(items: Sequence[Node], change: Callable[[Any], Any]) -> Any:
    changed = [change(item) for item in items]
    return items if all(map(is_, changed, items)) else Array(changed)


def _map_nodes(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Node):
        return change(value)
    if isinstance(value, list | tuple):
        items = [change(x) if isinstance(x, Node) else _map_nodes(x, change) for x in value]
        if not all(map(is_, items, value)):
            return Array(items)
    elif isinstance(value, dict) and value:
        pairs = tuple(value.items())
        changed = _map_nodes(pairs, change)
        if changed is not pairs:
            return Map(changed)
    return value


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def node(
    key: str | None = None, *, atom: bool = False, variable: bool = False
) -> Callable[[type[N]], type[N]]:
    """Declare a node class. Its annotated names, after those of its bases, are its fields.

    `key` names the class in JSON; a class without one is only a base for others.
    """

    def declare(draft: type[N]) -> type[N]:
        namespace = dict(vars(draft))
        fields = {f.name: f for base in draft.__bases__ for f in getattr(base, "node_fields", ())}
        inherited = set(fields)
        for name, annotation in inspect.get_annotations(draft).items():
            if "ClassVar" not in str(annotation):
                given = namespace.pop(name, _REQUIRED)
                spec = given if isinstance(given, Field) else field(default=given)
                fields[name] = with_changes(
                    spec, name=name, annotation=annotation, module=draft.__module__
                )
        for name in ("__dict__", "__weakref__"):
            namespace.pop(name, None)
        namespace["__slots__"] = tuple(name for name in fields if name not in inherited)
        namespace["__qualname__"] = draft.__qualname__
        namespace["node_fields"] = tuple(fields.values())
        namespace["argument_names"] = tuple(f.name for f in fields.values() if f.init)
        cls: Any = type(draft.__name__, draft.__bases__, namespace)
        _retarget_super(namespace.values(), draft, cls)
        cls.is_variable |= variable
        cls.is_atom |= atom or variable
        if key is not None:
            cls.type_key = key
            NODE_TYPES[key] = cls
            _derive_on_first_use(cls)
        return cls  # type: ignore[no-any-return]

    return declare


def _retarget_super(members: Iterable[Any], draft: type, cls: type) -> None:
    """Slots need a new class, but `super()` in the methods still names the draft."""
    for member in members:
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if inspect.isfunction(function) and "__class__" in function.__code__.co_freevars:
            assert function.__closure__ is not None
            cell = function.__closure__[function.__code__.co_freevars.index("__class__")]
            if cell.cell_contents is draft:
                cell.cell_contents = cls


def _derive_on_first_use(cls: Any) -> None:
    """Put off generating the constructor: annotations may name later classes, and it takes time."""

    def install(initialise: Any) -> None:
        initialise.is_derived = True
        cls._initialise = initialise
        if cls.__init__ is object.__init__ or hasattr(cls.__init__, "is_derived"):
            cls.__init__ = initialise

    def first_use(self: Node, *args: Any, **kwargs: Any) -> None:
        derived = _derive(cls)
        for name in ("_compared", "_replaced", "children", "map_children"):
            if name not in vars(cls):
                setattr(cls, name, derived[name])
        install(derived["__init__"])
        cls._initialise(self, *args, **kwargs)

    install(first_use)


def field_type(spec: Field) -> Any:
    """Evaluate a field's annotation, in the module that declares it."""
    if isinstance(spec.annotation, str):
        return eval(spec.annotation, vars(sys.modules[spec.module]))
    return spec.annotation


def _derive(cls: type[Node]) -> dict[str, Any]:
    """Write the constructor and the traversals as straight-line code: none is hotter."""
    scope: dict[str, Any] = {"_nodes_in": _nodes_in, "_map_nodes": _map_nodes, "_KEPT": object()}
    scope |= {"_map_items": _map_items, "_isinstance": isinstance, "_new": partial(_new, cls)}
    scope["_set_span"] = vars(Node)["span"].__set__
    parameters, children, mapped, facts, stored = [], [], {}, [], {}
    for spec in cls.node_fields:
        name = spec.name
        scope[f"_set_{name}"] = inspect.getattr_static(cls, name).__set__
        scope[f"_default_{name}"] = None if spec.required else spec.default
        if not spec.init:
            facts.append(f"    _set_{name}(self, _default_{name})")
            continue
        declared = field_type(spec)
        scope[f"_type_{name}"], scope[f"_to_{name}"] = declared, _converter(cls, spec, declared)
        parameters.append(name if spec.required else f"{name}=_default_{name}")
        plain = get_args(declared)[0] if get_args(declared)[1:] == (NoneType,) else declared
        shortcut = f"{name} if _isinstance({name}, _type_{name}) else "
        stored[name] = f"{shortcut * _is_class(plain)}_to_{name}({name})"
        if (traversals := _traversals(declared, f"self.{name}")) is not None:
            children.append(traversals[0])
            mapped[name] = traversals[1]
    stored["span"] = "span"
    finish = facts + ["    self._finish()"] * (cls._finish is not Node._finish)
    compared = (f"({f.name!r}, self.{f.name}, {f.binds})" for f in cls.node_fields if f.compare)
    lines = [
        f"def __init__({', '.join(['self', *parameters, 'span=None'])}):",
        *(f"    _set_{name}(self, {value})" for name, value in stored.items()),
        *finish,
        f"def _replaced(_old, *, {', '.join(f'{name}=_KEPT' for name in stored)}):",
        "    self = _new()",
        *(
            f"    _set_{name}(self, _old.{name} if {name} is _KEPT or {name} is _old.{name} "
            f"else {value})"
            for name, value in stored.items()
        ),
        *finish,
        "    return self",
        f"def _compared(self): return [{', '.join(compared)}]",
        f"def children(self): return [{', '.join(children)}]",
        "def map_children(self, _change):",
        *(f"    {name} = {value}" for name, value in mapped.items()),
        f"    if {' and '.join(f'{name} is self.{name}' for name in mapped) or True}: return self",
        f"    return _replaced(self, {', '.join(f'{name}={name}' for name in mapped)})",
    ]
    exec("\n".join(lines), scope)
    scope["__init__"].__qualname__ = cls.__name__
    return scope


def _is_class(declared: Any, of: type | tuple[type, ...] = object) -> bool:
    return isinstance(declared, type) and declared is not Any and issubclass(declared, of)


def _traversals(declared: Any, value: str) -> tuple[str, str] | None:
    """Code that lists the nodes in a field, and code that maps them; None if it has none."""
    origin, parts = get_origin(declared), get_args(declared)
    if _is_class(declared, Node):
        return value, f"_change({value})"
    if origin is Sequence and _is_class(parts[0], Node):
        return f"*{value}", f"{value} and _map_items({value}, _change)"
    if _is_class(parts[0] if origin is Sequence else declared, _PLAIN_TYPES):
        return None
    is_bare = f"not {value}" if origin in (Mapping, Sequence) else f"{value} is None"
    return (
        f"*(() if {is_bare} else _nodes_in({value}))",
        f"{value} if {is_bare} else _map_nodes({value}, _change)",
    )


def _converter(cls: type[Node], spec: Field, declared: Any) -> Callable[[Any], Any]:
    convert = coercion(declared)

    def checked(value: Any) -> Any:
        try:
            return convert(value)
        except MismatchError as mismatch:
            expected = getattr(spec.annotation, "__name__", spec.annotation)
            got = type(mismatch.args[0]).__name__
            raise BadTypeError(
                f"{cls.__name__}: `{spec.name}` takes {expected}, not {got}"
            ) from None

    return checked
