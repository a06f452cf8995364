"""The database: what it finds, what it survives, and how builds use it."""

import json
import logging
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import treadle
import tvm
from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.traversal import find
from treadle.schedule import Schedule
from treadle.script import from_source
from treadle.tuning.database import RECORDS, WORKLOADS, Database
from treadle.tuning.records import Record, Workload, machine_of
from treadle.tuning.replay import apply_database

VERSION_1 = Path(__file__).with_name("version_1")
"""The trace of `in_thirds` for `matmul`. Never write it again: it stands for users' files."""


def in_thirds(kernel):
    """A record whose trace names a block and a symbolic size."""
    sch = Schedule(kernel)
    rows, *_ = sch.get_loops(sch.get_block("C"))
    sch.split(rows, [None, tir.op.floordiv(sch.get(rows).extent, 3) + 1])
    return Record(Workload.of(kernel), sch.trace.save_json(), verdict="won")


def applied(kernel, database, cpu):
    return apply_database(IRModule({"f": kernel}), database, cpu)["f"]


def multiplies(kernel):
    function, random = tvm.compile(kernel, "llvm"), np.random.default_rng(0)
    for rows in 0, 1, 7:
        a, b, c = (random.random(s, np.float32) for s in [(rows, 24), (24, 40), (rows, 40)])
        function(a, b, c)
        np.testing.assert_allclose(c, a @ b, rtol=1e-5)


def test_a_database_of_version_1_still_applies(matmul, cpu):
    scheduled = applied(matmul, Database.at(VERSION_1), cpu)
    assert len(find(tir.For, scheduled)) == 4
    multiplies(scheduled)


def test_a_record_is_found_by_structure_whatever_the_names(matmul, cpu, tmp_path):
    Database.at(tmp_path).add(in_thirds(matmul))
    database, text = Database.at(tmp_path), matmul.script()
    renamed = text.replace('"C"', '"product"').replace("(n,", "(m,").replace(" n = ", " m = ")
    scheduled = applied(from_source(renamed).with_attr("note", 1), database, cpu)
    assert [block.name_hint for block in find(tir.Block, scheduled)] == ["root", "product"]
    assert dict(scheduled.attrs) == {"note": 1, "tir.is_scheduled": True}
    multiplies(scheduled)
    other = from_source(text.replace("] + A[", "] - A["))
    assert applied(other, database, cpu) is other


def test_the_last_winner_on_this_machine_is_the_best(matmul, cpu):
    database, record = Database(), replace(in_thirds(matmul), machine=machine_of(cpu))
    slow, fast = (replace(record, verdict=None, seconds=[t]) for t in (2.0, 1.0))
    for added in replace(record, verdict="lost", seconds=[0.1]), fast, slow:
        database.add(added)
    assert database.best(matmul, cpu) is fast
    database.add(replace(record, seconds=[3.0]))
    database.add(last := replace(record, seconds=[4.0]))
    assert database.best(matmul, cpu) is last
    assert database.best(matmul, replace(cpu, name="another")) is None


@pytest.mark.parametrize(
    ("old", "new"), [("Split", "Shatter"), ('"C"', '"D"'), ('"version": 1', '"version": 9')]
)
def test_a_trace_that_no_longer_applies_leaves_the_kernel_to_the_rules(matmul, cpu, old, new):
    database, record = Database(), in_thirds(matmul)
    assert old in record.steps
    database.add(replace(record, steps=record.steps.replace(old, new)))
    assert applied(matmul, database, cpu) is matmul


def test_damaged_lines_are_passed_over(matmul, cpu, tmp_path, caplog):
    record = in_thirds(matmul)
    Database.at(tmp_path).add(replace(record, seconds=[1.0]))
    line = (tmp_path / RECORDS).read_text()
    changes = {"version": 2}, {"workload": "lost"}, {"trace": 5}, {"seconds": ["x"]}
    damaged = [json.dumps(json.loads(line) | change) for change in changes] + ["[]", "\0\xff"]
    (tmp_path / RECORDS).write_text(line + "\n".join([*damaged, line[:100]]))
    with (tmp_path / WORKLOADS).open("a") as file:
        file.write('{"version": 1, "id": "')
    Database.at(tmp_path).add(replace(record, workload=replace(record.workload, text="{}")))
    Database.at(tmp_path).add(replace(record, seconds=[2.0], verdict="lost"))
    with caplog.at_level(logging.INFO, "treadle.tuning"):
        database = Database.at(tmp_path)
    assert len(caplog.records) == len(damaged) + 2
    assert [r.seconds for r in database.records] == [[1.0], [], [2.0]]
    assert database.best(matmul, cpu).seconds == [1.0]


def test_concurrent_writers_lose_nothing(matmul, tmp_path):
    record = replace(in_thirds(matmul), choices={"padding": "x" * 50_000})

    def write(writer):
        database = Database.at(tmp_path)
        for k in range(10):
            database.add(replace(record, sizes=[writer, k]))

    writers = [threading.Thread(target=write, args=[k]) for k in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for writer in writers:
            step(writer)
    found = sorted(r.sizes for r in Database.at(tmp_path).records)
    assert found == [[writer, k] for writer in range(4) for k in range(10)]


def test_a_database_that_cannot_be_written_says_so(matmul, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(treadle.Error, match="cannot write"):
        Database.at(tmp_path / "file" / "below").add(in_thirds(matmul))


def test_every_build_uses_the_users_database(matmul, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TUNING_DIR", str(tmp_path))

    def is_vectorised():
        return " x float>" in tvm.compile(matmul, "llvm").inspect_source()

    assert is_vectorised()
    Database.at(tmp_path).add(in_thirds(matmul))
    assert not is_vectorised()
    with Database():
        assert is_vectorised()
