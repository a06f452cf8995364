"""Starts the ranks of a job on this host."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from treadle.errors import UnsupportedError
from treadle.runtime.systems import system

_RANK_VARIABLES = "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"
"""Every common launcher gives a process one of these."""


def is_rank() -> bool:
    """Whether a launcher started this process."""
    return any(name in os.environ for name in _RANK_VARIABLES)


def command(ranks: int, arguments: Sequence[str]) -> list[str]:
    """The one that runs this Python with these arguments on each rank."""
    system.require_posix("running on a mesh")
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (launcher := shutil.which("mpiexec", path=search)) is None:
        raise UnsupportedError(
            "there is no mpiexec to start ranks with: pip install 'treadle[mpi]'"
        )
    return [launcher, "-n", str(ranks), sys.executable, *arguments]


def run_ranks(ranks: int, arguments: Sequence[str]) -> int:
    """Wait for the job, and give its exit status."""
    sys.stdout.flush()
    return subprocess.run(command(ranks, arguments), stdin=subprocess.DEVNULL).returncode
