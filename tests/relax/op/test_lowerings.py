"""Runs every row of the operator table against its reference in float64. `-k` picks a family."""

import inspect
from itertools import product

import pytest
import table
from programs_of_rows import IS_CONSTANT, ROWS_PER_MODULE, check, module_of

from treadle import compile, relax, te
from treadle.ir.expr import Op
from treadle.ir.transform import PassContext
from treadle.passes.kernel_calls import has_extents
from treadle.relax import op
from treadle.relax.op.definition import Operator, operator_of
from treadle.relax.sizes import leaves

NOT_COMPUTED = op.builtin, op.ccl, op.core, op.inspect, op.memory, op.vm
FAMILIES = table.families()
ROWS = {f"{family}-{row.name}": row for family, rows in FAMILIES.items() for row in rows}


def calls_of(row, mode):
    values = [binding.value for binding in module_of([row], mode)[0]["main"].body.bindings]
    return [value for value in values if operator_of(value) is not None]


def needs_rows(name):
    """Calls, storage, collectives and internal algorithms are tested with what runs them."""
    cls = Op.get(name).get_attr("definition")
    if not name.startswith("relax.") or not cls or not cls.__module__.startswith(op.__name__):
        return False
    if inspect.getmodule(cls) in (op.ccl, op.distributed):
        return False
    return bool(cls.op.get_attr("FLegalize")) or inspect.getmodule(cls) not in NOT_COMPUTED


def test_every_operator_has_rows_with_the_sizes_0_and_1():
    sizes = {name: set() for name in Op.list_op_names() if needs_rows(name)}
    for call in (call for row in ROWS.values() for call in calls_of(row, "static")):
        for info in leaves(call.struct_info, *(arg.struct_info for arg in call.args)):
            known = getattr(info, "extents", None) or getattr(info, "values", None) or ()
            sizes.get(call.op.name, set()).update(known)
    assert [name for name, seen in sizes.items() if not {0, 1} <= seen] == []


def as_operand(info):
    if isinstance(info, relax.TensorStructInfo):
        return te.placeholder(info.extents, info.dtype)
    if isinstance(info, relax.TupleStructInfo):
        return list(map(as_operand, info.fields))
    return info.values if isinstance(info, relax.ShapeStructInfo) else info.value


@pytest.mark.parametrize("mode", ["static", "symbolic"])
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_the_rule_and_the_lowering_agree(row, mode):
    for call in calls_of(row, mode):
        if type(operator_of(call)).lower is Operator.lower or not has_extents(call.struct_info):
            return  # only running it tells the extents
        result = operator_of(call).lower(*(as_operand(arg.struct_info) for arg in call.args))
        tensors = result if isinstance(result, list) else [result]
        infos = [relax.TensorStructInfo(x.shape, x.dtype) for x in tensors]
        assert infos == list(getattr(call.struct_info, "fields", [call.struct_info]))
    if mode == "static":
        assert [tuple(x.shape) for x in tensors] == [x.shape for x in row.expected()]


def modules():
    for (family, rows), mode in product(FAMILIES.items(), IS_CONSTANT):
        apt = [row for row in rows if len(row.operands) > 1 or not mode.endswith("-constant")]
        apt = [row for row in apt if not (row.is_edge and mode.endswith("constant"))]
        for first in range(0, len(apt), ROWS_PER_MODULE):
            chosen = apt[first : first + ROWS_PER_MODULE]
            yield pytest.param(chosen, mode, id=f"{family}-{first}-{mode}")


@pytest.mark.parametrize(("rows", "mode"), list(modules()))
def test_values(rows, mode):
    mod, fed = module_of(rows, mode)
    # Scheduling kernels whose every extent is symbolic would double the time of this file.
    # They run with every access checked instead.
    is_plain = mode == "symbolic"
    config = {"treadle.default_schedules": not is_plain, "tir.instrument_bound_checkers": is_plain}
    with PassContext(config=config):
        check(rows, compile(mod, cache=False)(*fed))
