"""What scripts mean: sugar, captured values, macros, and where their source may be."""

import importlib.util
import linecache

import numpy as np
import pytest

import treadle
from treadle import relax, tir
from treadle.ir.structural import assert_structural_equal
from treadle.script import from_source
from treadle.script import ir as I
from treadle.script import relax as R
from treadle.script import tir as T


def test_a_module_computes_what_it_says():
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor(("n", 4), "float32")):
            n = T.int64()
            with R.dataflow():
                sums = R.call_tir(Module.row_sums, (x * x,), R.Tensor((n,), "float32"))
                return R.sqrt(sums)

        @T.prim_func(private=True)
        def row_sums(a: T.handle, b: T.handle):
            n = T.int64()
            A, B = T.match_buffer(a, (n, 4)), T.match_buffer(b, (n,))
            for i, k in T.grid(n, 4):
                with T.block("sum"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        B[vi] = 0
                    B[vi] += A[vi, vk] if 0 < vk <= 2 and not vi == 1 else 0  # noqa: SIM201

    x = np.arange(12, dtype="float32").reshape(3, 4)
    expected = np.linalg.norm(x[:, 1:3], axis=1) * [1, 0, 1]
    np.testing.assert_allclose(treadle.compile(Module)(x), expected, rtol=1e-6)


def test_a_root_block_and_regions_are_filled_in():
    @T.prim_func(private=True)
    def short(A: T.Buffer((8, 4)), B: T.Buffer(8)):
        for i in range(8):
            with T.block():
                vi = T.axis.remap("S", [i])
                Local = T.alloc_buffer(4)
                for j in range(1, 4):
                    Local[j] = A[vi, j]
                B[vi] = Local[1]

    root = short.body.block
    block = root.body.body.block
    assert (root.reads, root.writes) == ([], [])
    assert [str(region) for region in (*block.reads, *block.writes)] == ["A[vi, 1:4]", "B[vi]"]


def filler(extent, dtype, values):
    def fill(A: T.Buffer((extent,), dtype)):
        if len(values) > 1:
            A[0] = sum(v * 2 for v in values if v > 1)
        else:
            with T.block(f"only_{values[0]:02}"):
                A[0] = (lambda v, by=10: v * by)(*values)

    return fill


def test_python_values_are_captured_and_computed_with():
    several = T.prim_func(filler(3, "int8", [1, 2, 3]))
    assert [(b.shape, b.dtype) for b in several.buffer_map.values()] == [([3], "int8")]
    assert several.body.value.value == 10
    block = T.prim_func(filler(1, "int32", [7])).body.block
    assert (block.name_hint, block.body.value.value) == ("only_07", 70)


@pytest.mark.parametrize(("hygienic", "expected"), [(True, "5"), (False, "step")])
def test_a_macro_sees_its_own_names_or_the_callers(hygienic, expected):
    step = 5

    @T.macro(hygienic=hygienic)
    def put(buffer, *, at=0):
        buffer[at] = step

    @T.prim_func
    def func(A: T.Buffer(2, "int32")):
        for step in range(2):  # noqa: B007
            put(A, at=1)

    assert (func.body.body.indices, str(func.body.body.value)) == ([1], expected)


def test_a_macro_of_relax_returns_a_value():
    @R.macro
    def twice(x):
        y = x + x
        return y * y

    @R.function(private=True)
    def expanded(x: R.Tensor([2], "int32")):
        return twice(x)

    @R.function(private=True)
    def written_out(x: R.Tensor([2], "int32")):
        y = R.add(x, x)
        return R.multiply(y, y)

    assert_structural_equal(expanded, written_out)


def test_only_outputs_leave_a_dataflow_block():
    @R.function
    def func(x: R.Tensor([4], "int32")):
        with R.dataflow():
            a, b = R.split(x, 2)
            b = a + b
            R.output(b)
        return b

    *inner, last = (binding.var for binding in func.body.bindings)
    assert {type(var) for var in inner} == {relax.DataflowVar}
    assert type(last) is relax.Var
    assert func.body.body is last


def test_a_class_that_is_no_module_holds_parsed_functions():
    size = 3

    class Holder:
        @T.prim_func
        def func(A: T.Buffer(size)):
            pass

    assert isinstance(Holder.func, tir.PrimFunc)


def test_a_sum_may_be_longer_than_the_stack_is_deep():
    func = from_source(f"@T.prim_func\ndef f(x: T.int32):\n    T.evaluate({'x + ' * 1500}x)")
    assert isinstance(func.body.value, tir.Add)


SCRIPT = """\
from treadle.script import ir as I, tir as T
größe = 4
@I.ir_module
class Modul:
\t@T.prim_func
\tdef füllen(Ä: T.Buffer(größe, "int32")):
\t\tfor ﬁ in range(größe):
\t\t\tÄ[fi] = \\
  ﬁ + 1
"""


@pytest.mark.parametrize(
    "data",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r").encode(),
        ("# coding: latin-1\n" + SCRIPT.replace("ﬁ", "fi")).encode("latin-1"),
    ],
)
def test_text_is_read_as_python_reads_it(data, tmp_path):
    (path := tmp_path / "script.py").write_bytes(data)
    spec = importlib.util.spec_from_file_location("script", path)
    spec.loader.exec_module(imported := importlib.util.module_from_spec(spec))
    for mod in imported.Modul, from_source(data), from_source("\ufeff" + SCRIPT):
        assert str(mod["füllen"].body.body.value) == "fi + 1"
        assert_structural_equal(mod, from_source(SCRIPT))


def test_a_cell_of_a_notebook(monkeypatch):
    """IPython runs a cell under a made-up file name, and puts its lines in `linecache`."""
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, SCRIPT.splitlines(True), "<cell 1>"))
    exec(compile(SCRIPT, "<cell 1>", "exec"), names := {"__name__": "__main__"})
    assert_structural_equal(names["Modul"], from_source(SCRIPT))


def test_indented_text_and_extra_names():
    func = from_source("\n    @T.prim_func\n    def f():\n        T.evaluate(k)\n", {"k": 3})
    assert func.body.value == 3


def test_the_names_of_later_versions():
    from tvm.script import tirx as Tx

    @Tx.prim_func(s_tir=True, private=True)
    def later():
        with Tx.sblock("b"):
            Tx.sblock_attr({"k": 1})
            A = Tx.sblock_alloc_buffer(2)

    block = later.body.block
    assert (len(block.alloc_buffers), block.annotations) == (1, {"k": 1})


def test_the_builder_makes_what_the_parser_does():
    from tvm.script.ir_builder import IRBuilder
    from tvm.script.ir_builder import tir as builder

    with IRBuilder() as built, builder.prim_func():
        buffer = builder.arg("A", builder.Buffer(4))
        with builder.parallel(4) as i, builder.If(i > 0), builder.Then():
            builder.buffer_store(buffer, i, [i])

    @T.prim_func(private=True)
    def parsed(A: T.Buffer(4)):
        for i in T.parallel(4):
            if i > 0:
                A[i] = i

    assert_structural_equal(built.get(), parsed)
