"""The saved file: in a new process, damaged, from an earlier version, for another processor."""

import dataclasses
import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.runtime import artifact, host

VERSION_1 = Path(__file__).with_name("model_v1.treadle")
"""`model_v1.py`, compiled for baseline x86-64. Every Treadle must run this very file."""


def test_a_saved_model_runs_with_no_compiler_of_any_kind(python, saved, encoder, tmp_path):
    ids, mask = encoder.inputs()
    np.savez(tmp_path / "inputs.npz", ids=ids, mask=mask)
    script = """
import sys, numpy as np, treadle
np.savez(sys.argv[3], **treadle.load(sys.argv[1]).run(dict(np.load(sys.argv[2]))))
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("treadle.")}))
"""
    imported = python(script, saved, tmp_path / "inputs.npz", tmp_path / "outputs.npz", PATH="")
    assert imported == "dtype errors runtime"
    encoder.check(list(np.load(tmp_path / "outputs.npz").values()), ids, mask)


def test_weights_are_mapped_and_aligned(saved):
    constants = artifact.read(saved).constants
    assert len(constants) == 2
    for constant in constants:
        assert not constant.flags.writeable
        assert constant.ctypes.data % 64 == 0


def test_saving_again_changes_nothing_and_spares_those_who_have_it_open(saved, encoder, tmp_path):
    path = tmp_path / "copy"
    treadle.load(saved).save(path)
    assert path.read_bytes() == saved.read_bytes()
    model, inputs = treadle.load(path), encoder.inputs()
    model.save(path)
    encoder.check(model(*inputs), *inputs)
    assert list(tmp_path.iterdir()) == [path]


def test_any_damage_is_noticed(saved, tmp_path):
    whole, path, random = saved.read_bytes(), tmp_path / "damaged", np.random.default_rng(0)
    damaged = [whole[:size] for size in (0, 7, 31, 32, 100, len(whole) - 1)] + [whole + b"\0"]
    for position in [*range(40), *random.integers(0, len(whole), 100), len(whole) - 1]:
        flipped = whole[position] ^ 1 << random.integers(8)
        damaged.append(whole[:position] + bytes([flipped]) + whole[position + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(treadle.Error, match=r"is damaged|is not a model|has format version"):
            treadle.load(path)


def test_a_bad_path_is_explained(model, tmp_path):
    for path, message in [
        (tmp_path / "no folder" / "file", "No such file"),
        (tmp_path, "not a regular file"),
        ("a\0b", "not a regular file"),
        (None, "expected the path of a file, not NoneType"),
    ]:
        for function in treadle.load, model.save:
            with pytest.raises(treadle.Error, match=message):
                function(path)
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_old_file(python, saved, tmp_path):
    (tmp_path / "model").write_text("old")
    script = """
import resource, sys, treadle
model = treadle.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    model.save(sys.argv[2])
except treadle.Error as error:
    print(error)
"""
    assert python(script, saved, tmp_path / "model").endswith("File too large")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_processor_that_cannot_run_it_says_so(saved, tmp_path, monkeypatch):
    executable = artifact.read(saved)
    artifact.save(dataclasses.replace(executable, triple="riscv64-linux-gnu"), tmp_path / "model")
    with pytest.raises(treadle.Error, match="compiled for riscv64-linux-gnu, and cannot run on"):
        treadle.load(tmp_path / "model")
    needed = executable.features[-1]
    lesser = {**host.features(), needed: False}
    monkeypatch.setattr(host, "features", lambda: lesser)
    with pytest.raises(treadle.Error, match=f"a processor with {needed}, which this one lacks"):
        treadle.load(saved)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the file is for x86-64 Linux"
)
@pytest.mark.parametrize("has_todays_pool", [False, True])
def test_version_1_still_runs(python, saved, has_todays_pool):
    script = """
import sys, numpy as np, treadle
*_, model = map(treadle.load, sys.argv[1:])
x = np.arange(40000, dtype="float32").reshape(-1, 2) % 7
result, shape = model.run({"x": x, "times": np.int64(3)}).values()
np.testing.assert_array_equal(result, x @ np.linalg.matrix_power([[1, 2], [0, -1]], 3))
try:
    model(x[:, :1], np.int64(1))
except treadle.Error as error:
    print(shape, error)
"""
    paths = [saved, VERSION_1] if has_todays_pool else [VERSION_1]
    printed = python(script, *paths, TREADLE_NUM_THREADS="2")
    assert printed == "(20000, 2) axis 1 of input 'x' must be 2, but is 1"
