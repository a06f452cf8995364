"""The converters against PyTorch, on the calls in cases.txt."""

import inspect
from pathlib import Path

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers its operators
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import treadle
from treadle.frontend.torch.registry import CONVERTERS, LEFT_OUT, name_of
from treadle.frontend.torch.survey import decompositions

_, *PARAGRAPHS = Path(__file__).with_name("cases.txt").read_text().split("\n\n")
CASES = {title.strip("[]"): lines for title, *lines in map(str.splitlines, PARAGRAPHS)}
NAMES = {"torch": torch, "F": F, "aten": torch.ops.aten}
NAMES |= {"attend": F.scaled_dot_product_attention, "resize": F.interpolate}
UNBATCHED = "y", "j", "w"


def operands(batch):
    torch.manual_seed(batch)
    x = torch.randn(batch, 4, 5)
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 2.5])
    return {
        "x": x,
        "p": torch.rand(batch, 4, 5) * 4 + 0.1,
        "s": torch.where(x > 0, special, x),
        "i": torch.randint(-9, 9, (batch, 4, 5)),
        "k": torch.randint(0, 4, (batch, 4, 5)),
        "m": torch.rand(batch, 4, 5) > 0.4,
        "image": torch.randn(batch, 4, 6, 7),
        "y": torch.randn(4, 5),
        "j": torch.randint(1, 4, (4, 5)) * (torch.randint(0, 2, (4, 5)) * 2 - 1),
        "w": torch.randn(4, 4, 3, 3),
    }


def check(lines, export, assert_same, lowered=False):
    given, batch = operands(3), torch.export.Dim.AUTO

    def evaluate(*values):
        return [eval(line, NAMES | dict(zip(given, values, strict=True))) for line in lines]

    varying = [None if name in UNBATCHED else {0: batch} for name in given]
    program = export(evaluate, *given.values(), varying=varying)
    model = treadle.compile(program.run_decompositions() if lowered else program, cache=False)
    for size in (1, 5):
        values = operands(size).values()
        results = iter(tree_leaves(model(*values)))
        for line, expected in zip(lines, evaluate(*values), strict=True):
            for number, wanted in enumerate(tree_leaves(expected)):
                assert_same(next(results), wanted, f"result {number} of {line}")


@pytest.mark.parametrize("family", CASES)
def test_calls_as_exported(family, export, assert_same):
    if family == "since PyTorch 2.13":
        pytest.importorskip("torch", "2.13")  # 2.10 exports these wrongly, or not at all
    check(CASES[family], export, assert_same)


@pytest.mark.parametrize("family", ["products", "normalizations", "windows"])
def test_calls_lowered_to_core_aten(family, export, assert_same):
    check(CASES[family], export, assert_same, lowered=True)


def overloads():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace in ("aten", "prims", "quantized_decomposed", "treadle"):
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def test_core_aten_is_covered():
    pytest.importorskip("torch", "2.13")  # each release has a set of its own
    table = decompositions()
    core = [op for op in overloads() if torch.Tag.core in op.tags and op not in table]
    # Tracing replaces an operator that writes to `out` by the one that does not.
    names = {name_of(op) for op in core if not any(a.is_out for a in op._schema.arguments)}
    assert len(names) > 150
    assert names - CONVERTERS.keys() == LEFT_OUT.keys()


def test_each_converter_fits_the_schemas_of_its_operators():
    known = {name_of(op): op for op in overloads()}
    graph = torch.fx.Graph()
    for name, converter in CONVERTERS.items():
        if not name.startswith(("python::", "higher_order::", "torchao::")):
            formals = known[name]._schema.arguments
            required = {formal.name: 7 for formal in formals if not formal.has_default_value()}
            ordered, named, unread = converter.arguments(
                graph.call_function(known[name], (), required)
            )
            named |= dict.fromkeys({"dtype", "node"} & converter.signature.parameters.keys())
            assert not unread, name
            assert isinstance(
                converter.signature.bind(None, *ordered, **named), inspect.BoundArguments
            )


def test_short_floats_are_not_rounded_between_the_steps_of_an_operator(export, assert_same):
    """Each product is beyond float16, and what the operator makes of it is not."""

    def evaluate(x, bias):
        image, filters = x[None, :, :, None], x[:, :, None, None]
        return (
            F.linear(x, x, bias),
            bias.add(x, alpha=400),
            torch.addmm(bias, x, x),
            torch.addmv(bias, x, x[0], alpha=0.5),
            torch.baddbmm(bias, x[None], x[None], alpha=0.25),
            F.conv2d(image, filters, bias),
            F.conv_transpose2d(image, filters, bias),
        )

    operands = torch.full((2, 2), 200.0), torch.full((2,), -40000.0)
    halves = [x.half() for x in operands]
    model = treadle.compile(export(evaluate, *halves), cache=False)
    assert_same(model(*halves), [x.half() for x in evaluate(*operands)])


def test_a_short_quotient_is_truncated_before_it_is_rounded(export):
    x, y = torch.tensor([601.0, 3.0]).half(), torch.tensor(1.001953125).half()
    model = treadle.compile(export(lambda x, y: x.div(y, rounding_mode="trunc"), x, y), cache=False)
    assert model(x, y).tolist() == [599, 2]


def test_a_long_running_log_sum_does_not_drift(export, assert_same):
    x = torch.zeros(300_000)
    model = treadle.compile(export(lambda x: x.logcumsumexp(0), x), cache=False)
    assert_same(model(x), torch.arange(1, len(x) + 1).log())


def test_a_histogram_of_infinite_range_is_an_error(export):
    model = treadle.compile(export(lambda x: x.histc(3), torch.ones(2)), cache=False)
    with pytest.raises(treadle.Error, match="range of a histogram must be finite"):
        model(torch.tensor([1, torch.inf]))


def test_a_refusal_names_the_operators_that_were_written(export):
    program = export(lambda x: torch.special.bessel_j0(x) + x.svd().S, torch.ones(3, 3))
    with pytest.raises(treadle.Error) as refusal:
        treadle.compile(program, cache=False)
    assert str(refusal.value).splitlines()[1:] == [
        "  operator special_bessel_j0 (1×): special_bessel_j0",
        "  operator svd (1×): svd",
    ]
