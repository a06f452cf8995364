"""A seeded slice of the audit: z3 checks what the prover claims while it really compiles."""

import inspect
from functools import partial

import fuzzer
import pytest
import table
from audit import Report
from programs_of_rows import module_of
from questions import Asker
from recorder import QUESTIONS, TELLINGS, recording
from smt import Claim, decide

from treadle import tir
from treadle.analysis.images import Image
from treadle.arith import AffineMap, Facts, Poly, prover
from treadle.codegen.gpu.arithmetic import Arithmetic
from treadle.driver.build import build
from treadle.tir import Range

FAMILIES = table.families()


def schedules():
    for seed in range(100, 110):
        fuzzer.try_sequence(seed, fuzzer.Tally())


def questions():
    for seed in range(12):
        Asker(seed).ask()


def operators(target, families=("layers", "products", "rearrangement", "reductions")):
    """A row from each of some families of the operator table, with symbolic sizes."""
    rows = [FAMILIES[name][len(FAMILIES[name]) // 2] for name in families]
    build(module_of(rows, "symbolic")[0], target)


def audited(work, *args):
    with recording() as claims:
        work(*args)
    return Report().check(claims)


@pytest.mark.parametrize(
    "work",
    [[schedules], [questions], [operators, "cpu"], [operators, "opencl"]],
    ids=["schedules", "questions", "cpu", "gpu"],
)
def test_no_claim_is_false(work):
    report = audited(*work)
    assert not report.refutations, str(report)
    assert report.total("proved") > max(200, 10 * report.total("unknown"))


def test_every_method_of_facts_is_recorded():
    methods = {name for name, _ in inspect.getmembers(Facts, callable) if name[0] != "_"}
    assert methods - {*QUESTIONS, *TELLINGS} == {"copy", "depth", "within_loops"}


def changing(owner, name, change):
    """A fault to plant: the method's answer goes through `change`."""
    method = getattr(owner, name)
    return owner, name, lambda *args: change(method(*args))


def ask_of_a_gap():
    """The indices are 0, 1, 2, 4, 5 and 6."""
    i, j = tir.Var("i", "int64"), tir.Var("j", "int64")
    domains = {i: Range(tir.index(2)), j: Range(tir.index(3))}
    facts = Facts().within_loops(domains.items())
    Image([facts.poly(i * 4 + j)], domains, tir.const(True), facts).box()
    AffineMap([i * 4 + j], domains).conditions([tir.Var("y", "int64")], [Range(tir.index(8))])


def ask_of_a_tile():
    i, n = tir.Var("i", "int64"), tir.SizeVar("n", "int64")
    facts = Facts().bind(i, Range((n + 3) // 4))
    facts.simplify(tir.op.if_then_else(i * 4 + 1 < n, (i * 4 + 4) // 4, i % 4))
    facts.bounds(i % 4), facts.prove(i < (n + 3) // 4 - 1)


def too_short(facts, var, low, high, limit=prover.Prover.limit):
    limit(facts, var, low, high - 1)


PLANTED = {
    "a range that is misread": ((prover.Prover, "limit", too_short), ask_of_a_tile, "Facts.prove"),
    "a bound that is too tight": (
        changing(prover.Prover, "_interval_by_kind", lambda ends: (ends[0], ends[1] - 1)),
        ask_of_a_tile,
        "Facts.bounds",
    ),
    "a proof of anything": (
        changing(prover.Prover, "_eliminate", lambda _: True),
        ask_of_a_tile,
        "Facts.simplify",
    ),
    "a quotient that is one too large": (
        changing(prover.Prover, "_divide", lambda pair: (pair[0] + Poly.of(1), pair[1])),
        ask_of_a_tile,
        "Facts.simplify",
    ),
    "a map that is taken to be onto": (
        changing(AffineMap, "_volume", lambda _: 0),
        ask_of_a_gap,
        "AffineMap.conditions",
    ),
    "an image that is taken to have no gap": (
        changing(Image, "_tiles", lambda _: True),
        ask_of_a_gap,
        "Image.box",
    ),
    "a GPU's sum that is taken to be small": (
        changing(Arithmetic, "_ring", lambda value: value._replace(high=value.high - 1)),
        partial(operators, "opencl", ["reductions"]),
        "GPU ranges",
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    patch, work, culprit = PLANTED[fault]
    assert not audited(work).refutations
    monkeypatch.setattr(*patch)
    try:
        assert audited(work).counts[culprit, "refuted"]
    finally:
        prover._of_sizes.cache_clear()


def test_a_claim_on_which_z3_gives_up_is_not_called_proved():
    cubes = "(distinct (+ (* v1 v1 v1) (* v2 v2 v2)) (* v3 v3 v3))"
    claim = Claim.of(["(> v1 0)", "(> v2 0)"], cubes, ranged=())
    assert decide(claim, effort=10_000).outcome == "unknown"
