"""The operators that only gradients use, against what PyTorch's autograd gives."""

import torch
from torch.nn import functional

from table import bound, case, ints, sweep
from treadle.relax import op
from treadle.relax.op.nn.pooling import AdaptiveAvgPool1d


def backward(forward, *args, **options):
    def reference(gradient, x, *others):
        leaf = torch.tensor(x, requires_grad=True)
        result = forward(leaf, *map(torch.tensor, others), *args, **options)
        return torch.autograd.grad(result, leaf, torch.tensor(gradient))[0].numpy()

    return reference


sweep(
    "take",
    bound(op.grad.take_backward, axis=1),
    backward(lambda x, picks: x[:, picks]),
    lambda n: [(n, 6, 2), (n, 4, 2), ints(-4, 4, 6, dtype="int64")],
)
case(
    "take-flat",
    op.grad.take_backward,
    backward(torch.take),
    (2, 4),
    (3, 2),
    ints(0, 6, 2, 4, dtype="int64"),
)
for how, shape in ("mean", ()), ("sum", ()), ("none", (4, 2)):
    case(
        f"nll_loss-{how}",
        bound(op.grad.nll_loss_backward, how, 1),
        backward(functional.nll_loss, reduction=how, ignore_index=1),
        shape,
        (4, 3, 2),
        ints(0, 3, 4, 2, dtype="int64"),
        (3,),
        batched=3 * (how == "none"),
    )
for name in "max", "avg":
    case(
        f"{name}_pool2d",
        bound(getattr(op.grad, f"{name}_pool2d_backward"), 3, 2, 1, 1, True, True),
        backward(getattr(functional, f"{name}_pool2d"), 3, 2, 1, ceil_mode=True),
        (1, 2, 4, 3),
        (1, 2, 6, 5),
        batched=2,
    )
case(
    "adaptive",
    bound(op.grad.pool_backward, AdaptiveAvgPool1d([3])),
    backward(functional.adaptive_avg_pool1d, 3),
    (2, 2, 3),
    (2, 2, 7),
    batched=2,
)
