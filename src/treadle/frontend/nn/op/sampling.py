"""Drawing tokens from rows of probabilities, with random numbers that the caller supplies."""

from __future__ import annotations

from treadle import te, tir
from treadle.frontend.nn.op.arithmetic import cumsum, sum, where
from treadle.frontend.nn.op.arrangement import arange, unsqueeze
from treadle.frontend.nn.op.kernels import tensor_expr_op
from treadle.frontend.nn.tensor import Tensor, emit, unwrap
from treadle.relax import op
from treadle.te.topi import shapes
from treadle.te.topi.shapes import Index
from treadle.tir.builtin import checked_index


def _rows(uniform_sample: Tensor, sample_indices: Tensor | None) -> Tensor:
    if sample_indices is None:
        return unsqueeze(arange(uniform_sample.shape[0], dtype="int64"), 1)
    return sample_indices


def multinomial_from_uniform(
    prob: Tensor,
    uniform_sample: Tensor,
    sample_indices: Tensor | None = None,
    dtype: str = "int64",
    name: str = "multinomial_from_uniform",
) -> Tensor:
    """For each sample, the first column at which the running sum of a row exceeds it.

    The samples are (n, 1), and so is `sample_indices`, which says the row of each: by default, its
    own.
    """
    operands = map(unwrap, [prob, uniform_sample, _rows(uniform_sample, sample_indices)])
    return emit(op.multinomial_from_uniform(*operands, dtype), name)


def _nucleus(sorted_prob: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Which columns are among the first `top_k`, and are needed to reach `top_p`. The first is."""

    def is_kept(before: te.Tensor, p: te.Tensor, k: te.Tensor) -> te.Tensor:
        def element(i: Index) -> tir.PrimExpr:
            within = tir.op.all(before(*i) < p(i[0], 0), i[1] < k(i[0], 0))
            return tir.op.any(i[1] == 0, within)

        column = [before.shape[0], shapes.ONE]
        checks = shapes.require_shape(p.shape, column, "top_p")
        checks += shapes.require_shape(k.shape, column, "top_k")
        return te.tabulate(before.shape, element, "nucleus", checks)

    before = cumsum(sorted_prob, axis=1, exclusive=True)
    return tensor_expr_op(is_kept, "nucleus", [before, top_p, top_k])  # type: ignore[no-any-return]


def _normalized(weights: Tensor) -> Tensor:
    return weights / sum(weights, axis=1, keepdims=True)


def sample_top_p_top_k_from_sorted_prob(
    sorted_prob: Tensor,
    sorted_index: Tensor,
    top_p: Tensor,
    top_k: Tensor,
    uniform_sample: Tensor,
    sample_indices: Tensor | None = None,
) -> Tensor:
    """Draw from the likeliest tokens of rows in descending order, and give their `sorted_index`.

    `top_p` and `top_k` are (rows, 1). The samples are as for `multinomial_from_uniform`.
    """

    def tokens(table: te.Tensor, rows: te.Tensor, columns: te.Tensor) -> te.Tensor:
        def element(i: Index) -> tir.PrimExpr:
            return table(*map(checked_index, [rows(*i), columns(*i)], table.shape))

        return te.tabulate(columns.shape, element, "tokens")

    kept = _normalized(where(_nucleus(sorted_prob, top_p, top_k), sorted_prob, 0))
    rows = _rows(uniform_sample, sample_indices)
    columns = multinomial_from_uniform(kept, uniform_sample, rows)
    return tensor_expr_op(tokens, "tokens", [sorted_index, rows, columns])  # type: ignore[no-any-return]


def renormalize_top_p_top_k_prob(
    prob: Tensor, sorted_prob: Tensor, top_p: Tensor, top_k: Tensor
) -> Tensor:
    """Zero what is less likely than the last token that `top_p` and `top_k` keep, and rescale."""
    kept = where(_nucleus(sorted_prob, top_p, top_k), sorted_prob, float("inf"))
    cutoff = emit(op.min(unwrap(kept), 1, keepdims=True), "cutoff")
    return _normalized(where(prob >= cutoff, prob, 0))
