"""LLVM in processes of its own: llvmlite holds one lock, so only processes compile side by side."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from treadle.codegen.llvm import toolchain


class WorkerDiedError(Exception):
    """Its text is what LLVM said."""


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], complaints: IO[bytes]) -> None:
        self._process, self._complaints = process, complaints

    def render(self, job: Mapping[str, Any]) -> bytes:
        """`toolchain.render` of these arguments."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(job, requests)
            requests.flush()
            return bytes(pickle.load(answers))
        status = self._process.wait()
        self._complaints.seek(0)
        said = self._complaints.read().decode(errors="replace").strip()
        raise WorkerDiedError(said or f"status {status}")


@contextmanager
def worker() -> Iterator[Worker]:
    with (
        tempfile.TemporaryFile() as complaints,
        subprocess.Popen(
            [sys.executable, "-P", toolchain.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        ) as process,
    ):
        try:
            yield Worker(process, complaints)
        finally:
            process.kill()
            process.communicate()  # which closes a broken pipe without complaint
