"""Losses, optimisers and the trainer take the steps that PyTorch takes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax.training import SetupTrainer, Trainer, loss, optimizer
from tvm.script import ir as I
from tvm.script import relax as R

import tvm
from treadle import Error, compile
from tvm import relax

random = np.random.default_rng(0)
LOGITS, SCORES = random.standard_normal((2, 6, 4))
CLASSES, WEIGHTS = np.array([0, 3, 1, 1, 2, 0]), random.uniform(1, 2, 4)
ONE_HOT = np.eye(4, dtype="int64")[CLASSES]


def info(array):
    return relax.TensorStructInfo(array.shape, array.dtype)


def machine(mod):
    return relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())


@pytest.mark.parametrize(
    ("ours", "theirs", "targets"),
    [
        (loss.L1Loss(), F.l1_loss, [SCORES]),
        (loss.MSELoss("none"), torch.nn.MSELoss(reduction="none"), [SCORES]),
        (loss.CrossEntropyLoss("sum"), torch.nn.CrossEntropyLoss(reduction="sum"), [CLASSES]),
        (
            loss.CrossEntropyLoss(ignore_index=1),
            lambda x, y, w: F.cross_entropy(x, y, w, ignore_index=1),
            [CLASSES, WEIGHTS],
        ),
        (
            loss.CategoricalCrossEntropyLoss("sum"),
            lambda x, y, w: F.cross_entropy(x, y.double(), w, reduction="sum"),
            [ONE_HOT, WEIGHTS],
        ),
        (
            loss.CategoricalCrossEntropyLoss(ignore_index=0),
            lambda x, y: F.cross_entropy(x, y.argmax(1), ignore_index=0),
            [ONE_HOT],
        ),
    ],
)
def test_losses(ours, theirs, targets):
    arrays = [LOGITS, *targets]
    func = ours(*map(info, arrays)).with_attr("global_symbol", "main")
    found = compile(tvm.IRModule({"main": func}), cache=False)(*arrays)
    np.testing.assert_allclose(found, theirs(*map(torch.tensor, arrays)), rtol=1e-12)


@I.ir_module
class Model:
    """A linear layer, whose state is the sum of all that it has predicted."""

    I.module_attrs({"param_num": 2, "state_num": 1})

    @R.function
    def backbone(
        x: R.Tensor((6, 4), "float64"),
        w: R.Tensor((4, 4), "float64"),
        b: R.Tensor((4,), "float64"),
        seen: R.Tensor((), "float64"),
    ):
        with R.dataflow():
            y = R.linear(x, w, b)
            total = seen + R.sum(y)
            R.output(y, total)
        return y, total


def trainer_with(rule, **options):
    mod = SetupTrainer(loss.MSELoss(), rule, [info(LOGITS), info(SCORES)])(Model)
    return Trainer(mod, machine(mod), tvm.cpu(), **options)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optimizer.SGD, torch.optim.SGD, {"weight_decay": 0.1}),
        (optimizer.MomentumSGD, torch.optim.SGD, {"momentum": 0.9}),
        (optimizer.MomentumSGD, torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
        (optimizer.Adam, torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ],
)
def test_steps(ours, theirs, options):
    start = {"w": SCORES[:4], "b": WEIGHTS}
    trainer = trainer_with(ours(0.1, **options))
    trainer.load_params(start)
    params = [torch.tensor(value, requires_grad=True) for value in start.values()]
    rule, seen = theirs(params, 0.1, **options), 0
    for _ in range(4):
        y = F.linear(torch.tensor(LOGITS), *params)
        np.testing.assert_allclose(trainer.predict(LOGITS).numpy(), y.detach(), rtol=1e-10)
        error, seen = F.mse_loss(y, torch.tensor(SCORES)), seen + y.sum().item()
        assert trainer.update(LOGITS, SCORES).numpy() == pytest.approx(error.item(), rel=1e-10)
        rule.zero_grad()
        error.backward()
        rule.step()
    np.testing.assert_allclose(trainer.export_params()["w"].numpy(), params[0].detach(), rtol=1e-10)
    assert trainer.export_states()["seen"].numpy() == pytest.approx(seen)


def test_dampening_holds_from_the_first_step():
    rule = optimizer.MomentumSGD(1, 0.5, dampening=0.25).init(relax.Var("w", info(WEIGHTS)))
    step = machine(tvm.IRModule({"MomentumSGD": rule.get_function()}))["MomentumSGD"]
    [moved], state = step([WEIGHTS], [WEIGHTS], rule.state)
    assert isinstance(state, tvm.ir.Array)
    np.testing.assert_allclose(moved.numpy(), WEIGHTS / 4)


def test_a_trainer_refuses_what_does_not_fit():
    trainer = trainer_with(optimizer.SGD(0.1), zero_init_param_state=False)
    for message, use in {
        r"\['w', 'b'\] have no values": lambda: trainer.predict(LOGITS),
        "there is no parameter 'v'": lambda: trainer.load_params({"v": WEIGHTS}),
        r"shape \(4, 4\), not float64 of \(4,\)": lambda: trainer.load_params({"w": WEIGHTS}),
        "takes 1 inputs, not 2": lambda: trainer.update([LOGITS, LOGITS], SCORES),
        "SetupTrainer has transformed": lambda: Trainer(Model, trainer.vm),
    }.items():
        with pytest.raises(Error, match=message):
            use()
    trainer.xaiver_uniform_init_params()
    assert 0 < np.abs(trainer.export_params()["w"].numpy()).max() <= (6 / 8) ** 0.5


def test_the_example_trains_in_step_with_pytorch():
    ours, theirs = runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"))["main"]()
    assert ours[-1] < ours[0] / 20
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
