"""Whole programs: their signatures, sizes and weights, their files, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from tvm.relax.frontend.torch import from_exported_program, from_fx

import treadle
import tvm
from treadle.errors import BadKeyError, BadTypeError, BadValueError, UnsupportedError
from tvm import relax

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # PyTorch's, about its own code


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 3), nn.Linear(3, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offsets", torch.randn(6, 3), persistent=False)
        self.gain = torch.tensor([1.0, 2.0, 3.0])

    def forward(self, ids, *, scale):
        hidden = (self.embed(ids) + self.offsets[: ids.shape[1]]) * self.gain
        return {"logits": self.head(hidden) * scale, "hidden": hidden, "nothing": None}


@pytest.fixture(scope="module")
def tied():
    network, ids = Tied(), torch.zeros(2, 3, dtype=torch.long)
    shapes = {"ids": {0: Dim("batch"), 1: Dim("length", max=6)}, "scale": None}
    return network, torch.export.export(network, (ids,), {"scale": 2}, dynamic_shapes=shapes)


def run(mod, *args):
    return relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"](*args)


def test_dims_are_symbolic_sizes(tied, assert_same):
    network, program = tied
    model = treadle.compile(program)
    assert [(x.name, x.shape) for x in model.inputs] == [("ids", ("batch", "length"))]
    assert [x.name for x in model.outputs] == ["logits", "hidden"]
    for shape in (0, 2), (1, 1), (3, 6):
        ids = torch.randint(7, shape)
        assert_same(model(ids), [*network(ids, scale=2).values()][:2])
    with pytest.raises(treadle.Error, match="length was exported to be at most 6, but is 7"):
        model(torch.zeros(1, 7, dtype=torch.long))
    with pytest.raises(treadle.Error, match="embedding"):
        model(torch.tensor([[-1]]))


def test_a_dim_is_pinned_by_its_name(tied):
    [ids] = from_exported_program(tied[1], dims={"batch": 4})["main"].params
    assert ids.struct_info.shape[0] == 4
    with pytest.raises(BadKeyError, match="it has batch, length"):
        treadle.compile(tied[1], dims={"rows": 4})
    with pytest.raises(BadValueError, match="at most 6"):
        treadle.compile(tied[1], dims={"length": 9})


def test_tied_weights_are_one_parameter(tied, assert_same):
    network, program = tied
    mod, params = relax.frontend.detach_params(
        from_exported_program(program, keep_params_as_input=True)
    )
    [weight], ids = params["main"], torch.tensor([[1, 6]])
    assert_same(run(mod, ids, weight)[0].numpy(), network(ids, scale=2)["logits"])


def test_a_file_gives_what_its_program_gives(tied, tmp_path, assert_same):
    network, program = tied
    torch.export.save(program, tmp_path / "model.pt2")
    path = (tmp_path / "model.pt2").rename(tmp_path / "modèle 1.PT2")
    model, ids = treadle.compile(path, dims={"ids_dim0": 1}), torch.tensor([[1, 6, 2, 2]])
    assert model.inputs[0].shape == (1, "ids_dim1")
    assert_same(model(ids)[0], network(ids, scale=2)["logits"])


@pytest.mark.parametrize("damage", ["empty", "cut", "weights alone"])
def test_a_file_that_holds_no_program_is_refused(damage, tied, tmp_path, capfd):
    path = tmp_path / "model.pt2"
    torch.export.save(tied[1], path)
    path.write_bytes(path.read_bytes()[: 2000 * (damage == "cut")])
    if damage == "weights alone":
        torch.save(tied[0].state_dict(), path)
    with pytest.raises(BadValueError, match=r"model\.pt2"):
        treadle.compile(path)
    assert capfd.readouterr().err == ""


def test_derived_dims(export, assert_same):
    def pairs(x, y):
        return x.view(-1, 2).sum(1) + y[1:]

    half = Dim("half")
    program = export(pairs, torch.ones(6), torch.ones(4), varying=[{0: 2 * half}, {0: half + 1}])
    model, x, y = treadle.compile(program), torch.randn(10), torch.randn(6)
    assert_same(model(x, y), pairs(x, y))
    for wrong in (torch.ones(11), y), (x, torch.ones(5)):
        with pytest.raises(treadle.Error):
            model(*wrong)


def test_a_size_that_would_take_another_path_is_refused(export):
    program = export(
        lambda x: x + (len(x.shape) if x.shape[0] % 3 else 5),
        torch.ones(4),
        varying=[{0: Dim.AUTO}],
    )
    model = treadle.compile(program)
    assert model(torch.ones(5)).tolist() == [2] * 5
    with pytest.raises(treadle.Error, match="exported for"):
        model(torch.ones(6))


def test_writes_show_through_views(export, assert_same):
    def write(x):
        y = x * 2
        row = y[1]
        y[:, 1:].relu_()
        row += 1
        return y, row

    x = torch.randn(3, 4)
    assert_same(treadle.compile(export(write, x))(x), write(x))


def test_writes_that_nothing_sees_need_no_second_trace(export, assert_same):
    def write(x):
        y = F.linear(x, x).relu_()
        y += x.sum(1)
        mask = y > 1
        mask &= y < 3
        return y.T.masked_fill_(mask, 7).unsqueeze_(0)

    x = torch.randn(3, 4)
    mod = from_exported_program(export(write, x), run_ep_decomposition=False)
    assert_same(treadle.compile(mod)(x), write(x))


@pytest.mark.parametrize(
    "share",
    [
        lambda y: F.dropout(y, 0.5, False)[:],
        lambda y: torch.einsum("ij->ji", y),
        lambda y: y.unbind()[1],
        lambda y: y.flatten().float(),
    ],
)
def test_a_write_that_another_tensor_sees_is_told_apart(share, export):
    def write(x):
        y = x * 2
        other = share(y)
        y.relu_()
        return other

    with pytest.raises(UnsupportedError, match="relu_"):
        from_exported_program(export(write, torch.ones(2, 2)), run_ep_decomposition=False)


def test_branches_and_loops(export, assert_same):
    def grow(x):
        x = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: 1 - x, (x,))
        start = torch.tensor(0), x
        return torch.while_loop(lambda n, x: x.sum() < 50, lambda n, x: (n + 1, x * 2), start)

    model = treadle.compile(export(grow, torch.ones(3), varying=[{0: Dim("n")}]))
    assert_same(model(torch.ones(2)), (torch.tensor(4), torch.full([2], 32.0)))
    assert_same(model(torch.tensor([-60.0])), (torch.tensor(0), torch.tensor([61.0])))


def test_scan_and_map(export, assert_same):
    pytest.importorskip("torch", "2.13")  # 2.10 exports a scan only for a fixed length

    def running(x):
        last, products = scan(lambda total, row: (total + row, total * row), x[0].clone(), x)
        return last, map_rows(lambda row, other: row - other, products, last)

    model = treadle.compile(export(running, torch.ones(3, 2), varying=[{0: Dim("n")}]))
    x = torch.tensor([[1.0, 2], [3, 4], [5, 6], [7, 8]])
    totals = x.cumsum(0) + x[0]
    assert_same(model(x), (totals[-1], (totals - x) * x - totals[-1]))


def test_one_error_lists_all_that_is_unsupported(export):
    def odd(x):
        return torch.linalg.det(x) + torch.linalg.det(x * 2), torch.rand(2), torch.fft.rfft(x)

    with pytest.raises(UnsupportedError) as error:
        treadle.compile(export(odd, torch.ones(2, 2)))
    for part in "det (2×): ", "rand, as it draws random numbers (1×): rand", "complex64":
        assert part in str(error.value)


def test_dropout_in_training_is_refused():
    with pytest.raises(UnsupportedError, match=r"eval\(\)"):
        treadle.compile(torch.export.export(nn.Dropout(), (torch.ones(2, 3),)))


def test_a_batch_norm_in_training_keeps_its_statistics(assert_same):
    layer = nn.BatchNorm1d(3)
    model = treadle.compile(layer, torch.ones(4, 3))
    for x in torch.randn(2, 4, 3):
        assert_same(model(x), layer(x))
    assert_same([model.state[name] for name, _ in layer.named_buffers()], list(layer.buffers()))


def test_a_module_must_be_exported_first():
    with pytest.raises(BadTypeError, match=r"torch\.export\.export"):
        treadle.compile(nn.ReLU())


def test_a_compiled_model_keeps_its_weights(assert_same):
    layer, x = nn.Linear(3, 2).bfloat16(), torch.ones(1, 3).bfloat16()
    model, expected = treadle.compile(torch.export.export(layer, (x,))), layer(x)
    nn.init.zeros_(layer.bias)
    assert_same(model(x), expected)


def test_a_converter_of_the_user(export):
    def negate(node, importer):
        return relax.op.negative(*importer.retrieve_args(node))

    program, converters = export(F.relu, torch.ones(2)), {"relu.default": negate}
    mod = from_exported_program(
        program, custom_convert_map=converters, unwrap_unit_return_tuple=True
    )
    assert run(mod, torch.ones(2)).numpy().tolist() == [-1, -1]


def test_from_fx(assert_same):
    network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(12, 2))
    traced, n = torch.fx.symbolic_trace(network), tvm.tir.Var("n", "int64")
    mod, x = from_fx(traced, [([n, 2, 4, 4], "float32")]), torch.randn(5, 2, 4, 4)
    assert mod["main"].params[0].struct_info.shape[0].same_as(n)
    assert_same(run(mod, x).numpy(), network(x))
    with pytest.raises(BadValueError, match="cannot export"):
        from_fx(traced, [([1, 7, 4, 4], "float32")])
