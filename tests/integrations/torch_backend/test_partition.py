"""What runs in eager mode runs under `torch.compile`, whatever Treadle has no converter for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from treadle.errors import InternalError

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def check(function, *makers):
    """Each maker gives arguments. Results, writes, strides and random numbers are eager mode's."""
    compiled = torch.compile(function, backend="treadle", fullgraph=True)
    for make in makers:
        outcomes = []
        for run in compiled, function:
            torch.manual_seed(1)
            outcomes.append((run(*(args := make())), args))
        assert_close(*outcomes, rtol=1e-4, atol=1e-5, equal_nan=True, check_stride=True)


def randn(*shapes):
    return lambda: [x if isinstance(x, int) else torch.randn(x) for x in shapes]


@torch.library.custom_op("treadle_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def test_a_custom_operator_runs_between_parts_whose_sizes_are_formulas(left_to_pytorch):
    def function(x):
        return doubled(F.pad(x, (0, 1))[:, ::2].flatten()).view(x.shape[0], -1) + torch.tensor(
            [1.0]
        )

    check(function, randn((2, 5)), randn((3, 6)))
    assert left_to_pytorch() == ["doubled"] * 2


def test_random_numbers_are_pytorchs(left_to_pytorch):
    check(lambda x: F.dropout(x.abs(), 0.5) + torch.rand_like(x), randn((3, 4)))
    assert sorted(left_to_pytorch()) == ["native_dropout", "rand_like"]


def test_complex_numbers_stay_with_pytorch(left_to_pytorch):
    check(lambda x: torch.fft.ifft(torch.polar(x.abs(), x)).real + 1, randn((4,)))
    assert {"polar", "_fft_c2c"} <= set(left_to_pytorch())
    assert not {"abs_1", "add"} & set(left_to_pytorch())


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_may_come_from_data():
    check(lambda x: torch.cat([x[x > 0], x]) * 2, randn((9,)))


def test_an_integer_is_specialised_until_that_would_take_too_many_graphs(left_to_pytorch):
    def function(x, step):
        return x[..., ::step] + 1

    with torch._dynamo.config.patch(recompile_limit=6):
        check(function, *(randn((2, 30), step) for step in range(1, 4)))
        assert not left_to_pytorch()
        check(function, *(randn((2, 30), step) for step in range(4, 12)))
        assert left_to_pytorch() == ["slice_1"]


def test_a_size_that_an_area_needs_is_specialised(left_to_pytorch):
    check(lambda x, n: F.interpolate(x, n, mode="area"), randn((1, 2, 9), 3), randn((1, 2, 9), 4))
    assert not left_to_pytorch()


def test_an_integer_that_may_stay_symbolic_takes_one_more_graph():
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    check(lambda x, n: x * n, *(randn((3,), n) for n in (2, 3, -4, 5)))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 2


def test_inputs_may_overlap():
    def function(a, b, c):
        return a.add_(1).sum() + b * c

    def overlapping():
        x = torch.randn(6, 4)
        return x[:, 1:3], x[:, ::2], torch.randn(2).expand(6, 2)

    check(function, overlapping)


def test_a_result_keeps_the_layout_of_its_operand():
    check(lambda x: x + 1, *(lambda n=n: [torch.randn(n, 4, 3).permute(2, 0, 1)] for n in (2, 5)))


def test_a_write_to_a_large_input_touches_only_its_section(left_to_pytorch):
    def function(keys, values, at, new):
        before = keys[0, 2] + values[1, 3]
        keys.index_copy_(1, at, new * 2)
        values[1:, 3] = values[:1, 3]
        return before + keys[0, 2] + values[1, 3]

    check(
        function,
        lambda: [
            *torch.randn(2, 2, 4096, 4).clone().unbind(),
            torch.tensor([2]),
            torch.ones(2, 1, 4),
        ],
    )
    assert "index_put__default" in left_to_pytorch()
    assert "copy_" not in left_to_pytorch()


def test_a_failed_call_raises_pytorchs_error():
    compiled = torch.compile(F.embedding, backend="treadle")
    assert_close(compiled(torch.tensor([1]), torch.eye(2)), torch.tensor([[0.0, 1]]))
    with pytest.raises(IndexError, match="index out of range in self"):
        compiled(torch.tensor([2]), torch.eye(2))


def test_a_part_that_does_not_compile_is_left_to_pytorch_with_a_warning(monkeypatch, caplog):
    def broken(*args, **options):
        raise InternalError("a bug")

    monkeypatch.setattr("treadle.integrations.torch_backend.part.compile", broken)
    check(lambda x: x.T * 2, randn((2, 3)))
    assert "cannot compile: a bug" in caplog.text
    caplog.clear()


def test_an_encoder_layer_compiles_whole(left_to_pytorch):
    check(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), randn((2, 3, 8)))
    assert not left_to_pytorch()
