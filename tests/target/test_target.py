"""How targets are spelled: options, tags and TVM's helpers."""

import pytest

import treadle
import tvm
from treadle.target import Cpu, Gpu, Target
from treadle.target.tags import tags


@pytest.mark.parametrize("options", ["-num-cores 16", "--num-cores=16", "--num-cores 16"])
def test_a_value_follows_a_space_or_an_equals_sign(options):
    target = Target(f"llvm {options} -system-lib -fast-math False -mattr +avx2,-fma")
    expected = {"num-cores": 16, "system-lib": True, "fast-math": False, "mattr": ["+avx2", "-fma"]}
    assert target.attrs == expected
    assert Target(str(target)) == target


def test_a_host_is_an_option():
    assert Target("cuda --host llvm") == Target("cuda", host="llvm")


@pytest.mark.parametrize("text", ["llvm haswell", "llvm -num-cores 4 8", "llvm -mcpu=haswell x"])
def test_a_stray_word_is_refused(text):
    with pytest.raises(treadle.Error, match="looks like -name=value"):
        Target(text)


def test_each_tag_names_a_machine():
    for name, target in tvm.target.list_tags().items():
        assert Target({"tag": name}) == Target(target.export()) == target
        if target.kind.name != "metal":
            assert Cpu.of(target).vector_bytes >= 16
            assert (Gpu.of(target) is not None) == name.startswith("nvidia/")


def test_the_figures_of_tags():
    assert Target("nvidia/quadro-rtx-6000").arch == "sm_75"
    assert Target("nvidia/nvidia-a100 -max_num_threads 64").l2_cache_size_bytes == 40 << 20
    assert Cpu.of(Target("nvidia/jetson-agx-orin-64gb")).name == "cortex-a78"
    assert "avx512vnni" in Cpu.of(Target("aws/cpu/c5.24xlarge")).features
    with pytest.raises(treadle.Error, match="there are nvidia/nvidia-a100"):
        Target("nvidia/nvidia-a1000")


def test_a_tag_of_ones_own():
    try:
        tvm.target.register_tag("lab/box", {"kind": "llvm", "mcpu": "znver3"})
        assert (Target("lab/box").mcpu, Target("lab/box").tag) == ("znver3", "lab/box")
        with pytest.raises(treadle.Error, match="override"):
            tvm.target.register_tag("lab/box", {"kind": "llvm"})
    finally:
        del tags()["lab/box"]


def test_tvms_helpers():
    mali = tvm.target.mali(options=["-max_num_threads=64"])
    assert (mali.keys, Gpu.of(mali).max_threads) == (["mali", "opencl", "gpu"], 64)
    assert mali.get_target_device_type() == tvm.opencl().dlpack_device_type()
    assert not Cpu.of(tvm.target.arm_cpu("rk3399")).is_x86
    both = Target.canon_multi_target_and_host({1: "llvm", 2: "cuda"}, "llvm")
    assert both == [Target("llvm", "llvm"), Target("cuda", "llvm")]
