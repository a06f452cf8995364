"""The on-disk cache: what its key covers, and that nothing which happens to it is fatal."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tvm.script import relax as R

import treadle
import tvm
from treadle.driver import cache
from treadle.driver.progress import reporting
from tvm import relax


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(last=2, name="x", **options):
    """Whether code had to be generated. Either way the model must be right."""
    x = relax.Var(name, R.Tensor((tvm.tir.Var("n", "int64"), 5000), "int32"))
    weight, builder, stages = np.int32([1] * 4999 + [last]), relax.BlockBuilder(), []
    with builder.function("main", [x]):
        builder.emit_func_output(x * relax.const(weight))
    with reporting(lambda stage, done, total: stages.append(stage)):
        model = treadle.compile(builder.get(), **options)
    [result] = model.run({name: np.ones((1, 5000), "int32")}).values()
    assert result.tolist() == [weight.tolist()]
    return "Generating code" in stages


def test_the_key_covers_all_that_matters(folder, monkeypatch):
    assert [compiles(), compiles(), compiles(cache=False)] == [True, False, True]
    assert compiles(last=3)
    assert compiles(name="y")
    assert compiles(dims={"n": 1})
    assert compiles(target="llvm -mcpu=generic")
    with tvm.transform.PassContext(disabled_pass=["FuseOps"]):
        assert compiles()
    monkeypatch.setattr(cache, "_compiler", lambda: "another Treadle")
    assert compiles()
    assert len(list(folder.iterdir())) == 7


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"x", lambda b: b""])
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_written_is_skipped(folder):
    folder.write_text("a file")
    assert [compiles(), compiles()] == [True, True]


def test_writers_at_once_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compiles, [2, 2, 2]))
    assert len(list(folder.iterdir())) == 1
    assert not compiles()


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    compiles(1)
    compiles(2)
    monkeypatch.setattr(cache, "CAPACITY", 2.5 * next(folder.iterdir()).stat().st_size)
    for name in ".killed.partial", "notes.txt":
        (folder / name).touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    (folder / ".being written.partial").touch()
    assert [compiles(1), compiles(3)] == [False, True]
    others = {path.name for path in folder.iterdir() if path.suffix != ".cached"}
    assert others == {".being written.partial", "notes.txt"}
    assert [compiles(1), compiles(3), compiles(2)] == [False, False, True]


def test_what_runs_the_users_code_is_not_cached(folder, monkeypatch):
    @tvm.instrument.pass_instrument
    class Watcher:
        pass

    compiles()
    with tvm.transform.PassContext(instruments=[Watcher()]):
        assert compiles()
    multiply = tvm.ir.Op.get("relax.multiply")
    usual = multiply.get_attr("FLegalize")
    monkeypatch.setitem(multiply.properties, "FLegalize", lambda *given: usual(*given))
    assert compiles()


def test_every_built_in_operator_can_be_cached(python):
    script = """
import tvm.relax.transform, treadle.driver
from treadle.driver.cache import IRModule, Op, _depends_on_user_code
calls = [tvm.relax.Call(Op.get(name), []) for name in Op.list_op_names()]
main = tvm.relax.Function([], tvm.relax.Tuple(calls), tvm.relax.ObjectStructInfo())
print(_depends_on_user_code(IRModule({"main": main})))
"""
    assert python(script) == "False"
