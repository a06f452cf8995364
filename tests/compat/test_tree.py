"""The `tvm` tree: its names, their second names, and what it leaves out."""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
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


def test_a_part_of_topi_does_not_hide_the_function_of_its_name():
    from tvm.topi.nn.pad import pad
    from tvm.topi.sort import argsort

    assert (pad, argsort) == (tvm.topi.nn.pad, tvm.topi.argsort)
    assert callable(tvm.topi.sort)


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
    for use in (matmul, tvm.rpc.connect, tvm.s_tir.dlight.adreno.Conv2d, *graph):
        with pytest.raises(treadle.Error, match="Treadle leaves out"):
            use()


def test_each_absent_name_says_so_and_is_in_the_docs():
    for name, row in (table := tvm._modules.ABSENT).items():
        module = importlib.import_module(name)
        for part in row.get("parts", "").split():
            assert importlib.import_module(f"{name}.{part}") is module
        absent = [importlib.import_module(f"{name}.{x}") for x in row.get("modules", "").split()]
        for use in absent + [getattr(module, x) for x in row.get("names", "").split()]:
            assert "Treadle leaves out" in repr(use), "run tools/list_absent.py"
    root = Path(__file__).parents[2]
    page = runpy.run_path(root / "tools/list_absent.py")["page"](table)
    assert (root / "docs/left-out.md").read_text() == page


def test_an_absent_method_says_so():
    assert not hasattr(tvm.relax.VirtualMachine, "set_instrument")
    with pytest.raises(treadle.Error, match="set_instrument is a part of TVM that Treadle leaves"):
        tvm.relax.VirtualMachine.set_instrument  # noqa: B018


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


def test_a_build_takes_a_pipeline_of_tensorir_and_tvms_hints(tmp_path):
    x = tvm.te.placeholder((4,), name="x")
    with tvm.te.tag_scope("mine"):
        y = tvm.te.compute((4,), lambda i: x[i] + 1.0)
    assert y.op.tag == "mine"

    @tvm.tir.transform.prim_func_pass(opt_level=0, name="Sub/tract")
    def subtract(func, mod, ctx):
        def flipped(add):
            return tvm.tir.Sub(add.a, add.b) if add.dtype == "float32" else None

        return func.with_body(
            tvm.tir.stmt_functor.ir_transform(func.body, None, flipped, ["tir.Add"])
        )

    (tmp_path / "notes.py").touch()
    (tmp_path / "900_Old.py").touch()
    dump = tvm.instrument.DumpIR(tmp_path, refresh=True)
    with tvm.transform.PassContext(config={"tir.UnrollLoop": {}}, instruments=[dump]):
        built = tvm.compile(tvm.te.create_prim_func([x, y]), tir_pipeline=subtract)
    out = np.zeros(4, "float32")
    built(np.full(4, 5, "float32"), out)
    assert out.tolist() == [4] * 4
    names = {file.stem.lstrip("0123456789_") for file in tmp_path.iterdir()}
    assert names & {"notes", "Old", "Sub_tract"} == {"notes", "Sub_tract"}


def test_topi_gives_its_blocks_tvms_names():
    x, w = tvm.te.placeholder((1, 2, 5, 5), name="x"), tvm.te.placeholder((3, 2, 3, 3))
    y = tvm.topi.nn.softmax(tvm.topi.nn.relu(tvm.topi.nn.conv2d(x, w, 1, 1, 1)))
    sch = tvm.tir.Schedule(tvm.te.create_prim_func([x, w, y]))
    has_block, is_output = (
        getattr(tvm.tir.schedule.analysis, name) for name in ("has_block", "is_output_block")
    )
    assert all(has_block(sch, name) for name in ("pad_temp", "conv2d_nchw", "compute"))
    assert is_output(sch, sch.get_block("T_softmax_norm"))
    assert not is_output(sch, sch.get_block("T_softmax_maxelem"))
