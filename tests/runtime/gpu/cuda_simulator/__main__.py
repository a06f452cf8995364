"""Stands in for `python`, with the simulated GPUs.

python -m cuda_simulator -m pytest ARGUMENTS
python -m cuda_simulator SCRIPT ARGUMENTS
"""

import runpy
import sys
from pathlib import Path

import pytest

from cuda_simulator import install

if sys.argv[1:3] == ["-m", "pytest"]:
    sys.exit(pytest.main(["-p", "cuda_simulator", *sys.argv[3:]]))
install()
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
