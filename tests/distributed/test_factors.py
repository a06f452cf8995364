"""A factor's promise, for every row of the operator table: pieces of the work give the whole."""

import numpy as np
import pytest
import table

from treadle import relax
from treadle.distributed.calls import Rules
from treadle.passes import LegalizeOps
from treadle.relax.distributed import tensors_of
from treadle.relax.op.definition import operator_of
from treadle.testing.interpreter import interpret

COMBINE = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
FAMILIES = table.families()


def single_call(row):
    """The module and the call of a row that is one operator on just the row's operands."""
    builder = relax.BlockBuilder()
    params = [relax.Var("x", relax.TensorStructInfo(x.shape, x.dtype)) for x in row.operands]
    with builder.function("main", params):
        builder.emit_func_output(builder.emit(row.build(*params)))
    bindings = builder.get()["main"].body.bindings
    if (
        len(bindings) == 1
        and operator_of(call := bindings[0].value)
        and relax.usage.uses(call) == params
    ):
        is_whole = len(tensors_of(*(x.struct_info for x in call.args))) == len(params)
        return (builder.get(), call) if is_whole else None
    return None


def pieces(array, axis, blocks):
    """The first block, and all the others."""
    return [array] * 2 if axis is None else np.split(array, [array.shape[axis] // blocks], axis)


def check(factor, compute, operands, results):
    """`compute` takes the pieces of the operands, and those of the results for their shapes."""
    cut = [
        pieces(x, n, int(factor.size))
        for x, n in zip([*operands, *results], factor.axes, strict=True)
    ]
    first, rest = (compute(x[: len(operands)], x[len(operands) :]) for x in zip(*cut, strict=True))
    for a, b, axis, whole in zip(first, rest, factor.results, results, strict=True):
        if factor.reduction:
            a = COMBINE[factor.reduction](a, b)
        joined = a if axis is None else np.concatenate([a, b], axis)
        np.testing.assert_allclose(joined.astype(float), whole.astype(float), rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True)
def _quietly():
    with np.errstate(all="ignore"):
        yield


def test_operators_keep_the_promise():
    checked = set()
    for row in (row for rows in FAMILIES.values() for row in rows if not row.is_edge):
        mod, call = single_call(row) or (None, None)
        if call is None or not (divisible := Rules(mod).of(call)):
            continue
        if any(isinstance(x, relax.ShapeExpr) for x in call.args) or operator_of(call).is_view:
            continue  # the reference knows only the shape of the whole

        def compute(operands, like=(), row=row):
            results = row.expected(operands)
            if any(a.shape != b.shape for a, b in zip(results, like, strict=False)):
                raise ValueError("the reference has the shape of the whole built in")
            return results

        for factor in divisible.factors:
            try:
                check(factor, compute, row.operands, compute(row.operands))
            except ValueError:
                continue  # likewise
            except AssertionError as error:
                raise AssertionError(f"{row.name}: {factor}") from error
            checked.add(call.op.name.removeprefix("relax."))
    assert checked >= {"matmul", "einsum", "take", "sum", "concat", "nn.conv2d", "nn.attention"}


def kernel_rows(stride):
    rows = [row for rows in FAMILIES.values() for row in rows if not row.is_edge]
    small = [row for row in rows if 3 < sum(x.size for x in row.operands) < 150]
    return [
        row
        for row in small
        if {x.dtype.name for x in row.operands} <= {"float32", "int32", "int64"}
    ][::stride]


def check_kernel(row):
    """Give how many factors the kernel of a row has."""
    if (found := single_call(row)) is None:
        return 0
    mod = LegalizeOps()(found[0])
    call, *others = (binding.value for binding in mod["main"].body.bindings)
    divisible = None if others else Rules(mod).of(call)
    if not (divisible and divisible.kernel) or len(call.args[1].fields) != len(row.operands):
        return 0

    def run(kernel, operands, like):
        results = [np.full_like(x, 99, order="C") for x in like]
        interpret(kernel, *(np.array(x, order="C") for x in operands), *results)
        return results

    infos = tensors_of(call.struct_info)
    like = [np.empty(list(map(int, x.extents)), x.dtype.numpy) for x in infos]
    try:
        whole = divisible.factors and run(divisible.kernel.kernel, row.operands, like)
    except NotImplementedError:  # the interpreter knows only some functions
        return 0
    for factor in divisible.factors:
        kernel, _ = divisible.kernel.local_kernel({factor: None}, divisible.extents)
        check(factor, lambda *sides, kernel=kernel: run(kernel, *sides), row.operands, whole)
    return len(divisible.factors)


def test_kernels_keep_the_promise():
    assert sum(map(check_kernel, kernel_rows(stride=6))) > 20
