"""Static types, which TensorIR's variables and functions carry."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.dtype import DataType
from treadle.ir.node import Node, node
from treadle.ir.structural import structural_equal, structural_hash


@node()
class Structural(Node):
    """A node that is a value: `==` and `hash` look at its structure."""

    def __eq__(self, other: object) -> bool:
        return self is other or structural_equal(self, other)

    def __hash__(self) -> int:
        return structural_hash(self)


@node()
class Type(Structural):
    pass


@node("ir.PrimType")
class PrimType(Type):
    dtype: DataType


@node("ir.PointerType")
class PointerType(Type):
    element_type: Type
    storage_scope: str = ""

    def _finish(self) -> None:
        self._set("storage_scope", self.storage_scope or "global")


@node("ir.TupleType")
class TupleType(Type):
    fields: Sequence[Type]


@node("ir.FuncType")
class FuncType(Type):
    arg_types: Sequence[Type]
    ret_type: Type
