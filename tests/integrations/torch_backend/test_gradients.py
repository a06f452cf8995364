"""Training under `torch.compile`."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close


def both(network):
    """Two copies of a network, each with the function that runs it."""
    other = copy.deepcopy(network)
    return [(network, torch.compile(network, backend="treadle")), (other, other)]


def test_a_batch_norm_trains(left_to_pytorch):
    outcomes, x = [], torch.randn(4, 2, 5)
    for network, run in both(nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU())):
        run(x).square().sum().backward()
        outcomes.append([[x.grad for x in network.parameters()], network.state_dict()])
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert "convolution" not in left_to_pytorch()  # so the forward pass is not repeated


def test_gradients_and_theirs_are_right():
    outcomes, x = [], torch.randn(2, 4, requires_grad=True)
    for network, run in both(nn.Sequential(nn.Linear(4, 3), nn.Tanh())):
        total, weights = (y := run(x)).T[1].sum(), list(network.parameters())
        plain = torch.autograd.grad(total, weights, retain_graph=True)
        [slope] = torch.autograd.grad(total, x, create_graph=True)
        outcomes.append([y, plain, torch.autograd.grad(slope.square().sum(), weights)])
    assert_close(*outcomes)


def test_a_second_gradient_refuses_an_input_that_has_changed():
    x, shift = torch.ones(2, requires_grad=True), torch.ones(2)
    y = torch.compile(lambda x, shift: (x + shift).exp(), backend="treadle")(x, shift)
    shift.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_tangent_is_not_dropped():
    compiled, x = torch.compile(lambda x: x * 3, backend="treadle"), torch.ones(2)
    compiled(x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x * 3)
