"""What only CUDA has: streams, DLPack, graphs, large shared memory and the driver's statuses.

The tests that take `simulator` look inside the simulated driver, and skip on a real one.
"""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from gpu_programs import Program, pair
from numpy.testing import assert_array_equal
from tvm.runtime import empty, from_dlpack, tensor
from tvm.script import tir as T

import treadle
import tvm
from treadle.runtime import dlpack

calls = pytest.importorskip("treadle.runtime.gpu.cuda.calls")
api, call, GPU = calls.api, calls.call, tvm.cuda()
pytestmark = [pytest.mark.cuda, pytest.mark.skipif("not GPU.exist", reason="there is no GPU")]


@pytest.fixture
def model(build):
    return treadle.Model(build("cuda").executable)


class Library:
    """Another user of the GPU, whose stream keeps no order with the default one."""

    def __init__(self):
        with GPU.driver:
            self.stream = int(call(api.cuStreamCreate, api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def copy(self, target, source, size):
        with GPU.driver:
            call(api.cuMemcpyDtoDAsync, target, source, size, self.stream)

    def make(self, array):
        """Memory that will hold the array when the stream gets there."""
        memory, self.source = tensor(np.zeros_like(array), GPU), tensor(array, GPU)
        GPU.sync()
        self.copy(memory.pointer.address, self.source.pointer.address, array.nbytes)
        return memory

    def lend(self, array, view=lambda layout: layout):
        memory = self.make(array)
        layout = view(dlpack.array_at(memory.pointer.address, array.shape, array.dtype, memory))

        def export(stream):
            GPU.driver.order(self.stream, stream)
            return dlpack.to_capsule(layout, memory.__dlpack_device__())

        return SimpleNamespace(__dlpack__=export, __dlpack_device__=memory.__dlpack_device__)

    def read(self, start, count):
        """What the stream finds there."""
        with GPU.driver:
            seen = call(api.cuMemAlloc, 4 * count)
            self.copy(seen, start, 4 * count)
            call(api.cuStreamSynchronize, self.stream)
            call(api.cuMemcpyDtoH, array := np.empty(count, "float32"), seen, 4 * count)
            call(api.cuMemFree, seen)
        return array


@pytest.mark.parametrize("view", [lambda x: x[:8], lambda x: x[1:9], lambda x: x[::-2]])
def test_dlpack_keeps_the_order_of_another_stream_both_ways(model, view):
    library, (x, y) = Library(), pair(16)
    capsule = model(library.lend(x, view), y[:8]).__dlpack__(stream=library.stream)
    assert dlpack.device_in(capsule) == (2, 0)
    start = dlpack.layout_of(capsule).ctypes.data
    assert_array_equal(library.read(start, 8), 2 * view(x) + 3 * y[:8])


def test_an_export_waits_for_the_work_that_makes_it(model):
    library, (x, y) = Library(), pair(16)
    capsule = model(tensor(x, GPU), y).__dlpack__(stream=library.stream)
    start = dlpack.layout_of(capsule).ctypes.data
    assert_array_equal(library.read(start, 16), 2 * x + 3 * y)
    del capsule  # though the other stream might still be reading
    assert start not in [held.pointer.address for held in [tensor(x, GPU) for _ in range(9)]]


def test_only_a_contiguous_tensor_is_shared_or_written(build):
    library, (x, _) = Library(), pair(6)
    shared = from_dlpack(lent := library.lend(x))
    build("cuda")["scale"](lent, 2.0, 0)
    assert_array_equal(shared.numpy(), 2 * x)
    strided = library.lend(x, lambda layout: layout[::2])
    for use in from_dlpack, lambda given: build("cuda")["scale"](given, 2.0, 0):
        with pytest.raises(treadle.Error, match="contiguous"):
            use(strided)


def test_a_read_only_tensor_is_shared_and_never_written(build):
    memory = tensor(x := pair(6)[0], GPU)
    layout = dlpack.array_at(memory.pointer.address, [6], x.dtype, memory, is_writable=False)
    shared = from_dlpack(dlpack.to_capsule(layout, memory.__dlpack_device__(), max_version=(1, 0)))
    for given in shared, shared._create_view([6]), shared.__dlpack__(max_version=(1, 0)):
        with pytest.raises(treadle.Error, match="writable"):
            build("cuda")["scale"](given, 2.0, 0)
    with pytest.raises(treadle.Error, match="read-only"):
        shared.copyfrom(x)
    assert_array_equal(shared.numpy(), x)


@pytest.mark.parametrize("reader", ["treadle", "torch"])
def test_a_tensor_of_pytorchs_is_ordered_by_events_alone(build, simulator, monkeypatch, reader):
    library, (x, _) = Library(), pair(6)
    memory = library.make(x)

    class Tensor(SimpleNamespace):
        requires_grad = False
        is_neg = is_conj = _is_zerotensor = staticmethod(lambda: False)

        def contiguous(self):
            return self

    cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=library.stream))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    theirs = Tensor(shape=[6], dtype="torch.float32", data_ptr=lambda: memory.pointer.address)
    theirs.__dlpack_device__ = memory.__dlpack_device__
    build("cuda")["scale"](theirs, 2.0, 0)
    assert not simulator.calls["cuStreamSynchronize"]
    seen = library.read(memory.pointer.address, 6) if reader == "torch" else memory.numpy()
    assert_array_equal(seen, 2 * x)


def test_queued_work_outlives_its_model(build, tmp_path):
    build("cuda").export_library(tmp_path / "model.treadle")
    x, y = pair(4)
    result = treadle.load(tmp_path / "model.treadle")(tensor(x, GPU), tensor(y, GPU))
    empty([1], device=GPU)  # the first use of the driver since, which unloads the model
    assert_array_equal(result.numpy(), 2 * x + 3 * y)


def test_a_graph_is_made_once_when_a_shape_returns(build, simulator):
    model = treadle.Model(tvm.compile(Program, "cuda -graphs").executable)
    for seed in range(5):
        x, y = pair(33, seed)
        assert_array_equal(model(x, y), 2 * x + 3 * y)
    counted = "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuLaunchKernel"
    assert [simulator.calls[name] for name in counted] == [1, 4, 6]
    gc.collect()
    GPU.sync()
    held = len(simulator.objects)
    del model
    GPU.sync()
    assert len(simulator.objects) == held - 3  # the graph, the module and its one function


def test_a_repeated_call_only_launches(model, simulator):
    x, y = (tensor(array, GPU) for array in pair(8))
    model(x, y)
    simulator.calls.clear()
    model(x, y)
    assert {name for name in simulator.calls if "Current" not in name} == {"cuLaunchKernel"}


@T.prim_func
def reverse(A: T.Buffer((64, 256)), B: T.Buffer((64, 256))):
    for _ in T.thread_binding(1, "blockIdx.x"):
        with T.block("tile"):
            held = T.alloc_buffer((64, 256), scope="shared")
            for i in T.thread_binding(64, "threadIdx.x"):
                for j in range(256):
                    held[i, j] = A[i, j]
            for i in T.thread_binding(64, "threadIdx.x"):
                for j in range(256):
                    B[i, j] = held[63 - i, j]


def test_a_kernel_may_have_more_than_48_kb_of_shared_memory():
    a, b = pair(64 * 256).reshape(2, 64, 256)
    tvm.compile(reverse, "cuda -max_shared_memory_per_block=65536")(a, b)
    assert_array_equal(b, a[::-1])


CALLS = """cuCtxPushCurrent cuModuleLoadData cuModuleGetFunction cuFuncGetAttribute cuMemcpyHtoD
cuLaunchKernel cuMemcpyDtoDAsync cuMemcpyDtoH cuStreamBeginCapture cuGraphInstantiateWithFlags
cuGraphLaunch"""


@pytest.mark.parametrize("name", CALLS.split())
def test_a_call_that_fails_is_reported_and_spoils_nothing(build, simulator, name, tmp_path):
    build("cuda -graphs").export_library(tmp_path / "model.treadle")
    model, (x, y) = treadle.load(tmp_path / "model.treadle"), pair(4)
    simulator.failures[name] = "UNKNOWN"
    with pytest.raises(treadle.Error, match="failed with CUDA_ERROR_UNKNOWN"):
        model(model(x, y), y)
    assert_array_equal(model(x, y), 2 * x + 3 * y)


def test_the_pool_gives_back_idle_memory_when_the_device_is_full(simulator):
    x, _ = pair(3_000_001)
    copy = tensor(x, GPU).copyto(GPU)  # its source is idle, and has yet to be read
    simulator.failures["cuMemAlloc"] = "OUT_OF_MEMORY"
    before = GPU.available_global_memory
    assert empty([1_000_001], device=GPU).shape == (1_000_001,)
    assert GPU.available_global_memory > before
    assert_array_equal(copy.numpy(), x)


@pytest.mark.skipif("not tvm.cuda(1).exist", reason="there is one GPU")
def test_a_model_runs_on_the_gpu_of_its_arguments(model):
    other, (x, y) = tvm.cuda(1), pair(4)
    result = model(tensor(x, GPU).copyto(other), y)
    assert result.device == other
    assert_array_equal(result.numpy(), 2 * x + 3 * y)
    with pytest.raises(treadle.Error, match="'y' is on cuda:0, but must be on cuda:1"):
        model(result, tensor(y, GPU))
