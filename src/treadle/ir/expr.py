"""The expressions that both IRs share: global names, primitive operators and functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from treadle.errors import BadKeyError, BadValueError
from treadle.ir.attrs import DictAttrs
from treadle.ir.late import late
from treadle.ir.node import Node, field, node
from treadle.runtime.registry import get_global_func

if TYPE_CHECKING:
    from treadle.relax.struct_info import StructInfo


@node()
class Printable(Node):
    """A node whose `repr` is its TVMScript."""

    def __repr__(self) -> str:
        return str(self.script())


@node()
class BaseExpr(Printable):
    pass


@node()
class RelaxExpr(BaseExpr):
    """An expression of the graph IR. Its struct info is written once, after construction."""

    struct_info_: StructInfo | None = field(init=False, saved=True)

    @classmethod
    def coerce(cls, value: Any) -> Any:
        return _to_relax(value)

    @property
    def struct_info(self) -> StructInfo:
        if self.struct_info_ is None:
            raise BadValueError(
                f"this {type(self).__name__} has no struct info yet: normalize it with a "
                "BlockBuilder first"
            )
        return self.struct_info_

    def set_struct_info(self, struct_info: StructInfo) -> Self:
        if self.struct_info_ is not None and self.struct_info_ != struct_info:
            raise BadValueError(
                f"the struct info of an expression is written once: it is {self.struct_info_}, "
                f"and cannot become {struct_info}"
            )
        self._set("struct_info_", struct_info)
        return self


_to_relax = late("treadle.relax.conversion:coerce_expr")


@node("ir.GlobalVar", atom=True)
class GlobalVar(RelaxExpr):
    """The name of a function in a module."""

    name_hint: str

    __call__ = late("treadle.relax.conversion:call_global")


@node("ir.Op", atom=True)
class Op(RelaxExpr):
    """A primitive operator. There is one object for each name."""

    name: str
    properties: dict[str, Any] = field(init=False)

    _registry: ClassVar[dict[str, Op]] = {}

    @classmethod
    def register(cls, name: str, **properties: Any) -> Op:
        """Create the operator if it is new, and add to its properties."""
        if name not in cls._registry:
            cls._registry[name] = cls(name)
            cls._registry[name]._set("properties", {})
        cls._registry[name].properties.update(properties)
        return cls._registry[name]

    @classmethod
    def get(cls, op_name: str) -> Op:
        if op_name not in cls._registry:
            raise BadKeyError(f"there is no operator {op_name!r}")
        return cls._registry[op_name]

    @classmethod
    def coerce(cls, value: Any) -> Any:
        return cls.get(value) if isinstance(value, str) else value

    @classmethod
    def from_arguments(cls, name: str, span: Any = None) -> Any:
        return cls.get(name)

    @classmethod
    def list_op_names(cls) -> list[str]:
        return list(cls._registry)

    def get_attr(self, attr_name: str) -> Any:
        return self.properties.get(attr_name)

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in self.properties

    def set_attr(self, attr_name: str, value: Any, plevel: int = 10) -> None:
        self.properties[attr_name] = value

    def reset_attr(self, attr_name: str) -> None:
        self.properties.pop(attr_name, None)

    def __repr__(self) -> str:
        return f"Op({self.name})"


def register_op_attr(op_name: str, attr_key: str, value: Any = None, level: int = 10) -> Any:
    """Set a property of an operator. Without `value`, this is a decorator."""

    def register(given: Callable[..., Any]) -> Callable[..., Any]:
        Op.register(op_name).set_attr(attr_key, given, level)
        return given

    return register if value is None else register(value)


@node("ir.EnvFunc", atom=True)
class EnvFunc(Node):
    """A registered Python function, held by its name so that it can be compared and saved."""

    name: str

    @classmethod
    def get(cls, name: str) -> EnvFunc:
        get_global_func(name)
        return cls(name)

    def __call__(self, *args: Any) -> Any:
        return get_global_func(self.name)(*args)


@node()
class BaseFunc(RelaxExpr):
    """A function of either IR. Each subclass has a field `attrs`."""

    __name__: str | None = field(init=False)
    """The name of the Python function that a script was written as. Comparison ignores it."""

    if TYPE_CHECKING:

        @property
        def attrs(self) -> DictAttrs: ...

    def with_attr(self, attr_key_or_dict: str | Mapping[str, Any], attr_value: Any = None) -> Self:
        if isinstance(attr_key_or_dict, str):
            return self.with_attrs({attr_key_or_dict: attr_value})
        return self.with_attrs(attr_key_or_dict)

    def with_attrs(self, attr_map: Mapping[str, Any] | DictAttrs) -> Self:
        return self.replace(attrs={**self.attrs, **attr_map})

    def without_attr(self, attr_key: str) -> Self:
        if attr_key not in self.attrs:
            return self
        return self.replace(attrs={k: v for k, v in self.attrs.items() if k != attr_key})
