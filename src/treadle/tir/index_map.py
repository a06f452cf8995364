"""IndexMap: a change of layout, as a function from old indices to new ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from treadle.dtype import DataType
from treadle.errors import BadTypeError, BadValueError
from treadle.ir.expr import Printable
from treadle.ir.late import late
from treadle.ir.node import Node, field, node
from treadle.ir.traversal import rewrite
from treadle.tir import op
from treadle.tir.buffer import BufferLoad
from treadle.tir.expr import Call, Cast, IntImm, PrimExpr, Var, index


@node("tir.IndexMap")
class IndexMap(Printable):
    """`inverse_index_map`, where given, is trusted in place of a derived inverse."""

    initial_indices: Sequence[Var] = field(binds=True)
    final_indices: Sequence[PrimExpr]
    inverse_index_map: IndexMap | None = field(default=None, compare=False)

    AXIS_SEPARATOR: ClassVar[str] = "axis_separator"
    """Among the new indices, this starts a group of axes with a physical dimension of its own."""

    @staticmethod
    def from_func(
        mapping_function: Callable[..., Any],
        ndim: int | None = None,
        inverse_index_map: Callable[..., Any] | IndexMap | None = None,
        *,
        index_dtype: str = "int64",
    ) -> IndexMap:
        """Call a function such as `lambda i: [i // 4, i % 4]`. One with `*args` needs `ndim`."""
        built, separators = IndexMap.from_func_with_separators(
            mapping_function, ndim, inverse_index_map, index_dtype=index_dtype
        )
        if separators:
            raise BadValueError("this map has axis separators: use from_func_with_separators")
        return built

    @staticmethod
    def from_func_with_separators(
        mapping_function: Callable[..., Any],
        ndim: int | None = None,
        inverse_index_map: Callable[..., Any] | IndexMap | None = None,
        *,
        index_dtype: str = "int64",
    ) -> tuple[IndexMap, list[int]]:
        """`from_func`, and the positions of the `AXIS_SEPARATOR`s among the new indices."""
        dtype = DataType(index_dtype)
        positional, named = _arguments(mapping_function, ndim, dtype)
        result = mapping_function(*positional, **named)
        final: list[PrimExpr] = []
        separators = []
        for item in result if isinstance(result, Sequence) else [result]:
            if isinstance(item, str) and item == IndexMap.AXIS_SEPARATOR:
                separators.append(len(final))
            else:
                final.append(index(item, dtype))
        if callable(inverse_index_map):
            inverse_index_map = IndexMap.from_func(inverse_index_map, len(final), index_dtype=dtype)
        return IndexMap([*positional, *named.values()], final, inverse_index_map), separators

    def _finish(self) -> None:
        for position in (*self.initial_indices, *self.final_indices):
            if not position.dtype.is_int:
                raise BadTypeError(f"an index map works on integers, not on {position.dtype}")

    def with_dtype(self, dtype: str) -> IndexMap:
        """The same map, computed in another type of integer."""
        kind = DataType(dtype)
        if all(i.dtype is kind for i in (*self.initial_indices, *self.final_indices)):
            return self
        fresh = {var: Var(var.name, kind) for var in self.initial_indices}

        def leaf(part: Node) -> Node | None:
            if isinstance(part, Var | IntImm | BufferLoad) and part.dtype.is_int:
                if isinstance(part, BufferLoad):
                    return op.cast(part.map_children(retyped), kind)
                return op.cast(fresh.get(part, part), kind)  # type: ignore[arg-type]
            return None

        def inner(part: Node) -> Node | None:
            if isinstance(part, Cast | Call) and part.dtype.is_int:
                return (
                    op.cast(part.value, kind)
                    if isinstance(part, Cast)
                    else part.replace(dtype=kind)
                )
            return None

        def retyped(part: Node) -> Any:
            return rewrite(part, inner, before=leaf)

        inverse = self.inverse_index_map and self.inverse_index_map.with_dtype(kind)
        return IndexMap(list(fresh.values()), list(map(retyped, self.final_indices)), inverse)

    map_indices = late("treadle.arith.index_maps:map_indices")
    map_shape = late("treadle.arith.index_maps:map_shape")
    map_ranges = late("treadle.arith.index_maps:map_ranges")
    map_tensor = late("treadle.arith.index_maps:map_tensor")
    inverse = late("treadle.arith.index_maps:inverse")
    non_surjective_inverse = late("treadle.arith.index_maps:non_surjective_inverse")
    is_equivalent_to = late("treadle.arith.index_maps:is_equivalent_to")


def _arguments(
    function: Callable[..., Any], ndim: int | None, dtype: DataType
) -> tuple[list[Var], dict[str, Var]]:
    """A variable for each of a function's parameters, under its name."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = {p.name: Var(p.name, dtype) for p in parameters if p.kind is p.KEYWORD_ONLY}
    for rest in (p.name for p in parameters if p.kind is p.VAR_POSITIONAL):
        if ndim is None:
            raise BadValueError(f"an index map that takes *{rest} needs `ndim`")
        names += [f"{rest}_{i}" for i in range(ndim - len(names) - len(named))]
    return [Var(name, dtype) for name in names], named
