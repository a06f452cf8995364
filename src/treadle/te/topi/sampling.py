"""Drawing from discrete distributions, with uniform numbers that the caller supplies."""

from __future__ import annotations

from treadle import tir
from treadle.dtype import DataType
from treadle.errors import BadValueError
from treadle.te.procedure import Procedure
from treadle.te.tensor import Tensor
from treadle.te.topi import shapes
from treadle.te.topi.shapes import ONE, ZERO, Checks, Shape
from treadle.tir import op
from treadle.tir.builtin import checked_index


def sampling_checks(prob: Shape, uniform_sample: Shape, sample_indices: Shape) -> Checks:
    if len(prob) != 2 or len(uniform_sample) != 2:
        found = f"{len(prob)} and {len(uniform_sample)}"
        raise BadValueError(f"`prob` and `uniform_sample` must have 2 axes each, not {found}")
    column = [uniform_sample[0], ONE]
    return [
        *shapes.require(prob[1] > 0, "`prob` must have a column, but has %d", prob[1]),
        *shapes.require_shape(uniform_sample, column, "uniform_sample"),
        *shapes.require_shape(sample_indices, column, "sample_indices"),
    ]


def multinomial_from_uniform(
    prob: Tensor, uniform_sample: Tensor, sample_indices: Tensor, dtype: str = "int64"
) -> Tensor:
    """For each sample, the first column at which the running sum of its row exceeds it.

    If rounding leaves the whole sum short, it is the last column that is possible at all.
    """
    checks = sampling_checks(prob.shape, uniform_sample.shape, sample_indices.shape)
    (rows, columns), code = prob.shape, Procedure("multinomial", checks)
    drawn = code.output(uniform_sample.shape, DataType(dtype))
    with code.grid(uniform_sample.shape[:1], columns) as [n]:
        row = code.let("row", checked_index(sample_indices(n, 0), rows, wrap=False))
        column, chosen = code.cell("column", 0), code.cell("chosen", 0)
        total = code.allocate("float64", [ONE], "total")
        total[0] = tir.const(0, "float64")
        with code.while_loop(op.all(column[0] < columns, total[0] <= uniform_sample(n, 0))):
            chance = code.let("chance", prob(row, column[0]))
            chosen[0] = tir.Select(chance > 0, column[0], chosen[0])
            total[0] += chance
            column[0] += 1
        drawn[n, ZERO] = chosen[0].astype(dtype)
    return code.tensors()[0]
