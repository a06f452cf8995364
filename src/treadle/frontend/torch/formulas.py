"""Reads the Python source in which PyTorch records sizes and the conditions on them.

That is such as `2*s0 + 1` or `L['x'].size()[1] % 2 == 0`. It is never run.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping
from typing import Any

from treadle.errors import UnsupportedError
from treadle.frontend.building.builder import Builder
from treadle.frontend.torch.numbers import FORMULAS, computed, plain
from treadle.tir import PrimExpr

_RENAMED = {"mult": "mul", "div": "truediv", "usub": "neg", "noteq": "ne", "lte": "le", "gte": "ge"}
_RENAMED |= {"and": "and_", "or": "or_", "bitand": "and_", "bitor": "or_", "pythonmod": "mod"}


def read_formula(b: Builder, source: str, sizes: Mapping[str, PrimExpr]) -> Any:
    """`sizes` has the sizes that it may mention, by their spelling."""

    def apply(spelling: str, *operands: ast.expr) -> Any:
        name = spelling.lower().strip("_").removeprefix("sym_")
        if (name := _RENAMED.get(name, name)) not in FORMULAS:
            raise UnsupportedError(f"cannot read {spelling} in {source}")
        numbers = list(map(value, operands))
        if len(numbers) > 2 and name != "ite":
            return functools.reduce(lambda *pair: computed(b, name, pair), numbers)
        return computed(b, name, numbers)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Subscript() | ast.Name() | ast.Attribute() if ast.unparse(node) in sizes:
                return plain(sizes[ast.unparse(node)])
            case ast.BinOp(left, how, right) | ast.Compare(left, [how], [right]):
                return apply(type(how).__name__, left, right)
            case ast.UnaryOp(how, operand):
                return apply(type(how).__name__, operand)
            case ast.BoolOp(how, operands):
                return apply(type(how).__name__, *operands)
            case ast.IfExp(test, yes, no):
                return apply("ite", test, yes, no)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
                return apply(name, *operands)
        raise UnsupportedError(f"cannot read {ast.unparse(node)} in {source}")

    return value(ast.parse(source, mode="eval").body)
