"""`RealizeVDevice` and `UpdateVDevice`, and functions that span the CPU and a GPU."""

import numpy as np
import pytest
from tvm.relax.transform import RealizeVDevice, UpdateVDevice
from tvm.script import ir as I
from tvm.script import relax as R

import treadle
import tvm
from treadle.relax.sizes import leaves
from treadle.relax.well_formed import problems
from tvm import relax

HOST, OPENCL = I.vdevice("llvm"), I.vdevice("opencl")
WEIGHT = np.random.default_rng(0).standard_normal((8, 8)).astype("float32")
Matrix = R.Tensor((8, 8), "float32")


def realized(main):
    mod = RealizeVDevice()(tvm.IRModule({"main": main}, global_infos={"vdevice": [HOST, OPENCL]}))
    assert not problems(mod)
    tvm.ir.assert_structural_equal(RealizeVDevice()(mod), mod)
    return mod


def kinds(*values):
    devices = (leaf.vdevice for leaf in leaves(*(value.struct_info for value in values)))
    return [device and device.target.kind.name for device in devices]


def copies(mod):
    return mod.script().count("R.to_vdevice")


@R.function
def main(x: Matrix, y: Matrix):
    first = R.hint_on_device(R.nn.relu(R.matmul(x, R.const(WEIGHT))), tvm.cpu())
    second = R.matmul(R.hint_on_device(first, tvm.opencl()), R.const(WEIGHT))
    there = second * R.exp(R.ones((8, 8), "float32")) + y
    return there, R.tanh(R.hint_on_device(there, tvm.cpu()))


def test_a_hint_places_its_operand_or_copies_it():
    mod = realized(main)
    assert kinds(*mod["main"].params) == ["llvm", "opencl"]
    assert kinds(mod["main"].body) == ["opencl", "llvm"]
    assert copies(mod) == 2


def test_devices_pass_through_tuples_casts_branches_and_packed_calls():
    @R.function
    def main(flag: R.Tensor((), "bool"), pair: R.Tuple(Matrix, Matrix), z: R.Tensor(ndim=2)):
        if flag:  # noqa: SIM108
            chosen = R.match_cast(z, Matrix)
        else:
            chosen = R.call_dps_packed("negate", [pair[1]], Matrix)
        return R.hint_on_device(chosen, tvm.opencl())

    mod = realized(main)
    assert kinds(*mod["main"].params) == [None, None, "opencl", "opencl"]
    assert copies(mod) == 0


def test_a_hint_needs_no_declaration():
    mod = RealizeVDevice()(tvm.IRModule({"main": main}))
    assert kinds(*mod["main"].params) == ["llvm", "opencl"]
    tvm.ir.assert_structural_equal(tvm.script.from_source(mod.script(show_meta=True)), mod)


def test_operands_on_two_devices_are_refused():
    @R.function
    def main(x: Matrix, y: Matrix):
        return R.hint_on_device(x, tvm.cpu()) + R.hint_on_device(y, tvm.opencl())

    with pytest.raises(treadle.Error, match=r"different devices.*R\.to_vdevice"):
        realized(main)


def test_an_update_reaches_parameters_and_copies():
    before = realized(main)
    after = UpdateVDevice(cuda := I.vdevice("cuda", 1), 1)(before)
    assert "opencl" not in after.script()
    assert kinds(*after["main"].params) == ["llvm", "cuda"]
    assert [mod.global_infos["vdevice"][1] for mod in (before, after)] == [OPENCL, cuda]
    with pytest.raises(treadle.Error, match="2 vdevices, and none at 2"):
        UpdateVDevice(cuda, 2)(before)


@pytest.mark.parametrize("builds_for_gpu", [False, True])
def test_one_function_runs_on_the_cpu_and_a_gpu(gpu, builds_for_gpu):
    mod = UpdateVDevice(I.vdevice(gpu.type), 1)(realized(main))
    built = tvm.compile(mod, gpu.type if builds_for_gpu else "llvm")
    on_gpu = built.imports[0].inspect_source()
    assert "matmul" in on_gpu
    assert "tanh" not in on_gpu
    assert "packed" not in on_gpu  # which is the CPU's algorithm
    x, y = np.random.default_rng(1).standard_normal((2, 8, 8)).astype("float32")
    run = relax.VirtualMachine(built, [tvm.cpu(), gpu])["main"]
    there, here = run(tvm.runtime.tensor(x), tvm.runtime.tensor(y, gpu))
    assert (there.device, here.device) == (gpu, tvm.cpu())
    exact = np.maximum(x.astype("float64") @ WEIGHT, 0) @ WEIGHT * np.e + y
    np.testing.assert_allclose(there.numpy(), exact, atol=1e-4)
    np.testing.assert_allclose(here.numpy(), np.tanh(exact), atol=1e-4)
    with pytest.raises(treadle.Error, match=f"'x' is on {gpu}, but must be on cpu"):
        run(tvm.runtime.tensor(x, gpu), tvm.runtime.tensor(y, gpu))
