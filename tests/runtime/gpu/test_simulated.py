"""The tests that need CUDA, against the simulated driver. It needs a process to itself."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("g++"), reason="the simulator is built with g++")
def test_cuda_passes_on_the_simulator():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "cuda_simulator", "-m", "cuda"]
    done = subprocess.run([*command, Path(__file__).parent], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
