"""A scratch buffer moves into a loop, and shrinks, only if no value is carried past that loop."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from tvm.script import tir as T

import tvm
from treadle.ir.traversal import find
from treadle.lowering import lower

PYTHON = SimpleNamespace(alloc_buffer=lambda shape, dtype: {}, min=min)
"""A read of an element that nothing wrote is a KeyError."""


def random_program(rng):
    """Stages in a loop that write parts of `S`, perhaps under conditions, and read parts of it."""

    def element():
        rows = ["0", "0", "t", "t", "t + 1", "t % 2", "t // 2", "k", "j"]
        columns = ["j", "j", "j", "j + 1", "j + t", "2 * j", "j + k", "2 * j + k", "3 - j", "0"]
        columns += ["j // 2", "j % 2", "j * j", "j % 2 * 2", "T.min(j, n)", "A[j] % 4"]
        return f"S[{rng.choice(rows)}, {rng.choice(columns)}]"

    def stage(writes):
        tests = ["t == 0", "t < 2", "j < n", "j <= t", "j != 1", "k == 0", "j + k < 3", "n > 1"]
        tests += ["A[t] % 2 == 0", "t % 2 == 0", "k == 1"]
        j, k = rng.choice(["4", "4", "2", "n", "t + 1", "4 - t"]), rng.choice(["1", "2", "2", "n"])
        lines = rng.sample([f"for j in range({j}):", f"for k in range({k}):"], 2)
        lines += [f"if {rng.choice(tests)}:"] * (rng.random() < 0.4)
        here = rng.choice([usual, usual, element()])
        write, read = f"{here} = A[j] + 10 * t + k", f"B[t, j] += {rng.choice([usual, element()])}"
        body = rng.choice([[write], [write, read]] if writes else [[read], [f"{here} += 1", read]])
        nest = [f"{'    ' * depth}{line}" for depth, line in enumerate(lines)]
        return nest + [f"{'    ' * len(lines)}{line}" for line in body]

    usual = element()
    stages = [stage(True), *(stage(rng.random() < 0.3) for _ in range(rng.randint(0, 2)))]
    return "\n".join(
        [
            "def program(A{a}, B{b}, n{n}):",
            '    S = T.alloc_buffer([5, 12], "int32")',
            "    for t in range(4):",
            *(f"        {line}" for lines in stages for line in lines),
        ]
    )


def results(function, sizes):
    """For each size at which the function reads only what it wrote."""
    found = {}
    for n in sizes:
        b = np.zeros((4, 4), "int32")
        try:
            function(np.array([2, 5, 7, 12], "int32"), b, n)
        except KeyError:
            continue
        found[n] = b.tolist()
    return found


@pytest.mark.parametrize("seed", range(40))
def test_a_random_use_of_scratch(seed):
    rng, expected, scope = random.Random(seed), {}, {"T": PYTHON}
    while not np.any(list(expected.values())):
        text = random_program(rng)
        exec(text.format(a="", b="", n=""), scope)
        expected = results(scope["program"], range(5))
    typed = text.format(a=': T.Buffer(4, "int32")', b=': T.Buffer((4, 4), "int32")', n=": T.int32")
    with tvm.transform.PassContext(0, config={"tir.instrument_bound_checkers": True}):
        compiled = tvm.compile(tvm.script.from_source(f"@T.prim_func\n{typed}"))
    assert results(compiled, expected) == expected, typed


def test_a_row_that_is_used_and_forgotten_is_all_that_is_allocated():
    @T.prim_func
    def rows(A: T.Buffer((100, 8), "float32")):
        S = T.alloc_buffer((100, 8), "float32")
        for i in T.parallel(100):
            for j in range(8):
                S[i, j] = A[i, j]
            for j in range(8):
                A[i, j] = S[i, 7 - j]

    [allocation] = find(tvm.tir.Allocate, lower(rows).body)
    assert list(allocation.extents) == [1, 8]
    a = np.arange(800, dtype="f").reshape(100, 8)
    expected = a[:, ::-1].copy()
    tvm.compile(rows)(a)
    np.testing.assert_array_equal(a, expected)
