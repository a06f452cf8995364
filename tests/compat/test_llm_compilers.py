"""What a compiler of language models, such as MLC LLM, asks of TVM beside `nn.llm`."""

import os
import subprocess
import sys
import tarfile
import types

import numpy as np
import pytest
import tvm.contrib.tar
from tvm.relax.dpl import is_op, wildcard
from tvm.relax.frontend import nn
from tvm.script import tir as T

import treadle
import tvm
from treadle.target import Cpu
from tvm import dlight, relax, te, tir

WIDTH, GROUP = 64, 32


def dequantize(words, scales):
    def weight(column, k):
        steps = words[column, k // 8] >> (k % 8 * 4).astype("uint32") & 15
        return (steps.astype("float32") - 7) * scales[column, k // GROUP]

    return te.compute(relax.ShapeExpr([WIDTH, WIDTH]), weight, "dequantized")


class Layer(nn.Module):
    def __init__(self):
        self.words = nn.Parameter([WIDTH, WIDTH // 8], "uint32")
        self.scales = nn.Parameter([WIDTH, WIDTH // GROUP], "float32")
        self.bias = nn.Parameter([WIDTH], "float32")

    def forward(self, x):
        weight = nn.tensor_expr_op(dequantize, "unpack", [self.words, self.scales])
        x = nn.matmul(x, nn.permute_dims(weight))
        return nn.gelu(x + self.bias if self.bias else x, approximate=True)


def pipeline():
    """It names the target of some kernels before it makes the others, and plans memory."""
    steps, call_tir = relax.transform, is_op("relax.call_tir")
    unpacked = call_tir(wildcard(), relax.dpl.is_tuple([wildcard(), wildcard()]))
    product = call_tir(wildcard(), relax.dpl.is_tuple([wildcard(), unpacked]))
    names = """RewriteDataflowReshape ToNonDataflow RemovePurityChecking CallTIRRewrite
        StaticPlanBlockMemory RewriteCUDAGraph LowerGPUIPCAllocStorage LowerAllocTensor
        KillAfterLastUse LowerRuntimeBuiltin VMShapeLower AttachGlobalSymbol"""
    return tvm.transform.Sequential(
        [
            tir.transform.BindTarget(tvm.target.Target("llvm")),
            steps.FuseTransposeMatmul(),
            relax.backend.DispatchSampling(),
            relax.backend.DispatchSortScan(),
            steps.LegalizeOps(),
            steps.FuseOpsByPattern([("quantized", product)]),
            steps.FuseTIR(),
            dlight.ApplyDefaultSchedule(dlight.cpu.GEMV()),
            tir.transform.ForceNarrowIndexToInt32(),
            *(getattr(steps, name)() for name in names.split()),
        ]
    )


def compiled(layers):
    model = nn.ModuleList(Layer() for _ in range(layers))
    model.main = lambda x: model(x)
    spec = {"x": nn.spec.Tensor(["n", WIDTH], "float32"), "$": {"param_mode": "packed"}}
    mod = model.export_tvm({"main": spec})[0]
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 8})
    kernels = []

    @tir.transform.prim_func_pass(opt_level=0)
    def note(func, mod, ctx):
        kernels.append(func.script())
        return func

    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": False}):
        return tvm.compile(mod, "llvm", relax_pipeline=pipeline(), tir_pipeline=note), kernels


def test_a_copied_pipeline_multiplies_by_packed_weights_in_few_native_calls():
    (few, _), (built, kernels) = compiled(3), compiled(6)
    assert len(kernels) == 3
    assert not any("dequantized" in kernel for kernel in kernels)
    steps = [[step.op for step in x.executable.routine("main").code] for x in (few, built)]
    for op in "run", "relax.memory.alloc_tensor":
        assert steps[0].count(op) == steps[1].count(op)

    random = np.random.default_rng(0)
    words = random.integers(0, 2**32, (WIDTH, WIDTH // 8), "uint32")
    scales, bias, x = (
        random.standard_normal(shape, "float32") / 32 for shape in [(WIDTH, 2), WIDTH, (5, WIDTH)]
    )
    steps = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(WIDTH, WIDTH)
    wanted = x
    for _ in range(6):
        y = wanted @ ((steps - 7) * scales.repeat(GROUP, 1)).T + bias
        wanted = y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    for rows in 1, 2, 5:
        got = main(x[:rows], [words, scales, bias] * 6)
        np.testing.assert_allclose(got.numpy(), wanted[:rows], atol=1e-6)


def test_two_layers_may_call_one_public_kernel():
    @T.prim_func
    def double(x: T.Buffer(2), y: T.Buffer(2)):
        for i in range(2):
            y[i] = x[i] * 2.0

    def twice(x):
        return nn.tensor_ir_op(double, "other_name", [x], nn.Tensor.placeholder([2], "float32"))

    model = nn.Module()
    model.main = lambda x: twice(twice(x))
    main = model.jit({"main": {"x": nn.spec.Tensor([2], "float32")}}, out_format="numpy")["main"]
    assert main(np.ones(2, "float32")).tolist() == [4, 4]


def test_a_targets_kind_prints_as_its_name():
    assert str(tvm.target.Target("llvm -mcpu=znver3").kind) == "llvm"


def test_the_hosts_target_names_its_triple():
    target, name = tvm.target.Target.from_device("cpu"), "tvm.codegen.llvm.GetDefaultTargetTriple"
    assert target.attrs["mtriple"] == tvm.get_global_func(name)()
    assert Cpu.of(target) == Cpu.of(tvm.target.Target("llvm"))


def test_tvm_ffi_shares_the_registry(monkeypatch):
    import tvm_ffi
    from tvm_ffi.container import Array

    assert Array is tvm.ir.Array
    monkeypatch.setitem(sys.modules, "my_api", api := types.ModuleType("my_api"))
    tvm_ffi.init_ffi_api("my.space", "my_api")
    tvm.register_global_func("my.space.Double", lambda x: 2 * x)
    assert api.Double(4) == 8
    tvm_ffi.registry.remove_global_func("my.space.Double")
    with pytest.raises(AttributeError, match=r"registered as 'my\.space\.Double'"):
        api.Double(4)


def test_an_installed_tvm_ffi_is_not_shadowed(tmp_path):
    (tmp_path / "tvm_ffi.py").write_text("is_installed = True")
    program = "import sys, tvm; sys.path.append(sys.argv[1]); from tvm_ffi import is_installed"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_an_archive_is_flat_and_stays_in_its_directory(tmp_path):
    (source := tmp_path / "a.o").write_text("code")
    tvm.contrib.tar.tar(archive := tmp_path / "lib.tar", [source])
    tvm.contrib.tar.untar(archive, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["a.o"]
    with pytest.raises(treadle.Error, match="two files named"):
        tvm.contrib.tar.tar(archive, [source, tmp_path / "out" / "a.o"])
    with tarfile.open(archive, "w") as escaping:
        escaping.add(source, "../b.o")
    with pytest.raises(tarfile.OutsideDestinationError):
        tvm.contrib.tar.untar(archive, tmp_path / "out")
