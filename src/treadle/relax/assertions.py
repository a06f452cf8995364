"""A condition on sizes, checked at run time with a message of its own.

`assert_op` is impure, so it cannot stand in a dataflow block. A `match_cast` can, and no pass drops
one. So an assertion casts the tuple (condition, numbers...) to one whose first field is true, and
its variable's name is the message, with a `%d` for each number.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle import tir
from treadle.relax.expr import Binding, DataflowVar, MatchCast, PrimValue, Tuple
from treadle.relax.struct_info import PrimStructInfo, TupleStructInfo


def _truth_and(count: int) -> TupleStructInfo:
    numbers = [PrimStructInfo("int64")] * count
    return TupleStructInfo([PrimStructInfo(value=tir.const(True)), *numbers])


def assertion(condition: tir.PrimExpr, message: str, numbers: Sequence[tir.PrimExpr]) -> MatchCast:
    fields = [PrimValue(condition), *(PrimValue(number.astype("int64")) for number in numbers)]
    info = _truth_and(len(numbers))
    return MatchCast(DataflowVar(message, info), Tuple(fields), info)


def is_assertion(binding: Binding) -> bool:
    return (
        isinstance(binding, MatchCast)
        and isinstance(binding.value, Tuple)
        and all(isinstance(field, PrimValue) for field in binding.value.fields)
        and binding.struct_info == _truth_and(binding.var.name_hint.count("%d"))
    )
