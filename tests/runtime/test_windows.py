"""What holds only on Windows: files in use, the C library, and the features that it lacks."""

import ctypes
import gc
import os
import threading
import time

import numpy as np
import onnx
import pytest

import treadle
import tvm
from treadle.runtime import host, saving
from treadle.runtime.systems import system

pytestmark = pytest.mark.only_on("win32")


def test_a_mapped_model_is_replaced_only_once_it_is_dropped(model, encoder, tmp_path):
    model.save(path := tmp_path / "model")
    mapped, inputs = treadle.load(path, mmap=True), encoder.inputs()
    with pytest.raises(treadle.Error, match=r"cannot write .* in use, .* mmap=True"):
        model.save(path)
    encoder.check(mapped(*inputs), *inputs)
    del mapped
    gc.collect()
    model.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_waits_for_a_brief_reader(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    threading.Timer(0.02, path.open("rb").close).start()
    saving.write_file(path, b"new\n\x1a")
    assert path.read_bytes() == b"new\n\x1a"


def test_only_an_old_draft_that_is_not_open_is_removed(tmp_path):
    recent, old, held = (tmp_path / f".treadle-{digit * 16}.partial" for digit in "012")
    for draft, age in (recent, 10), (old, 7200), (held, 7200):
        draft.touch()
        os.utime(draft, (time.time() - age,) * 2)
    with held.open("rb"):
        saving.write_file(tmp_path / "file", b"")
    assert set(tmp_path.iterdir()) == {recent, held, tmp_path / "file"}


def test_an_onnx_file_is_not_held_open(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> m (float[n] x) => (float[n] y) { y = Add(x, w) }'
    )
    weight = np.arange(5000, dtype="float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path := tmp_path / "模型 é.onnx")
    for _ in "compiled", "cached":
        compiled = treadle.compile(path)
    path.unlink()
    np.testing.assert_array_equal(compiled(weight), 2 * weight)


def test_mathematics_and_memory_come_from_one_c_library():
    for name in "pow", "malloc", "free":
        ours, theirs = (ctypes.CDLL(dll)[name] for dll in ("ucrtbase", "msvcrt"))
        assert system.c_symbols()[name] == ctypes.cast(ours, ctypes.c_void_p).value
        assert system.c_symbols()[name] != ctypes.cast(theirs, ctypes.c_void_p).value


def test_the_caches_and_the_cores_are_found():
    assert 16 << 10 <= host.cache_bytes(1) < host.cache_bytes(2) <= 8 << 20
    assert 1 <= host.usable_cores() <= os.cpu_count()


def test_what_needs_posix_says_so(model, encoder, tmp_path):
    for attempt in [
        lambda: treadle.export_library(model, tmp_path / "model.so"),
        lambda: treadle.compile(encoder.module(), mesh=2, shard="auto"),
        lambda: tvm.runtime.disco.ProcessSession(2),
    ]:
        with pytest.raises(treadle.Error, match="does not work on Windows"):
            attempt()
    assert not list(tmp_path.iterdir())
