import numpy as np
import pytest

from treadle.passes.splitting import SplitProducts
from treadle.relax import const, op
from treadle.relax.op.qdq import center, dequantize_blocks

WEIGHT = np.random.default_rng(0).standard_normal((5, 200)).astype("float32")
ROW = WEIGHT[0]


def cut(y, begin, end, axis=-1, step=1):
    return op.strided_slice(y, [axis], [begin], [end], [step])


def check(graph, shape, dense, cuts, reference):
    """Give the number of products that are left. Each cut is a `slice`, or None for the whole."""

    def body(x):
        y = dense(x)
        return op.concat([cut(y, c.start, c.stop, -1, c.step or 1) if c else y for c in cuts], -1)

    built = graph(body, shape)
    mod, [x] = built.after(SplitProducts()), built.inputs()
    whole = reference(x.astype("float64"))
    expected = np.concatenate([whole[..., c or slice(None)] for c in cuts], -1)
    np.testing.assert_allclose(built.run(mod, [x]), expected, rtol=1e-5, atol=1e-5)
    return sum(call.op.name == "relax.matmul" for call in built.calls(mod))


def product(x):
    return op.matmul(x, const(WEIGHT))


THIRDS = [slice(131, 200), slice(0, 64), slice(64, 131)]


@pytest.mark.parametrize("shape", [[5], [1, 5], [0, 5], ["b", "n", 5]])
@pytest.mark.parametrize(
    ("dense", "bias"),
    [
        (product, 0),
        (lambda x: product(x) + const(ROW), ROW),
        (lambda x: const(ROW[None, None]) + product(x), ROW[None, None]),
    ],
)
def test_each_part_gets_a_product(graph, shape, dense, bias):
    assert check(graph, shape, dense, THIRDS, lambda x: x @ WEIGHT + bias) == 3


@pytest.mark.parametrize(
    "cuts",
    [
        [slice(0, 100), None],
        [slice(0, 150), slice(50, 200)],
        [slice(0, 190), slice(190, 200)],
        [slice(0, 100, 2), slice(100, 200)],
        [slice(-100, 200), slice(0, 100)],
    ],
)
def test_a_product_stays_whole_where_parts_would_cost_more(graph, cuts):
    assert check(graph, ["n", 5], product, cuts, lambda x: x @ WEIGHT) == 1


def test_a_term_that_is_not_by_column_is_not_cut(graph):
    def dense(x):
        return product(x) + const(ROW[:3, None])

    assert check(graph, [3, 5], dense, THIRDS, lambda x: x @ WEIGHT + ROW[:3, None]) == 3


STEPS = (WEIGHT * 30).astype("int8")


def in_blocks(x):
    scales = const(np.abs(WEIGHT[:2].T))
    return op.matmul(
        x, op.permute_dims(dequantize_blocks(const(STEPS.T), scales, const(1), 1, block_size=3))
    )


def of_integers(x):
    zero = const(0, "int8")
    sums = op.matmul(center(op.astype(x, "int8"), zero), center(const(STEPS), const(STEPS[0])))
    return op.astype(sums, "float32") * const(ROW / 64)


@pytest.mark.parametrize(
    ("dense", "reference"),
    [
        (in_blocks, lambda x: x @ ((STEPS - 1.0) * np.abs(WEIGHT[[0, 0, 0, 1, 1]]))),
        (of_integers, lambda x: np.trunc(x) @ (STEPS - STEPS[0].astype(int)) * ROW / 64),
    ],
)
def test_quantized_weights_are_split_with_their_parameters(graph, dense, reference):
    assert check(graph, ["n", 5], dense, THIRDS, reference) == 3


def test_a_cut_of_rows_is_not_one_of_columns(graph):
    built = graph(lambda x: cut(product(x), 0, 100, axis=0), [200, 5])
    assert built.after(SplitProducts())["main"] is built.mod["main"]
