"""Trains a small classifier to tell three spirals apart, and takes the same steps in PyTorch.

python examples/train.py
"""

import numpy as np
import torch
from tvm.relax.training import SetupTrainer, Trainer
from tvm.relax.training.loss import CrossEntropyLoss
from tvm.relax.training.optimizer import Adam
from tvm.script import ir as I
from tvm.script import relax as R

import tvm
from tvm import relax

POINTS, CLASSES, STEPS, RATE = 192, 3, 150, 0.02


@I.ir_module
class Model:
    I.module_attrs({"param_num": 4, "state_num": 0})

    @R.function
    def backbone(
        x: R.Tensor(("n", 2), "float32"),
        w1: R.Tensor((32, 2), "float32"),
        b1: R.Tensor((32,), "float32"),
        w2: R.Tensor((3, 32), "float32"),
        b2: R.Tensor((3,), "float32"),
    ):
        with R.dataflow():
            logits = R.linear(R.nn.gelu(R.linear(x, w1, b1)), w2, b2)
            R.output(logits)
        return logits


def spirals(random):
    labels = np.arange(POINTS) % CLASSES
    radius = random.uniform(0.1, 2, POINTS)
    angle = 2 * radius + 2 * np.pi * labels / CLASSES + random.normal(0, 0.15, POINTS)
    return np.float32([radius * np.cos(angle), radius * np.sin(angle)]).T.copy(), labels


def in_treadle(weights, points, labels):
    batch = tvm.tir.Var("n", "int64")
    loss_args = [R.Tensor((batch, CLASSES), "float32"), R.Tensor((batch,), "int64")]
    mod = SetupTrainer(CrossEntropyLoss(), Adam(RATE), loss_args)(Model)
    trainer = Trainer(mod, relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu()), tvm.cpu())
    trainer.load_params(weights)
    losses = [float(trainer.update(points, labels).numpy()) for _ in range(STEPS)]
    return losses, trainer.predict(points).numpy().argmax(1)


def in_pytorch(weights, points, labels):
    w1, b1, w2, b2 = params = [torch.tensor(w, requires_grad=True) for w in weights]
    optimizer, functional, losses = torch.optim.Adam(params, RATE), torch.nn.functional, []
    for _ in range(STEPS):
        hidden = functional.gelu(functional.linear(torch.tensor(points), w1, b1))
        loss = functional.cross_entropy(functional.linear(hidden, w2, b2), torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    random = np.random.default_rng(0)
    points, labels = spirals(random)
    weights = [np.float32(random.normal(0, 0.5, shape)) for shape in [(32, 2), 32, (3, 32), 3]]
    ours, predicted = in_treadle(weights, points, labels)
    theirs = in_pytorch(weights, points, labels)
    print("step  Treadle  PyTorch")
    for step in [*range(0, STEPS, 25), STEPS - 1]:
        print(f"{step:4}  {ours[step]:.5f}  {theirs[step]:.5f}")
    print(f"{np.mean(predicted == labels):.0%} of the points are classified correctly")
    return ours, theirs


if __name__ == "__main__":
    main()
