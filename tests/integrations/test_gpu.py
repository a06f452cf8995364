"""PyTorch's tensors and back end, and `nn.jit`, on a GPU."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from tvm.relax.frontend import nn

import treadle
import tvm
from treadle.integrations.torch_backend import backend


@pytest.fixture
def place(gpu):
    """Where PyTorch keeps its tensors: on the same GPU, if it can."""
    torch.compiler.reset()
    torch.manual_seed(0)
    return "cuda" if gpu.type == "cuda" and torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_the_back_end_runs_on_a_stream_of_the_callers(gpu, place, freeze):
    network = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU()).to(place)
    options = {"freeze": freeze} | ({"target": gpu.type} if place == "cpu" else {})
    compiled = torch.compile(network, backend=backend, options=options)
    streams = torch.get_device_module(place)
    streams.synchronize()
    with streams.stream(streams.Stream()):
        for _ in range(3):
            x = torch.randn(4, 5, device=place).T
            assert_close(compiled(x), network(x))


@torch.no_grad()
def test_the_back_end_takes_the_attention_that_pytorch_chooses(gpu, place):
    def attend(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    operands = torch.randn(3, 1, 2, 16, 8, device=place).half()
    compiled = torch.compile(attend, backend=backend, options={"target": gpu.type})
    assert_close(compiled(*operands), attend(*operands), atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
def test_a_model_takes_pytorchs_tensors_and_gives_what_it_can_share(gpu, place, dtype):
    class Reverse(torch.nn.Module):
        def forward(self, x):
            return x.flip(0)

    x = torch.arange(7, device=place).to(dtype)[1:]
    model = treadle.compile(torch.export.export(Reverse(), (x.cpu(),)), target=gpu.type)
    result = model(x)
    if isinstance(result, np.ndarray):
        result = tvm.runtime.tensor(result)
    assert_close(torch.from_dlpack(result), x.flip(0))


def test_jit_runs_on_the_device(gpu, place):
    layer, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
    layer.weight.data = (weight := torch.randn(2, 3)).numpy()
    spec = {"forward": {"x": nn.spec.Tensor([4, 3], "float32")}}
    assert_close(layer.jit(spec, gpu)["forward"](x.to(place)).cpu(), x @ weight.T)
