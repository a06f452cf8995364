"""Drawing from discrete distributions."""

from __future__ import annotations

from treadle import te
from treadle.dtype import INT64, DataType
from treadle.errors import BadTypeError
from treadle.ir.node import node
from treadle.relax.op.definition import Operator, define
from treadle.relax.op.inference import extents, require_float, require_integer, require_rank, tensor
from treadle.relax.struct_info import UNKNOWN_NDIM, StructInfo, TensorStructInfo
from treadle.te.topi import sampling


@node("relax.multinomial_from_uniform")
class MultinomialFromUniform(Operator):
    """For each sample, the first column at which the running sum of a row of `prob` exceeds it.

    The samples are (n, 1), and so are `sample_indices`, which say the row of each, and the result.
    """

    dtype: DataType = INT64

    def infer(
        self,
        prob: TensorStructInfo,
        uniform_sample: TensorStructInfo,
        sample_indices: TensorStructInfo,
    ) -> StructInfo:
        require_float(prob, "prob")
        require_float(uniform_sample, "uniform_sample")
        require_integer(sample_indices, "sample_indices")
        if not self.dtype.is_int:
            raise BadTypeError(f"`dtype` must be of integers, not {self.dtype}")
        operands = prob, uniform_sample, sample_indices
        for (name, _, _), operand in zip(self.operands(), operands, strict=True):
            require_rank(operand, 2, name)
        known = [shape for shape in map(extents, operands) if shape is not None]
        if len(known) < len(operands):
            is_ranked = all(x.ndim != UNKNOWN_NDIM for x in operands)
            return tensor(2 if is_ranked else UNKNOWN_NDIM, self.dtype, *operands)
        sampling.sampling_checks(*known)
        return tensor(known[1], self.dtype, *operands)

    def lower(self, prob: te.Tensor, samples: te.Tensor, rows: te.Tensor) -> te.Tensor:
        return sampling.multinomial_from_uniform(prob, samples, rows, self.dtype)


multinomial_from_uniform = define(MultinomialFromUniform)
