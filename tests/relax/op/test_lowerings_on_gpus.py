"""Runs the operator table on each kind of GPU, and compiles it with NVRTC."""

import logging

import pytest
import table
from programs_of_rows import ROWS_PER_MODULE, check, module_of

import treadle
from treadle.backend.nvrtc import compile_cuda
from treadle.runtime.gpu.program import CUBIN

MODULES = {
    f"{family}-{first}": rows[first : first + ROWS_PER_MODULE]
    for family, rows in table.families().items()
    for first in range(0, len(rows), ROWS_PER_MODULE)
}
each_module = pytest.mark.parametrize("rows", MODULES.values(), ids=MODULES)


@each_module
@pytest.mark.parametrize("mode", ["static", "symbolic"])
def test_values(rows, mode, gpu, monkeypatch, caplog):
    if mode == "symbolic":  # PoCL takes minutes to optimise kernels whose every extent is unknown
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")
    mod, fed = module_of(rows, mode)
    with caplog.at_level(logging.INFO, "treadle.autoschedule"):
        check(rows, treadle.compile(mod, target=gpu.type, cache=False)(*fed))
    assert caplog.messages == [], "a rule was refused"


@each_module
def test_nvrtc_compiles_them(rows):
    mod, _ = module_of(rows, "static")
    [code] = treadle.compile(mod, target="cuda -arch=sm_80", cache=False)._executable.device_code
    assert code.binaries[CUBIN] != compile_cuda(code.source, "sm_90")[CUBIN]
