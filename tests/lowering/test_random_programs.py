"""Random TensorIR means what the same text means to Python.

The programs mix every kind of statement, with scratch buffers that lowering moves and shrinks.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import tvm

SIZE = 12
PYTHON = SimpleNamespace(
    alloc_buffer=lambda shape, dtype: np.full(shape, -12345, dtype),
    if_then_else=lambda condition, a, b: a if condition else b,
    Select=lambda condition, a, b: a if condition else b,
    min=min,
    max=max,
    **dict.fromkeys(["serial", "unroll", "parallel", "vectorized"], range),
)


class Writer:
    """Values stay small, and an index is reduced modulo its extent unless it is known to fit."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), (f"v{number}" for number in range(1000))
        self.counters, self.values = [], ["n"]
        self.readable, self.writable = ["A", "B", "C"], ["B", "C"]

    def index(self):
        pick, counter = self.rng.random(), self.rng.choice(self.counters or ["0"])
        if pick < 0.5:
            return self.rng.choice([counter, self.counters[-1] if self.counters else "1"])
        if pick < 0.65:
            return f"{SIZE - 1} - {counter}"
        if pick < 0.9:
            other = self.rng.choice([*self.counters, "n", "1"])
            return f"({counter} * {self.rng.randint(-2, 3)} + {other}) % {SIZE}"
        return f"A[{counter}] % {SIZE}"

    def value(self, depth=2):
        pick = self.rng.random()
        if depth == 0 or pick < 0.3:
            load = f"{self.rng.choice(self.readable)}[{self.index()}]"
            return self.rng.choice([load, load, self.rng.choice(self.counters + self.values)])
        a, b, number = self.value(depth - 1), self.value(depth - 1), self.rng.randint(2, 5)
        forms = [f"({a} + {b})", f"({a} - {b} * {number})", f"T.min({a}, {b})"]
        forms += [f"T.max({a}, {number})", f"(({a} - 3) // {number})"]
        forms += [f"T.{name}({self.test(0)}, {a}, {b})" for name in ("if_then_else", "Select")]
        return self.rng.choice(forms)

    def test(self, depth=1):
        if depth and self.rng.random() < 0.3:
            return f"({self.test(0)} {self.rng.choice(['and', 'or'])} {self.test(0)})"
        left = self.rng.choice([self.value(0), *self.counters[-2:], "n"])
        right = self.rng.choice([self.rng.randrange(SIZE), "n", self.value(0)])
        return f"{left} {self.rng.choice(['<', '<', '<=', '>', '==', '!='])} {right}"

    def store(self, target):
        return f"{target} = {self.value()} % 101"

    def inside(self, header, write, counter=None):
        outer = self.counters[:], self.values[:]
        self.counters += [counter] * (counter is not None)
        lines = [header, *(f"    {line}" for line in write())]
        self.counters, self.values = outer
        return lines

    def loop(self, kind, write):
        counter, rng = next(self.names), self.rng
        bounds = [rng.randint(0, 4), f"2, {rng.randint(2, 6)}"]
        if kind != "unroll":
            bounds += [8, SIZE, "n", *self.counters[-1:]]
        header = f"for {counter} in T.{kind}({rng.choice(bounds)}):"
        return self.inside(header, lambda: write(counter), counter)

    def independent(self, counter, target):
        """The body of a loop whose iterations each own one element of `target`."""
        element = f"{target}[{self.rng.choice([counter, f'{SIZE - 1} - {counter}'])}]"
        shared, self.readable = self.readable, [b for b in self.readable if b != target]
        self.values += [element] * (target in shared)

        def body():
            return [self.store(element)]

        lines = self.rng.choice(
            [body, lambda: self.branch(body), lambda: self.loop("serial", lambda _: body())]
        )()
        self.readable = shared
        return lines

    def branch(self, write):
        lines = self.inside(f"if {self.test()}:", write)
        return lines + (self.inside("else:", write) if self.rng.random() < 0.4 else [])

    def statement(self, depth, in_loop):
        pick, rng = self.rng.random() if depth else 0, self.rng

        def block(in_loop=in_loop):
            count = rng.randint(1, 3)
            return [line for _ in range(count) for line in self.statement(depth - 1, in_loop)]

        if pick < 0.15:
            return [self.store(f"{rng.choice(self.writable)}[{self.index()}]")]
        if pick < 0.4:
            return self.loop(rng.choice(["serial", "serial", "unroll"]), lambda _: block(True))
        if pick < 0.6:
            target = rng.choice(self.writable)
            kind = rng.choice(["vectorized", "vectorized", "parallel"])
            return self.loop(kind, lambda counter: self.independent(counter, target))
        if pick < 0.7:
            return self.branch(block)
        if pick < 0.77:
            name, value = next(self.names), self.value()
            self.values.append(name)
            return [f"{name} = {value}", self.store(f"B[{self.index()}]")]
        if pick < 0.82 and in_loop:
            return [f"if {self.test()}:", f"    {rng.choice(['break', 'continue'])}"]
        if pick < 0.87:
            count = f"W[{depth}]"
            header = f"while {count} > 0:"
            body = self.inside(header, lambda: [f"{count} = {count} - 1", *block(True)])
            return [f"{count} = {self.value(1)} % 4", *body]
        return self.scratch(block)

    def scratch(self, block):
        """Fill a scratch buffer, and let it be used for a while."""
        name, counter = self.rng.choice(["S", "U"]), next(self.names)
        header = f"for {counter} in T.serial({SIZE}):"
        lines = self.inside(header, lambda: [self.store(f"{name}[{counter}]")], counter)
        outer = self.readable, self.writable
        self.readable, self.writable = [*self.readable, name, name], [*self.writable, name]
        lines += block()
        self.readable, self.writable = outer
        return lines

    def program(self):
        lines = [f'{name} = T.alloc_buffer([{SIZE}], "int32")' for name in "SUW"]
        lines += [line for _ in range(3) for line in self.statement(3, False)]
        return "\n    ".join(["def program(A{buffer}, B{buffer}, C{buffer}, n{scalar}):", *lines])


def check(seed, target):
    text, scope = Writer(seed).program(), {"T": PYTHON}
    exec(text.format(buffer="", scalar=""), scope)
    typed = text.format(buffer=f': T.Buffer({SIZE}, "int32")', scalar=": T.int32")
    mod = tvm.IRModule({"program": tvm.script.from_source(f"@T.prim_func\n{typed}")})
    with tvm.target.Target(target):
        mod = tvm.tir.transform.DefaultGPUSchedule()(mod)
    with tvm.transform.PassContext(config={"tir.instrument_bound_checkers": seed % 2 == 0}):
        compiled = tvm.compile(mod, target)
    for n in 0, 1, 5, SIZE:
        ours = np.random.default_rng(n).integers(-9, 20, (3, SIZE), "int32")
        theirs = ours.copy()
        compiled(*ours, n)
        scope["program"](*theirs, n)
        np.testing.assert_array_equal(ours, theirs, typed)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    check(seed, "llvm")


@pytest.mark.parametrize("seed", [*range(40, 46), 54, 66])
def test_a_random_program_on_a_gpu(seed, gpu):
    check(seed, gpu.type)
