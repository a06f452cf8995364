import numpy as np
import pytest

from treadle.passes.splitting import SplitProducts
from treadle.relax import const, op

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
    np.testing.assert_allclose(built.run(mod, [x]), expected, atol=1e-5)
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

    assert check(graph, [3, 5], dense, THIRDS, lambda x: x @ WEIGHT + ROW[:3, None]) == 1


def test_a_cut_of_rows_is_not_one_of_columns(graph):
    built = graph(lambda x: cut(product(x), 0, 100, axis=0), [200, 5])
    assert built.after(SplitProducts())["main"] is built.mod["main"]
