"""The `tvm` tree: its names, their second names, and what it leaves out."""

import importlib
import subprocess
import sys

import pytest

import treadle
import tvm


def test_the_error_class_is_ours():
    assert tvm.TVMError is tvm.base.TVMError is tvm.error.TVMError is treadle.Error


@pytest.mark.parametrize(
    ("second", "first"),
    [
        ("tvm.ir.base", "tvm.ir"),
        ("tvm.transform", "tvm.ir.transform"),
        ("tvm.tirx.expr", "tvm.tir"),
        ("tvm.s_tir.schedule.schedule", "tvm.tir.schedule"),
        ("tvm.s_tir.analysis", "tvm.tir.analysis"),
        ("tvm.script.tirx", "tvm.script.tir"),
    ],
)
def test_a_second_name_gives_the_same_module(second, first):
    assert importlib.import_module(second) is importlib.import_module(first)


def test_a_program_in_the_spelling_of_later_versions():
    from tvm.script import tirx as T

    @T.prim_func(s_tir=True)
    def fill(A: T.Buffer(4, "int32")):
        B = T.sblock_alloc_buffer(4, "int32")
        for i in range(4):
            with T.sblock("fill"):
                vi = T.axis.spatial(4, i)
                A[vi] = B[vi]

    schedule = tvm.s_tir.Schedule(fill)
    handle = schedule.get_sblock("fill")
    assert isinstance(handle, tvm.s_tir.schedule.SBlockRV)
    assert isinstance(schedule.get(handle), tvm.tirx.SBlock)
    assert tvm.s_tir.analysis.get_sblock_access_region is tvm.tir.analysis.get_block_access_region


def test_what_is_left_out_imports_and_refuses_to_be_used():
    from tvm.contrib.cblas import matmul

    graph = tvm.relax.transform.RunCodegen, tvm.relax.ExecBuilder, tvm.topi.nn.lstm
    for use in (matmul, tvm.rpc.connect, tvm.s_tir.dlight.gpu.Matmul, *graph):
        with pytest.raises(treadle.Error, match="Treadle leaves out"):
            use()


def test_an_unknown_name_is_missing_in_the_usual_way():
    assert not hasattr(tvm.tirx, "no_such_name")
    with pytest.raises(ImportError):
        importlib.import_module("tvm.tirx.no_such_module")


def test_importing_relax_loads_no_heavy_package():
    heavy = {"onnx", "rich", "typer", "pytest", "tvm_ffi", "treadle.compat"}
    code = (
        f"import sys, tvm.relax; assert not {heavy} & set(sys.modules), {heavy} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
