"""IRModule: a mutable collection of named functions. Passes copy it before they change it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import BadKeyError, BadTypeError, BadValueError
from treadle.ir.attrs import NO_ATTRS, DictAttrs
from treadle.ir.expr import BaseFunc, GlobalVar, Printable, RelaxExpr
from treadle.ir.late import late
from treadle.ir.node import field, node
from treadle.ir.type import Structural
from treadle.target import Target

_as_function = late("treadle.relax.conversion:as_function")


@node()
class GlobalInfo(Structural):
    """Something that a whole module refers to, such as a device."""


@node("ir.DummyGlobalInfo")
class DummyGlobalInfo(GlobalInfo):
    pass


@node("ir.VDevice")
class VDevice(GlobalInfo):
    """A virtual device: a target, which of its devices, and a memory scope."""

    target: Target | None = None
    vdevice_id: int = 0
    memory_scope: str = "global"


class _GlobalName(str):
    """Modules pair their functions by name. In a path, the name shows as the key that it is."""

    def __repr__(self) -> str:
        return f'I.GlobalVar("{self}")'


@node("ir.IRModule")
class IRModule(Printable):
    functions: dict[GlobalVar, BaseFunc]
    attrs: DictAttrs = NO_ATTRS
    global_infos: Mapping[str, Sequence[GlobalInfo]] = None  # type: ignore[assignment]
    global_var_map: dict[str, GlobalVar] = field(init=False)
    __name__: str | None = field(init=False)

    def __init__(
        self,
        functions: Mapping[Any, BaseFunc] | None = None,
        attrs: Mapping[str, Any] | DictAttrs | None = None,
        global_infos: Mapping[str, Sequence[GlobalInfo]] | None = None,
    ) -> None:
        self._initialise({}, attrs, global_infos)
        for name, func in (functions or {}).items():
            self[name] = func

    def _finish(self) -> None:
        self._set("global_var_map", {var.name_hint: var for var in self.functions})

    def compared(self) -> list[tuple[str, Any, bool]]:
        by_name = {_GlobalName(var.name_hint): func for var, func in self.functions.items()}
        return [
            ("functions", by_name, False),
            ("attrs", self.attrs, False),
            ("global_infos", self.global_infos, False),
        ]

    @staticmethod
    def from_expr(expr: RelaxExpr, functions: Mapping[Any, BaseFunc] | None = None) -> IRModule:
        """A module whose entry, `main` unless it has a `global_symbol`, is or computes `expr`."""
        func = expr if isinstance(expr, BaseFunc) else _as_function(expr)
        return IRModule({**(functions or {}), func.attrs.get("global_symbol", "main"): func})

    def __getitem__(self, var: str | GlobalVar) -> Any:
        return self.functions[self.get_global_var(_name_of(var))]

    def __setitem__(self, var: str | GlobalVar, func: BaseFunc) -> None:
        name = _name_of(var)
        if not isinstance(func, BaseFunc):
            raise BadTypeError(f"a module holds functions, but {name!r} is {type(func).__name__}")
        fresh = var if isinstance(var, GlobalVar) else GlobalVar(name)
        known = self.global_var_map.setdefault(name, fresh)
        if isinstance(var, GlobalVar) and known is not var:
            raise BadValueError(f"the module already has another global variable named {name!r}")
        self.functions[known] = func

    def __delitem__(self, var: str | GlobalVar) -> None:
        del self.functions[self.get_global_var(_name_of(var))]
        del self.global_var_map[_name_of(var)]

    def __contains__(self, var: str | GlobalVar) -> bool:
        return var in (self.global_var_map if isinstance(var, str) else self.functions)

    def get_global_var(self, name: str) -> GlobalVar:
        if name not in self.global_var_map:
            known = sorted(self.global_var_map)
            raise BadKeyError(f"the module has no function {name!r}; it has {known}")
        return self.global_var_map[name]

    def get_global_vars(self) -> list[GlobalVar]:
        return [self.global_var_map[name] for name in sorted(self.global_var_map)]

    def functions_items(self) -> list[tuple[GlobalVar, BaseFunc]]:
        """The functions, in the order of their names."""
        return [(var, self.functions[var]) for var in self.get_global_vars()]

    def update(self, other: IRModule | Mapping[Any, BaseFunc]) -> None:
        """Add the functions of `other`, in place of any with the same names."""
        for var, func in (
            other if isinstance(other, IRModule) else IRModule(other)
        ).functions_items():
            self[self.global_var_map.get(var.name_hint, var)] = func

    def update_func(self, var: GlobalVar, func: BaseFunc) -> None:
        self[var] = func

    def update_global_info(self, name: str, global_info: Sequence[GlobalInfo]) -> None:
        changed = self.replace(global_infos={**self.global_infos, name: global_info})
        self._set("global_infos", changed.global_infos)

    replace_global_vars = late("treadle.relax.substitution:replace_global_vars")

    def clone(self) -> IRModule:
        return self.from_arguments(self.functions, self.attrs, self.global_infos)

    __copy__ = clone

    def get_attr(self, attr_key: str) -> Any:
        return self.attrs.get(attr_key)

    def with_attr(self, attr_key: str, attr_value: Any) -> IRModule:
        return self.with_attrs({attr_key: attr_value})

    def with_attrs(self, attr_map: Mapping[str, Any] | DictAttrs) -> IRModule:
        return self.replace(attrs={**self.attrs, **attr_map})

    def without_attr(self, attr_key: str) -> IRModule:
        return self.replace(attrs={k: v for k, v in self.attrs.items() if k != attr_key})


def _name_of(var: str | GlobalVar) -> str:
    if not isinstance(var, str | GlobalVar):
        raise BadTypeError(f"a function is named by a str or a GlobalVar, not {type(var).__name__}")
    return var if isinstance(var, str) else var.name_hint
