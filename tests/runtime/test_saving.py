"""A save keeps the file's mode, follows a link, and leaves no draft."""

import os
import signal
import stat
import sys
import threading

import numpy as np
import pytest

import treadle
import tvm
from treadle.cli.feeds import save_arrays
from treadle.cli.report import save_text
from treadle.runtime import saving
from treadle.runtime.systems import system

posix = pytest.mark.only_on("linux", "darwin")
IS_ROOT = sys.platform != "win32" and os.geteuid() == 0


@pytest.fixture(params=["unnamed", "named"])
def drafts(request, monkeypatch):
    """Not every file system has files without a name."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.fixture(scope="module")
def built(encoder):
    return tvm.compile(encoder.module())


WRITERS = {
    "model": lambda model, built, path: model.save(path),
    "module": lambda model, built, path: built.export_library(path),
    "source": lambda model, built, path: built.write_to_file(path, "ll"),
    "arrays": lambda model, built, path: save_arrays(path, {"x": np.ones(2)}),
    "text": lambda model, built, path: save_text(path, "new"),
}
if sys.platform == "linux":
    WRITERS["library"] = lambda model, built, path: treadle.export_library(model, path)


@posix
@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_follows_a_link_and_keeps_the_mode(writer, model, built, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (target := folder / "target").write_bytes(b"old")
    target.chmod(0o600)
    (link := tmp_path / "link.so").symlink_to("elsewhere/target")
    with target.open("rb") as reader:
        WRITERS[writer](model, built, link)
        assert reader.read() == b"old"
    assert link.is_symlink()
    assert target.read_bytes() != b"old"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert list(folder.iterdir()) == [target]


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_is_kept_whatever_the_umask(drafts, mode, tmp_path):
    before = os.umask(0o027)
    try:
        saving.write_file(path := tmp_path / "file", b"old")
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(mode)
        with saving.replacing(path) as file:
            assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.skipif(not IS_ROOT, reason="only root may give a file away")
def test_the_owner_is_kept(tmp_path):
    (path := tmp_path / "file").touch()
    os.chown(path, 1234, 5678)
    saving.write_file(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_write_protected_file_is_left_alone(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(0o444)
    if IS_ROOT:  # who may write to anything
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(treadle.Error, match="Permission denied"):
        saving.write_file(path, b"new")
    assert path.read_bytes() == b"old"


@posix
def test_a_link_may_lead_nowhere_yet_but_not_in_a_circle(drafts, tmp_path):
    (tmp_path / "link").symlink_to("target")
    saving.write_file(tmp_path / "link", b"new")
    assert (tmp_path / "target").read_bytes() == b"new"
    (tmp_path / "circle").symlink_to("circle")
    with pytest.raises(treadle.Error, match="symbolic links"):
        saving.write_file(tmp_path / "circle", b"new")


@posix
def test_a_pipe_is_written_to_and_stays_one(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=saving.write_file, args=(pipe, b"new"))).start()
    assert pipe.read_bytes() == b"new"
    writer.join()
    assert pipe.is_fifo()


def test_a_files_stamp_tells_that_it_was_written_to(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    os.utime(path, (1e9, 1e9))
    before = system.stamp(path)
    assert (path.read_bytes(), system.stamp(path)) == (b"old", before)
    path.write_bytes(b"new")
    assert system.stamp(path) != before


def test_a_save_that_fails_leaves_only_the_old_file(drafts, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), saving.replacing(path):
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


@posix
def test_a_save_spares_the_drafts_of_those_in_progress(drafts, tmp_path):
    with saving.scratch_folder(tmp_path / "a") as folder, saving.replacing(tmp_path / "a") as file:
        file.write(b"first")
        saving.write_file(tmp_path / "b", b"second")
        assert folder.is_dir()
    assert sorted(each.read_bytes() for each in tmp_path.iterdir()) == [b"first", b"second"]


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="this Python has no unnamed files")
@pytest.mark.parametrize(
    ("preparation", "save", "left"),
    [
        ("os.fsync = die", "model.save(path)", 0),
        ("os.replace = os.rename = die", "model.save(path)", 1),
        ("del os.O_TMPFILE; os.fsync = die", "model.save(path)", 1),
        ("subprocess.run = die", "treadle.export_library(model, path)", 1),
    ],
)
def test_what_a_killed_save_leaves_the_next_removes(
    python, saved, tmp_path, preparation, save, left
):
    script = f"""
import os, signal, subprocess, sys, warnings, treadle
warnings.simplefilter("ignore", DeprecationWarning)
model, path = treadle.load(sys.argv[1]), sys.argv[2]
def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)
if not os.fork():
    {preparation}
    {save}
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    (path := tmp_path / "model.so").write_bytes(b"old")
    (theirs := tmp_path / ".another.partial").touch()
    assert python(script, saved, path) == str(-signal.SIGKILL.value)
    assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (b"old", 2 + left)
    saving.write_file(other := tmp_path / "other", b"")
    assert set(tmp_path.iterdir()) == {path, theirs, other}
