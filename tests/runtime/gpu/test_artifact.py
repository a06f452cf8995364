"""Every Treadle must run the stored files of format version 2."""

import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
import tvm
from treadle.runtime import artifact
from treadle.runtime.gpu.cuda_versions import Release

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="they are for x86-64 Linux"
)


def stored(kind):
    return Path(__file__).with_name(f"model_v2_{kind}.treadle")


def loads(gpu, code):
    """The stored machine code is for sm_80, and a later GPU needs a driver that reads the PTX."""
    driver, compiler = Release.of_driver(gpu.api_version), Release.of_ptx(code.binaries["ptx"])
    major = int(float(gpu.compute_version))
    return driver.major >= compiler.major if major == 8 else major > 8 and driver >= compiler


@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_version_2_is_read_whole(kind, tmp_path):
    assert stored(kind).read_bytes()[8] == 2
    tvm.runtime.load_module(stored(kind)).export_library(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == stored(kind).read_bytes()


def test_version_2_still_runs(gpu, request):
    [code] = artifact.read(stored("cuda")).device_code
    if "simulated" in request.fixturenames:  # which runs a cubin by its source
        sys.modules["cuda_simulator.modules"].remember(code.source, code.arch, code.binaries)
    x = np.arange(600, dtype="float32").reshape(-1, 2) % 7
    if gpu.type == "cuda" and not loads(gpu, code):
        with pytest.raises(treadle.Error, match=r"update NVIDIA's driver|again with -arch"):
            treadle.load(stored("cuda"))(x, np.array(True))
        return
    y, sums = treadle.load(stored(gpu.type))(x, np.array(True))
    np.testing.assert_array_equal(y, 2 * x @ [[1, 2], [0, -1]])
    np.testing.assert_array_equal(sums, y.sum(0))
    module, pair = tvm.runtime.load_module(stored(gpu.type)), np.float32([1, 2])
    assert module["lookup"](np.int64([2, 0])).numpy().tolist() == [7, 5]
    with pytest.raises(treadle.Error, match="but is 3"):
        module["lookup"](np.int64([3]))
    module["scale"](pair, 0.5, -3)
    assert pair.tolist() == [-2.5, -2]
