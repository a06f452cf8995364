"""Old and new GPUs and drivers, on the simulator, with whichever NVRTC is installed."""

import pytest
from gpu_programs import Program, pair
from numpy.testing import assert_array_equal

import treadle
import tvm
from treadle.backend import nvrtc
from treadle.runtime.gpu.cuda_versions import Release

pytestmark = pytest.mark.cuda


def run(target="cuda"):
    model, (x, y) = treadle.compile(Program, target=target), pair(4)
    assert_array_equal(model(x, y), 2 * x + 3 * y)
    return model._executable.device_code[0].arch


def test_a_v100_runs_or_is_sent_to_cuda_12(pretend):
    pretend(arch=70)
    if nvrtc.release().major == 12:
        assert run() == "sm_70"
    else:
        with pytest.raises(treadle.Error, match=r"for sm_70.*uninstall.*treadle\[cuda12\]"):
            run()
    with pytest.raises(treadle.Error, match="needs sm_75 or later, and this GPU is an sm_70"):
        run("cuda -tensor-cores")


def test_a_gpu_that_is_later_than_nvrtc_runs_its_ptx(pretend, simulator):
    pretend(arch=990)
    assert run() != "sm_990"
    assert simulator.calls["cuModuleLoadData"] == 2


def test_an_older_minor_release_loads_machine_code_but_no_ptx(pretend):
    major, minor = nvrtc.release()
    pretend(release=(major, 0))
    assert run() == "sm_90"
    if minor:
        with pytest.raises(treadle.Error, match=rf"-arch=sm_90, or update .* to CUDA {major}\."):
            run("cuda -arch=sm_80")


def test_code_for_a_later_gpu_says_what_to_compile_for(pretend):
    pretend(arch=86)
    with pytest.raises(treadle.Error, match=r"compiled for sm_90.*again with -arch=sm_86$"):
        run("cuda -arch=sm_90")


@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_90"], ids=["compiling", "loading"])
def test_a_driver_for_cuda_12_is_sent_to_its_nvrtc(pretend, target):
    pretend(release=(12, 4))
    if nvrtc.release().major == 12:
        assert run(target) == "sm_90"
    else:
        with pytest.raises(treadle.Error, match=r"for CUDA 12\.4.*update.*treadle\[cuda12\]"):
            run(target)


def test_a_driver_for_cuda_11_is_too_old(pretend):
    pretend(release=(11, 8))
    assert not tvm.cuda().exist
    with pytest.raises(treadle.Error, match=r"for CUDA 11\.8: update .* CUDA 12"):
        tvm.cuda().sync()


def test_the_cache_keeps_the_code_of_each_nvrtc_apart(simulator, monkeypatch):
    run("cuda -arch=sm_90")
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda *_: pytest.fail("compiled again"))
    run("cuda -arch=sm_90")
    monkeypatch.setattr(nvrtc, "release", lambda: Release(12, 0))
    with pytest.raises(pytest.fail.Exception):
        run("cuda -arch=sm_90")
