"""The on-disk cache: what its key covers, and that nothing which happens to it is fatal."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from tvm.script import relax as R

import treadle
import tvm
from treadle.cli import main
from treadle.driver import files
from treadle.runtime import progress, store
from treadle.runtime.progress import reporting
from tvm import relax


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(last=2, name="x", **options):
    """Whether it had to be compiled. Either way the model must be right."""
    x = relax.Var(name, R.Tensor((tvm.tir.Var("n", "int64"), 5000), "int32"))
    weight, builder, stages = np.int32([1] * 4999 + [last]), relax.BlockBuilder(), []
    with builder.function("main", [x]):
        builder.emit_func_output(x * relax.const(weight))
    with reporting(lambda stage, done, total: stages.append(stage)):
        model = treadle.compile(builder.get(), **options)
    [result] = model.run({name: np.ones((1, 5000), "int32")}).values()
    assert result.tolist() == [weight.tolist()]
    return "Optimising" in stages


def test_the_key_covers_all_that_matters(folder, monkeypatch):
    assert [compiles(), compiles(), compiles(cache=False)] == [True, False, True]
    assert compiles(last=3)
    assert compiles(name="y")
    assert compiles(dims={"n": 1})
    assert compiles(target="llvm -mcpu=generic")
    with tvm.transform.PassContext(disabled_pass=["FuseOps"]):
        assert compiles()
    monkeypatch.setattr(store, "_compiler", lambda: "another Treadle")
    assert compiles()
    assert len(list(folder.glob("*.cached"))) == 7


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"x", lambda b: b""])
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    [entry] = folder.glob("*.cached")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_that_cannot_be_written_is_skipped(folder):
    folder.write_text("a file")
    assert [compiles(), compiles()] == [True, True]


def test_writers_at_once_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compiles, [2, 2, 2]))
    assert len(list(folder.glob("*.cached"))) == 1
    assert not compiles()


def test_what_was_used_longest_ago_goes_first(folder, monkeypatch):
    compiles(1)
    compiles(2)
    monkeypatch.setattr(store, "CAPACITY", 2.5 * next(folder.glob("*.cached")).stat().st_size)
    (folder / "notes.txt").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert [compiles(1), compiles(3)] == [False, True]
    others = {path.name for path in folder.glob("*.*") if path.suffix != ".cached"}
    assert others == {"notes.txt"}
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
import tvm.relax.transform, treadle.driver.build
from treadle.driver.customization import IRModule, Op, _depends_on_user_code
calls = [tvm.relax.Call(Op.get(name), []) for name in Op.list_op_names()]
main = tvm.relax.Function([], tvm.relax.Tuple(calls), tvm.relax.ObjectStructInfo())
print(_depends_on_user_code(IRModule({"main": main})))
"""
    assert python(script) == "False"


@pytest.fixture
def scaling(tmp_path):
    """An ONNX model that multiplies by a weight, which lies in a file of its own."""
    text = '<ir_version: 9, opset_import: ["": 18]> m (float[2] x) => (float[2] y) {y = Mul(x, w)}'
    model, path = onnx.parser.parse_model(text), tmp_path / "model.onnx"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 3]), "w"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_the_key_covers_external_data(folder, scaling):
    ones, weights = np.ones(2, "float32"), scaling.with_name("weights")
    assert treadle.compile(scaling)(ones).tolist() == [2, 3]
    before = weights.stat()
    weights.write_bytes(np.float32([4, 5]).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert treadle.compile(scaling)(ones).tolist() == [4, 5]


def test_the_key_of_a_file_covers_its_bytes_and_the_options(folder, scaling, monkeypatch):
    def builds(**options):
        stages = []
        with reporting(lambda stage, done, total: stages.append(stage)):
            treadle.compile(scaling, **options)
        return "Importing" in stages

    monkeypatch.setattr(files, "_SLICE_BYTES", 16)
    assert [builds(), builds(), builds(cache=False)] == [True, False, True]
    assert [builds(quantize="int8"), builds(target="llvm -mcpu=generic")] == [True, True]
    with tvm.transform.PassContext(opt_level=0):
        assert [builds(), builds()] == [True, False]
    with tvm.transform.PassContext():
        assert not builds()
    (folder / "tuning").mkdir()
    (folder / "tuning" / "database_tuning_record.json").write_text("{}")
    assert [builds(), builds()] == [True, False]
    before = scaling.stat()
    scaling.write_bytes(scaling.read_bytes().replace(b"Mul", b"Add"))
    os.utime(scaling, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert treadle.compile(scaling)(np.ones(2, "float32")).tolist() == [3, 4]


def test_a_file_that_changes_while_it_is_compiled_is_not_stored(folder, scaling):
    ones, weights = np.ones(2, "float32"), scaling.with_name("weights")
    first = weights.read_bytes()

    def change(stage, done, total):
        if stage == "Importing":
            weights.write_bytes(np.float32([4, 5, 0]).tobytes())

    with reporting(change):
        assert treadle.compile(scaling)(ones).tolist() == [4, 5]
    weights.write_bytes(first)
    assert treadle.compile(scaling)(ones).tolist() == [2, 3]


def test_a_file_with_no_digest_is_not_stored(folder, scaling, monkeypatch):
    def refuse(descriptor):
        raise OSError("this file system maps nothing")

    monkeypatch.setattr(files, "_mapped", refuse)
    assert treadle.compile(scaling)(np.ones(2, "float32")).tolist() == [2, 3]
    scaling.with_name("weights").write_bytes(np.float32([4, 5]).tobytes())
    assert treadle.compile(scaling)(np.ones(2, "float32")).tolist() == [4, 5]


def test_a_hit_imports_no_compiler(folder, scaling, python):
    script = """
import sys, numpy as np, treadle
print(treadle.compile(sys.argv[1])(np.ones(2, "float32")))
print({"onnx", "google.protobuf", "ml_dtypes", "treadle.ir.expr"} & sys.modules.keys())
"""
    treadle.compile(scaling)
    assert python(script, scaling).splitlines() == ["[2. 3.]", "set()"]


def test_weights_that_a_file_lists_need_no_more_of_onnx(folder, tmp_path, python):
    """All of it takes longer to import than the compiler."""
    text = """<ir_version: 9, opset_import: ["": 18]> m (float[2] x) => (float[1] y)
        <float[2] w = {2, 3}, int64[1] at = {1}> {z = Mul(x, w)  y = Gather(z, at)}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "listed.onnx")
    script = """
import sys, numpy as np, treadle
print(treadle.compile(sys.argv[1])(np.ones(2, "float32")), "ml_dtypes" in sys.modules)
"""
    assert python(script, path) == "[3.] False"


def test_a_long_compile_shows_its_progress_on_a_terminal(folder, scaling, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 1000)
    treadle.compile(scaling, cache=False)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    treadle.compile(scaling, cache=False)
    printed, shown = capsys.readouterr()
    assert (printed, "Generating code" in shown) == ("", True)


@pytest.mark.only_on("linux", "darwin")
def test_a_full_disk_a_kill_and_a_crowd_of_processes_do_no_harm(folder, scaling, python):
    script = """
import os, pathlib, resource, signal, sys, warnings, numpy as np, treadle
warnings.simplefilter("ignore", DeprecationWarning)
def is_right(cache=True):
    return treadle.compile(sys.argv[1], cache=cache)(np.ones(2, "float32")).tolist() == [2, 3]
def in_children(*preparations):
    for prepare in preparations:
        if not os.fork():
            prepare()
            os._exit(0 if is_right() else 1)
    codes = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in preparations]
    print(codes, sorted(path.suffix for path in pathlib.Path(sys.argv[2]).glob("*.*")))
def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
def die_while_writing():
    fill_the_disk()
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
is_right(cache=False)
in_children(fill_the_disk)
in_children(die_while_writing)
in_children(*[lambda: None] * 4)
"""
    assert python(script, scaling, folder, PYTHONDONTWRITEBYTECODE="1").splitlines() == [
        "[0] []",
        "[-9] []",
        "[0, 0, 0, 0] ['.cached']",
    ]


@pytest.mark.parametrize("stage", ["Importing", "Optimising", "Generating code"])
def test_ctrl_c_stops_a_compile_and_leaves_nothing(folder, scaling, stage, capsys):
    def interrupt(now, done, total):
        if now == stage:
            raise KeyboardInterrupt

    with reporting(interrupt), pytest.raises(SystemExit) as stop:
        main(["compile", str(scaling)])
    assert stop.value.code == 130
    assert "Traceback" not in capsys.readouterr().err
    assert not list(folder.glob("*.*"))
    assert treadle.compile(scaling)(np.ones(2, "float32")).tolist() == [2, 3]
