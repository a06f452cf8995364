"""Compiled functions on a GPU: what they take and give, and how they fail."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_programs import TABLE, pair
from numpy.testing import assert_array_equal
from tvm.runtime import empty, tensor

import treadle
import tvm
from tvm import relax


@pytest.fixture(params=["", " -graphs"])
def model(build, gpu, request):
    return treadle.Model(build(gpu.type + request.param).executable)


def test_arrays_give_arrays_for_every_size(model):
    for seed, count in enumerate([5, 5, 0, 70, 5, 5, 1, 70]):
        x, y = pair(count, seed)
        result = model(x, y)
        assert type(result) is np.ndarray
        assert_array_equal(result, 2 * x + 3 * y)


def test_tensors_give_tensors_that_later_calls_leave_alone(model, gpu):
    inputs = [pair(40, seed) for seed in range(4)]
    results = [model(tensor(x, gpu), y) for x, y in inputs]
    for result, (x, y) in zip(results, inputs, strict=True):
        assert result.device == gpu
        assert_array_equal(result.numpy(), 2 * x + 3 * y)


def test_threads_share_a_model(model):
    def check(seed):
        x, y = pair(1 + seed % 3 * 200, seed)
        assert_array_equal(model(x, y), 2 * x + 3 * y)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(18)))


def test_a_saved_model_runs_again(model, tmp_path):
    model.save(tmp_path / "model.treadle")
    x, y = pair(9)
    assert_array_equal(treadle.load(tmp_path / "model.treadle")(x, y), 2 * x + 3 * y)


def test_a_kernel_takes_scalars_and_writes_into_its_arguments(machine, gpu):
    array, there = np.float32([1, 2]), tensor(np.float32([1, 2]), gpu)
    for given in array, there:
        machine["scale"](given, 0.5, -3)
        assert np.asarray(given).tolist() == [-2.5, -2]


def test_a_view_that_is_not_aligned_can_be_read_and_written(machine, gpu):
    source, target = (tensor(np.arange(65, dtype="float32") * k, gpu) for k in (1, -1))
    machine["rotate"](source._create_view([64], None, 4), target._create_view([64], None, 4))
    assert target.numpy().tolist() == [0, *range(5, 65), 1, 2, 3, 4]


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_reads_its_condition_from_the_device(machine, gpu, flag):
    result = machine["doubled_if"](tensor(np.bool_(flag), gpu), tensor(TABLE[:3], gpu))
    assert result.device == gpu
    assert_array_equal(result.numpy(), TABLE[:3] * (1 + flag))


def test_the_machine_keeps_arguments_and_times_calls(machine, gpu):
    x, y = pair(7)
    machine.set_input("main", x, y=y)
    machine.invoke_stateful("main")
    assert_array_equal(machine.get_outputs("main").numpy(), 2 * x + 3 * y)
    there = tensor(np.float32([0]), gpu)
    timing = machine.time_evaluator("scale", gpu, number=3, repeat=2)(there, 1.0, 1)
    assert (len(timing.results), there.numpy().item()) == (2, 7)


def test_a_cache_grows_on_the_device(gpu):
    def builtin(name):
        return tvm.get_global_func(f"vm.builtin.attention_kv_cache_{name}")

    rows = pair(3)
    cache = builtin("create")(tensor(rows, gpu), (2, 3), -1)
    held = builtin("view")(builtin("append")(cache, tensor(-rows, gpu)))
    assert held.device == gpu
    assert_array_equal(held.numpy(), [*rows, *-rows])


def test_the_source_can_be_read_after_a_save(build, gpu, tmp_path):
    build(gpu.type).export_library(tmp_path / "saved.so")
    [kernels] = tvm.runtime.load_module(tmp_path / "saved.so").imports
    assert kernels.kind == gpu.type
    assert {"cuda": "__syncthreads()", "opencl": "barrier("}[gpu.type] in kernels.inspect_source()


def test_an_index_out_of_range_is_named_and_the_next_call_works(machine):
    for bad in 5, -(2**40):
        with pytest.raises(treadle.Error, match=f"{bad}"):
            machine["look_up"](np.int64([1, bad, 2]))
        assert machine["look_up"](np.int64([4, 0])).numpy().tolist() == [50, 10]


def test_bad_arguments_are_refused(machine, build, gpu):
    x, y = pair(4)
    with pytest.raises(treadle.Error, match=f"input 'y' is on cpu:0, but must be on {gpu.type}"):
        machine["main"](tensor(x, gpu), tensor(y))
    with pytest.raises(treadle.Error, match="must be float32, but is int32"):
        machine["main"](x, empty([4], "int32", gpu))
    with pytest.raises(treadle.Error, match=r"axis 0 of input 'y'.*4"):
        machine["main"](x, empty([5], device=gpu))
    with pytest.raises(treadle.Error, match=rf"give tvm.{gpu.type}\(\)"):
        relax.VirtualMachine(build(gpu.type), tvm.cpu())
    with pytest.raises(treadle.Error, match=r"needs 100000 threads"):
        machine["scale"](empty([100_000], device=gpu), 1.0, 0)


def test_code_for_the_cpu_refuses_a_tensor_on_a_gpu(encoder, gpu):
    model, (ids, mask) = treadle.compile(encoder.module()), encoder.inputs()
    with pytest.raises(treadle.Error, match=f"'mask' is on {gpu}.*compile for {gpu.type}"):
        model(ids, tensor(mask, gpu))
