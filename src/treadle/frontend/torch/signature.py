"""A graph's inputs as the parameters of a function, with one variable for each of its symbols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from treadle import relax, tir
from treadle.dtype import FLOAT64, INT64
from treadle.frontend.building.builder import Builder
from treadle.frontend.building.naming import NamedSizes
from treadle.frontend.building.values import Value
from treadle.frontend.torch.formulas import read_formula
from treadle.frontend.torch.numbers import item, plain
from treadle.frontend.torch.tensors import read_dtype
from treadle.ir.names import NameSupply
from treadle.tir import PrimExpr

_NUMBERS = {torch.SymInt: INT64, torch.SymFloat: FLOAT64}
SYMBOLIC_NUMBERS = tuple(_NUMBERS)


def symbolic_axes(traced: Any) -> dict[int, Any]:
    """The SymPy expression of each extent of a tensor that is not fixed."""
    shape = traced.shape if isinstance(traced, torch.Tensor) else ()
    exprs = {axis: n.node.expr for axis, n in enumerate(shape) if isinstance(n, torch.SymInt)}
    return {axis: expr for axis, expr in exprs.items() if expr.free_symbols}


class Signature:
    """`labels` has a name or an expression for some symbols. The rest are named for an axis.

    An integer is a tensor with no axes, unless the function `takes_scalars`: it is then a symbol.
    """

    def __init__(
        self,
        inputs: Sequence[fx.Node],
        labels: Mapping[str, str | PrimExpr],
        dims: Mapping[str, int],
        takes_scalars: bool = False,
    ) -> None:
        self._scratch, self._named = Builder(relax.BlockBuilder()), NamedSizes(dims)
        self._labels = labels
        self._names = NameSupply(label for label in labels.values() if isinstance(label, str))
        self.symbols: dict[str, PrimExpr] = {}
        """The value of each symbol, by PyTorch's name for it."""
        self._solved: list[tuple[str, PrimExpr]] = []
        """Formulas from which a symbol was worked out, each with the extent that it must give."""
        scalars = [n for n in inputs if takes_scalars and isinstance(n.meta["val"], torch.SymInt)]
        self._scalars = {node: self._scalar(node) for node in scalars}
        extents: dict[Any, PrimExpr] = {}
        places = [(n, *pair) for n in inputs for pair in symbolic_axes(n.meta["val"]).items()]
        for node, axis, expr in sorted(places, key=lambda place: not place[2].is_Symbol):
            if expr not in extents:
                extents[expr] = self._extent(expr, f"{node.name}_dim{axis}")
        self._named.refuse_unused()
        self.params = {node: self._parameter(node, extents) for node in inputs}

    def _scalar(self, node: fx.Node) -> PrimExpr:
        symbol = node.meta["val"].node
        is_natural = symbol.shape_env.bound_sympy(symbol.expr).lower >= 0
        size = (tir.SizeVar if is_natural else tir.Var)(self._names.fresh_name(node.name), INT64)
        return self.symbols.setdefault(str(symbol.expr), size)

    def _parameter(self, node: fx.Node, extents: Mapping[Any, PrimExpr]) -> relax.Var:
        if node in self._scalars:
            return relax.Var(node.name, relax.PrimStructInfo(value=self._scalars[node]))
        if isinstance(traced := node.meta["val"], SYMBOLIC_NUMBERS):
            return relax.Var(node.name, relax.TensorStructInfo([], _NUMBERS[type(traced)]))
        varying = symbolic_axes(traced)
        shape = [
            extents[varying[i]] if i in varying else int(n) for i, n in enumerate(traced.shape)
        ]
        return relax.Var(node.name, relax.TensorStructInfo(shape, read_dtype(traced.dtype)))

    def _extent(self, expr: Any, place: str) -> PrimExpr:
        unknown = [symbol for symbol in expr.free_symbols if symbol.name not in self.symbols]
        for symbol in unknown:
            is_labelled = symbol.name in self._labels
            label = self._labels[symbol.name] if is_labelled else self._names.fresh_name(place)
            if expr.is_Symbol or not isinstance(label, str) or self._named.is_pinned(label):
                self.symbols[symbol.name] = self._named(label) if isinstance(label, str) else label
                continue
            # A function can learn a size only from an extent that is just that size.
            extent = self._named(self._names.fresh_name(place) if is_labelled else label)
            offset = expr.subs(symbol, 0)
            slope = expr.diff(symbol) if expr.is_polynomial() else expr
            if offset.is_Integer and slope.is_Integer:
                self.symbols[symbol.name] = (extent - int(offset)) // int(slope)
                self._solved.append((str(expr), extent))
            return extent
        return tir.index(read_formula(self._scratch, str(expr), self.symbols))

    def arguments(self, b: Builder) -> dict[fx.Node, Any]:
        """The value of each input, inside the function."""
        for formula, extent in self._solved:
            given = tir.index(read_formula(b, formula, self.symbols))
            b.require(
                given == extent, "an extent of %d does not fit the `Dim` of the export", extent
            )
            b.facts.assume(given == extent)
        tensors = (pair for pair in self.params.items() if pair[0] not in self._scalars)
        values: dict[fx.Node, Any] = {node: Value.of(param) for node, param in tensors}
        for node, value in values.items():
            if isinstance(traced := node.meta["val"], SYMBOLIC_NUMBERS):
                values[node] = number = item(b, value)
                if isinstance(number, PrimExpr):
                    known = self.symbols.setdefault(str(traced), number)
                    b.require_equal(number, known, f"the input {node.name}")
        return values | self._scalars

    def number(self, traced: Any) -> Any:
        """The value of a placeholder that is no input: a constant, or a formula of the sizes."""
        if not isinstance(traced, torch.SymInt):
            return traced
        return plain(tir.index(read_formula(self._scratch, str(traced), self.symbols)))
