"""Finds a table of embeddings that is also a product's weight, as a decoder's last layer has it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.passes.peephole import name_of
from treadle.relax.expr import Call, Constant, Expr, Function
from treadle.relax.op.definition import operator_of
from treadle.relax.usage import bindings

_ROWS_AT_ONCE = 256


def table_of(value: Expr) -> Constant | None:
    """The constant matrix of which this takes rows, if it does."""
    take = operator_of(value) if name_of(value) == "take" else None
    if not (take and isinstance(value, Call) and isinstance(table := value.args[0], Constant)):
        return None
    is_matrix = len(table.data.shape) == 2 and table.data.array.size
    return table if is_matrix and take["axis"] in (0, -2) and take["mode"] != "nan" else None


def have_equal_rows(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """A few at a time, which suits a transposed matrix, and soon tells most others apart."""
    parts = (slice(k, k + _ROWS_AT_ONCE) for k in range(0, len(a), _ROWS_AT_ONCE))
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and all(np.array_equal(a[part], b[part]) for part in parts)


def tied_tables(func: Function) -> dict[Constant, Constant]:
    """For each product's weight that is the transpose of a table, that table."""
    calls = [x.value for x in bindings(func) if isinstance(x.value, Call)]
    tables = [table for call in calls if (table := table_of(call))]
    weights = (call.args[1] for call in calls if name_of(call) == "matmul")
    return {
        weight: table
        for weight in weights
        for table in tables
        if isinstance(weight, Constant) and have_equal_rows(weight.data.array.T, table.data.array)
    }
