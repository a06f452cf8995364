"""The tutorial runs, and its schedule is right at any size and width of vector."""

import runpy
from pathlib import Path

import programs
import pytest
from fuzzer import KINDS

from treadle.schedule import Schedule

ROOT = Path(__file__).parents[2]
TUTORIAL = runpy.run_path(str(ROOT / "examples" / "matmul_schedule.py"))


def test_it_checks_and_times_each_stage(capsys):
    TUTORIAL["main"](70)
    assert capsys.readouterr().out.count("GFLOP/s") == 5


@pytest.mark.parametrize(
    ("cpu", "tile"), [("x86-64", (4, 6, 2)), ("x86-64-v3", (8, 6, 2)), ("x86-64-v4", (16, 6, 4))]
)
def test_its_steps_take_symbolic_sizes(cpu, tile):
    assert TUTORIAL["register_tile"](f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}") == tile
    program = programs.matmul("m", 7, "n")
    sch = Schedule(program.func)
    assert list(TUTORIAL["stages"](sch, *tile))[-1] == "parallel"
    program.check(sch, {"m": 13, "n": 71}, {"m": 6, "n": 64}, {"m": 0, "n": 1})


def test_the_manual_names_every_primitive():
    page = (ROOT / "docs" / "schedules.md").read_text()
    assert [name for name in KINDS if f"`{name}`" not in page] == []
