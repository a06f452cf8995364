"""A bad script gives one error, which shows the place and the reason."""

import pytest

import treadle
from treadle.errors import DiagnosticError
from treadle.script import from_source
from treadle.script import tir as T
from treadle.script.builder.frames import IRBuilder

TIR = '@T.prim_func\ndef f(A: T.Buffer(4, "int32"), n: T.int32):\n'
RELAX = '@R.function\ndef f(x: R.Tensor([4], "int32"), c: R.Prim("bool")):\n'


@pytest.mark.parametrize(
    ("header", "body", "reason"),
    [
        (TIR, "A[0] = 1 + «missing»", "missing is not defined"),
        (TIR, "A[0] = «T.nothing»(n)", "no T.nothing"),
        (TIR, "größe = 1; A[größe] = «A[0, 1]»", "2 indices"),
        (TIR, "A[0] = «n / 2»", "ambiguous"),
        (TIR, "x = 1\n«x = 2»", "defined already"),
        (TIR, "x = 1\n«x += 2»", "cannot change"),
        (TIR, "for i in «[1, 2]»:\n  pass", "a loop runs over"),
        (TIR, "for i in «range(4, 0, -1)»:\n  pass", "counts upward"),
        (TIR, "«break»", "inside a loop"),
        (TIR, "«import os»", "does not have this kind of statement"),
        (TIR, "«T.reads(A[0])»", "inside a T.block"),
        (TIR, "k = T.int32()\nA[0] = 0\n«A[1] = k»", "undefined variable k"),
        (TIR, "A[0] = «=» 1", "invalid syntax"),
        (RELAX, "y = x\n«z = x + R.const(1.0)»\nreturn z", "relax.add"),
        (RELAX, "y = x\nz: R.Shape = «R.add(x, x)»\nreturn z", "is annotated as"),
        (RELAX, "y = x\n«R.print(x)»\nreturn x", "pure=False"),
        (RELAX, "«R.exp(R.const(1.0))»\nreturn x", "bind it to a name"),
        (RELAX, "«if c:»\n  y = x\nreturn y", "needs an `else`"),
        (RELAX, "with R.dataflow():\n  y = x + x\nreturn «y»", "y is not defined"),
        (RELAX, '«y = R.match_cast(x, R.Tensor(["T.oops"]))»\nreturn y', "no T.oops"),
        (RELAX, 'y = R.match_cast(x, «R.Tensor(["m +"])»)\nreturn y', "not an expression"),
        ("@T.prim_func\ndef f(«a»):\n", "pass", "needs an annotation"),
        ("@I.ir_module\nclass M:\n", "«def f():»\n  pass", "T.prim_func or an R.function"),
    ],
)
def test_the_error_points_at_the_cause(header, body, reason):
    text = header + "".join(f"    {line}\n" for line in body.split("\n"))
    number, line = next((i, s) for i, s in enumerate(text.split("\n"), 1) if "«" in s)
    start, width = line.index("«"), line.index("»") - line.index("«") - 1
    with pytest.raises(DiagnosticError) as raised:
        from_source(text.replace("«", "").replace("»", ""), filename="model.py")
    message, *_, place, _, source, carets = str(raised.value).split("\n")
    assert reason in message
    assert place.endswith(f"model.py:{number}:{start + 1}")
    assert source == f"{number} | " + line.replace("«", "").replace("»", "")
    assert carets == "  | " + " " * start + "^" * width
    assert not IRBuilder.is_in_scope()


def test_an_error_in_a_file_names_the_file():
    with pytest.raises(DiagnosticError, match=r"(?s)test_diagnostics\.py:\d+:.*A\[0\] = A\n"):

        @T.prim_func
        def func(A: T.Buffer(1)):
            A[0] = A


@pytest.mark.parametrize(
    "text", ["", "x = 1", "\0", b"\xff\xfe", "(" * 500, "x" + "+x" * 100_000, "1 // 0", 3, "  ("]
)
def test_text_that_is_no_script(text):
    with pytest.raises(treadle.Error):
        from_source(text)


def test_source_that_python_has_not_kept():
    with pytest.raises(treadle.Error, match="from_source"):
        exec("@T.prim_func\ndef f(): pass", {"T": T})


def test_an_unknown_option():
    with pytest.raises(TypeError, match="privat"):
        T.prim_func(privat=True)
