"""How the names of the `tvm` tree resolve: on first use, under a second name, or to a refusal."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from treadle.errors import UnsupportedError

ALIASES: dict[str, str] = {}
"""Second names of modules. What lies under such a name lies under the first name too."""

RENAMED = {
    "SBlock": "Block",
    "SBlockRealize": "BlockRealize",
    "SBlockRV": "BlockRV",
    "SBlockScope": "BlockScope",
    "get_sblock_access_region": "get_block_access_region",
    "get_sblock_read_write_region": "get_block_read_write_region",
}
"""Names of TVM 0.24 and 0.25 for things that did not change. Each lives beside its old name."""

ABSENT: dict[str, dict[str, str]] = json.loads(Path(__file__).with_name("absent.json").read_bytes())
"""For each module, what TVM has under it and Treadle has not. `tools/list_absent.py` writes it.

`parts` are sub-modules that are the module itself here, as `tvm.ir.base` is `tvm.ir`. `modules`
import, with all under them, and refuse to be used. So do `names`, and classes' `members`.
"""


def _absent(module: str, kind: str) -> list[str]:
    return ABSENT.get(module, {}).get(kind, "").split()


_MEMBERS = [name.split(".") for module in ABSENT for name in _absent(module, "members")]
_REFUSAL = "{} is a part of TVM that Treadle leaves out"


class _LeftOut(ModuleType):
    """A module that Treadle does not have, or any name in one."""

    def __getattr__(self, name: str) -> _LeftOut:
        if name.startswith("_"):
            raise AttributeError(name)
        return _LeftOut(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(_REFUSAL.format(self.__name__))

    __getitem__ = __instancecheck__ = __mro_entries__ = __call__

    def __repr__(self) -> str:
        return f"<{self.__name__}, which Treadle leaves out>"


class _NoMemberError(UnsupportedError, AttributeError):
    """`hasattr` is still false."""


class _LeftOutMember:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, *owner: object) -> NoReturn:
        raise _NoMemberError(_REFUSAL.format(self._name))


def _add_members(value: Any) -> Any:
    for owner, member in _MEMBERS if isinstance(value, type) else ():
        if owner == value.__name__ and not hasattr(value, member):
            setattr(value, member, _LeftOutMember(f"{owner}.{member}"))
    return value


def lazy(package: str, **names: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for attributes that load on first use, each as "module:attribute"."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        setattr(sys.modules[package], name, _add_members(resolve_name(names[name])))
        return getattr(sys.modules[package], name)

    return find


def add_part(package: str, part: str) -> None:
    ALIASES[f"{package}.{part}"] = package
    # Were it imported later, Python would bind the module over a function of its name.
    sys.modules[f"{package}.{part}"] = sys.modules[package]


def complete(package: str) -> None:
    """Let a module that has been loaded find its sub-modules, its new names and what is absent."""
    module, parts = sys.modules[package], _absent(package, "parts")
    own = vars(module).get("__getattr__", lazy(package))
    for value in vars(module).values():
        _add_members(value)
    for part in parts:
        add_part(package, part)
    for name in vars(module).keys() & {x.removeprefix(f"{package}.") for x in ABSENT}:
        import_module(f"{package}.{name}")  # which may be one of Treadle's, and not complete yet
    if parts or _absent(package, "modules"):
        vars(module).setdefault("__path__", [])

    def find(name: str) -> Any:
        try:
            return own(name)
        except AttributeError:
            if name in RENAMED and hasattr(module, RENAMED[name]):
                return getattr(module, RENAMED[name])
            if name in _absent(package, "names"):
                return _LeftOut(f"{package}.{name}")
            if name in parts:
                return module
            is_package = "__path__" in vars(module)
            if (
                is_package
                and name.isidentifier()
                and name[0] != "_"
                and find_spec(f"{package}.{name}")
            ):
                return import_module(f"{package}.{name}")
            raise

    vars(module)["__getattr__"] = find


def _is_under(name: str, package: str) -> bool:
    return name == package or name.startswith(package + ".")


def _aliased(name: str) -> str | None:
    """The first name of a module that this is a second name of."""
    parent, _, last = name.rpartition(".")
    if last in _absent(parent, "modules"):
        return None
    for alias in sorted(ALIASES, key=len, reverse=True):
        if _is_under(name, alias):
            return ALIASES[alias] + name.removeprefix(alias)
    return None


class _FileLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        complete(self.name)


class Finder:
    """The import hook for a package's modules: those with a file, in `ALIASES` or in `ABSENT`."""

    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_under(name, self._package):
            return None
        parent, _, last = name.rpartition(".")
        if first := _aliased(name):
            exists = find_spec(first) is not None
        elif (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _FileLoader(name, spec.origin)
            return spec
        else:
            exists = last in _absent(parent, "modules") or isinstance(sys.modules[parent], _LeftOut)
        return ModuleSpec(name, self, is_package=True) if exists else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if _aliased(spec.name) else _LeftOut(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if first := _aliased(module.__name__):
            sys.modules[module.__name__] = import_module(first)
            if module.__name__ in ABSENT:
                complete(module.__name__)
