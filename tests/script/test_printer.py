"""The text of the printer, and its options."""

import pytest

import treadle
from treadle import tir
from treadle.relax import TensorStructInfo, const
from treadle.script import from_source

MODULE = """\
# from tvm.script import ir as I
# from tvm.script import tir as T
# from tvm.script import relax as R

@I.ir_module
class Module:
    @T.prim_func(private=True)
    def halve(a: T.handle, B: T.Buffer((2, 2), "float32")):
        n = T.int64()
        A = T.match_buffer(a, (n,))
        # with T.block("root"):
        for i, j in T.grid(2, 2):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                T.reads(A[vi * 2 + vj])
                T.writes(B[vi, vj])
                B[vi, vj] = A[vi * 2 + vj] / T.float32(2.0)

    @R.function
    def main(x: R.Tensor(("n",), dtype="float32")) -> R.Tensor((2,), dtype="float32"):
        n = T.int64()
        cls = Module
        with R.dataflow():
            y = R.call_tir(cls.halve, (x,), out_sinfo=R.Tensor((2, 2), dtype="float32"))
            z: R.Tensor((2,), dtype="float32") = R.sum(y, axis=[0], keepdims=False)
            R.output(z)
        return z"""


def test_text_in_the_usual_form_prints_as_it_was_written():
    assert repr(from_source(MODULE)) == MODULE


def test_lone_nodes_are_one_line():
    n = tir.Var("n", "int64")
    assert repr(TensorStructInfo([n + 1], "int8")) == 'R.Tensor((n + 1,), dtype="int8")'
    assert repr(tir.Add(n, tir.const(0, "int64"))) == "T.Add(n, T.int64(0))"
    assert (n * n).script(verbose_expr=True) == "n = T.int64()\nn * n"


def test_weights_are_left_out_unless_asked_for():
    weights = const([1.0, 2.0])
    assert repr(weights) == 'metadata["relax.Constant"][0]'
    assert from_source(weights.script(show_meta=True)).data.array.tolist() == [1.0, 2.0]


def test_a_loop_and_an_expression_are_marked():
    func = from_source(MODULE)["halve"]
    inner = func.body.block.body.body
    load = inner.body.block.body.value.a
    text = func.script(obj_to_underline=[inner, load], obj_to_annotate={inner: "this one"})
    assert "        # this one\n        for j in range(2):\n        ^^^^^^^^^^^^^^^^^^\n" in text
    store, carets = text.split("\n")[-2:]
    assert "".join(c for c, mark in zip(store, carets, strict=False) if mark == "^") == repr(load)


def test_prefixes_indentation_and_line_numbers():
    mod = from_source(MODULE)
    text = mod.script(tir_prefix="K", name="M", indent_spaces=2, print_line_numbers=True)
    assert "\n 6 class M:\n 7   @K.prim_func(private=True)\n" in text
    for options in {"tir_prefix": "not one"}, {"colour": True}:
        with pytest.raises(treadle.Error):
            mod.script(**options)


def test_show_colours_only_a_terminal(capsys, monkeypatch):
    mod = from_source(MODULE)
    for name in "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)
    mod.show()
    assert capsys.readouterr().out == MODULE + "\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    mod.show()
    assert "\x1b[" in capsys.readouterr().out
