"""One numeric contract: scalar code, vector code and folded constants all agree with a model.

The model works on Python's integers and on NumPy's floats. It shares no code with the compiler.
"""

import itertools
import math
import operator
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import treadle
import tvm
from treadle.lowering.gpu.threads import bound_loop
from treadle.tir import op
from tvm import tir

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
BASELINE = "llvm -mcpu=generic"
"""On x86-64 this has no FMA, no instruction for float16, and vectors of 16 bytes."""

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
        some = low, low + 1, -8, -7, -1, 0, 1, 2, 3, 7, bits - 1, bits, high // 3, high - 1, high
        return np.array(sorted({x for x in some if x >= low}), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.1, 0.5, 1, 2.5, 3, 255.5, 2**31, info.max, math.inf]
    return np.array([math.nan, *(float(x) * sign for x in sizes for sign in (1, -1))]).astype(dtype)


# The model


def wrapping(apply):
    def model(*arrays):
        exact = [
            apply(*values) % 2**64 for values in zip(*(x.tolist() for x in arrays), strict=True)
        ]
        return np.array(exact, "uint64").astype(arrays[0].dtype)

    return model


def floored(a, b):
    return a // b if b else 0


def truncated(a, b):
    return floored(abs(a), abs(b)) * (-1 if (a < 0) != (b < 0) else 1)


def shifted(apply):
    return wrapping(lambda a, b: apply(a, b if 0 <= b < 64 else 64))


def counted(count):
    return lambda x: wrapping(lambda a: count(a % 256**x.itemsize, 8 * x.itemsize))(x)


def in_double(apply):
    return lambda *arrays: apply(*(x.astype("float64") for x in arrays)).astype(arrays[0].dtype)


def half_away(x):
    return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))


def converted(x, dtype):
    if x.dtype.name in FLOATS and dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = x.astype("float64").tolist()
        return np.array([0 if v != v else int(min(max(v, low), high)) for v in values], dtype)
    return (x.astype("float32") if "bfloat16" in (dtype, x.dtype.name) else x).astype(dtype)


COMPARISONS = {
    "==": (op.equal, operator.eq),
    "!=": (op.not_equal, operator.ne),
    **{f.__name__: (f, f) for f in (operator.lt, operator.le, operator.gt, operator.ge)},
}
ORDER = {"min": (tir.min, np.minimum), "max": (tir.max, np.maximum), **COMPARISONS}
RING = operator.add, operator.sub, operator.mul
BITWISE = {f.__name__: (f, f) for f in (operator.and_, operator.or_, operator.xor)}
BINARY = {
    "bool": {
        **ORDER,
        **BITWISE,
        "and": (tir.all, np.logical_and),
        "or": (tir.any, np.logical_or),
        "add": (operator.add, np.add),
        "mul": (operator.mul, np.multiply),
    },
    "int": {
        **ORDER,
        **BITWISE,
        **{f.__name__: (f, wrapping(f)) for f in RING},
        "floordiv": (tir.floordiv, wrapping(floored)),
        "truncdiv": (tir.truncdiv, wrapping(truncated)),
        "floormod": (tir.floormod, wrapping(lambda a, b: a - b * floored(a, b))),
        "truncmod": (tir.truncmod, wrapping(lambda a, b: a - b * truncated(a, b))),
        "lshift": (operator.lshift, shifted(operator.lshift)),
        "rshift": (operator.rshift, shifted(operator.rshift)),
    },
    "float": {
        **ORDER,
        **{f.__name__: (f, f) for f in (*RING, operator.truediv)},
        "floordiv": (tir.floordiv, lambda a, b: np.floor(a / b)),
        "floormod": (tir.floormod, in_double(np.mod)),
        "truncmod": (tir.truncmod, in_double(np.fmod)),
    },
}
UNARY = {
    "bool": {"not": (op.logical_not, np.logical_not), "invert": (operator.invert, np.invert)},
    "int": {
        "neg": (operator.neg, wrapping(operator.neg)),
        "abs": (tir.abs, wrapping(abs)),
        "invert": (operator.invert, np.invert),
        "popcount": (tir.popcount, counted(lambda a, bits: a.bit_count())),
        "clz": (tir.clz, lambda x: counted(lambda a, n: n - a.bit_length())(x).astype("int32")),
    },
    "float": {
        "neg": (operator.neg, np.negative),
        **{
            name: (getattr(tir, name), in_double(getattr(np, name)))
            for name in ("abs", "floor", "ceil", "trunc", "sqrt")
        },
        **{
            name: (getattr(tir, name), getattr(np, name)) for name in ("isnan", "isinf", "isfinite")
        },
        "nearbyint": (tir.nearbyint, in_double(np.rint)),
        "round": (tir.round, in_double(half_away)),
    },
}


def kind(dtype):
    return "float" if dtype in FLOATS else "int" if dtype in INTEGERS else "bool"


@dataclass(frozen=True)
class Term:
    """An expression of the index `I`, and the model's value for it at each index."""

    expr: tir.PrimExpr
    values: np.ndarray
    may_fuse: bool = False
    """Whether it may be a product, which a sum is allowed to take unrounded."""


I = tir.Var("i", "int64")  # noqa: E741


def applied(operation, *terms):
    build, model = operation
    return Term(build(*(t.expr for t in terms)), np.asarray(model(*(t.values for t in terms))))


def cast(term, dtype):
    return applied((lambda x: x.astype(dtype), lambda x: converted(x, dtype)), term)


def loaded(values, name):
    return Term(tir.decl_buffer(values.shape, values.dtype.name, name)[I], values)


def constant(value, count):
    number = float(value) if value.dtype.name in FLOATS else value.item()
    return Term(tir.const(number, value.dtype.name), np.full(count, value))


def is_refused(name, divisor):
    """Whether a literal is one that the operation does not take."""
    if divisor.dtype.name not in INTEGERS:
        return False
    if name.endswith("shift"):
        return not 0 <= divisor < 8 * divisor.itemsize
    return name.endswith(("div", "mod")) and divisor == 0


def check(inputs, terms, lanes, target="llvm"):
    """Compile all the terms as one kernel, with a masked tail, and compare it with the model."""
    count = len(terms[0].values)
    outputs = [tir.decl_buffer([count], term.values.dtype.name) for term in terms]
    outer, lane = tir.Var("outer", "int64"), tir.Var("lane", "int64")
    stores = tir.stmt_seq(
        *map(tir.BufferStore, outputs, [t.expr for t in terms], [[I]] * len(terms))
    )
    body = tir.stmt_functor.substitute(
        tir.IfThenElse(count > I, stores, None), {I: outer * lanes + lane}
    )
    zero = tir.const(0, "int64")
    body = tir.For(lane, zero, zero + lanes, tir.ForKind.VECTORIZED, body)
    vectors = zero + -(-count // lanes)
    body = tir.For(outer, zero, vectors, tir.ForKind.SERIAL, body)
    if not target.startswith("llvm"):
        body = bound_loop(outer, vectors, "blockIdx.x", body.body)
    func = tir.PrimFunc([*(term.expr.buffer for term in inputs), *outputs], body)
    results = [np.empty_like(term.values) for term in terms]
    tvm.compile(func.with_attr("tir.is_scheduled", True), target)(
        *(term.values for term in inputs), *results
    )
    for term, result in zip(terms, results, strict=True):
        for at in np.flatnonzero(differ(result, term.values))[:1]:
            given = [x.values[at] for x in inputs]
            pytest.fail(f"{term.expr} of {given} is {term.values[at]}, not {result[at]}")


def differ(a, b):
    return (a != b) & ((a == a) | (b == b))


def pairs_of(dtype):
    a, b = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T.copy()
    return loaded(a, "a"), loaded(b, "b")


@pytest.mark.parametrize(("lanes", "target"), [(1, "llvm"), (8, "llvm"), (3, BASELINE)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_operation_on_each_pair_of_edge_values(dtype, lanes, target):
    a, b = pairs_of(dtype)
    terms = [applied(operation, a, b) for operation in BINARY[kind(dtype)].values()]
    terms += [applied(operation, a) for operation in UNARY[kind(dtype)].values()]
    check([a, b], terms + [cast(a, other) for other in DTYPES], lanes, target)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_operation_on_a_gpu(dtype, gpu):
    test_each_operation_on_each_pair_of_edge_values(dtype, 1 + dtype.endswith("32"), gpu.type)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_folded_constant_is_what_the_kernel_would_compute(dtype):
    constants = [constant(value, 1) for value in edges(dtype)]
    terms = [
        applied(operation, a, b)
        for name, operation in BINARY[kind(dtype)].items()
        for a, b in itertools.product(constants, repeat=2)
        if not is_refused(name, b.values[0])
    ]
    terms += [applied(operation, a) for operation in UNARY[kind(dtype)].values() for a in constants]
    terms += [cast(a, other) for other in DTYPES for a in constants]
    for term in terms:
        assert term.expr.dtype == term.values.dtype.name
        if isinstance(term.expr, tir.IntImm | tir.FloatImm):
            assert not differ(np.array([term.expr.value], term.values.dtype), term.values), term


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_operand_may_be_a_literal(dtype):
    """A literal takes other instructions, such as a shift for a division."""
    x, rng = loaded(edges(dtype), "x"), random.Random(dtype)
    terms = []
    for name, operation in BINARY[kind(dtype)].items():
        for value in rng.sample(list(x.values), 2):
            literal = constant(value, len(x.values))
            terms.append(applied(operation, literal, x))
            terms += [] if is_refused(name, value) else [applied(operation, x, literal)]
    check([x], terms, rng.choice([1, 4]))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_division_by_a_literal(dtype):
    x = loaded(edges(dtype), "x")
    divisors = [constant(value, len(x.values)) for value in x.values if value not in (0, 3, 7)]
    names = "floordiv", "floormod", "truncdiv"
    check([x], [applied(BINARY["int"][name], x, d) for name in names for d in divisors], 1)


def test_loads_that_seem_to_cancel_are_computed_in_each_lane():
    x, add = loaded(edges("int32"), "x"), BINARY["int"]["add"]
    ratio = applied(BINARY["int"]["floordiv"], x, x)
    check([x], [applied(add, ratio, constant(np.int32(1), len(x.values)))], 8)


def test_a_literal_is_rounded_to_its_own_type_before_a_cast():
    assert tir.const(0.1, "float16").astype("float32").value == float(np.float16(0.1))
    assert tir.const(2.99999999, "float32").astype("int32").value == 3
    assert not tir.const(1e-50, "float32").astype("bool").value
    assert (tir.Var("x", "float64") * 0.1).b.value == 0.1  # Python's own float is not


def test_a_literal_divisor_of_zero_is_an_error():
    with pytest.raises(treadle.Error, match="division by zero"):
        tir.Var("x", "int32") // 0


def random_term(rng, pool):
    a = rng.choice(pool)
    dtype, choice = a.values.dtype.name, rng.random()
    b = rng.choice([term for term in pool if term.values.dtype == dtype])
    if choice < 0.25:
        result = cast(a, rng.choice(DTYPES))
    elif choice < 0.4:
        result = applied(rng.choice(list(UNARY[kind(dtype)].values())), a)
    elif choice < 0.5:
        choose = rng.choice([tir.Select, tir.if_then_else])
        result = applied((choose, np.where), cast(rng.choice(pool), "bool"), a, b)
    else:
        name, operation = rng.choice(list(BINARY[kind(dtype)].items()))
        if rng.random() < 0.3:
            b = constant(rng.choice(edges(dtype)), len(a.values))
        if isinstance(b.expr, tir.IntImm) and is_refused(name, b.values[0]):
            return a
        if dtype in FLOATS and name in ("add", "sub") and (a.may_fuse or b.may_fuse):
            return a
        if dtype in FLOATS and name.endswith("div"):  # the sign of a zero is not promised
            b = applied(UNARY["float"]["abs"], b)
        result = applied(operation, a, b)
    may_fuse = a.may_fuse or b.may_fuse or isinstance(result.expr, tir.Mul | tir.Add)
    return Term(result.expr, result.values, may_fuse and result.expr.dtype in FLOATS)


def random_terms(rng, numbers):
    inputs = []
    for name, dtype in enumerate(rng.sample(DTYPES, 3) * 2):
        ordinary = converted(numbers.normal(0, 20, 30), dtype)
        values = np.concatenate([numbers.choice(edges(dtype), 31), ordinary])
        inputs.append(loaded(numbers.permutation(values), f"x{name}"))
    pool = [*inputs, cast(Term(I, np.arange(61)), "int16")]
    for _ in range(60):
        pool.append(random_term(rng, pool[-20:] + inputs))
    return inputs, pool[-25:]


@pytest.mark.parametrize("seed", range(6))
def test_random_expressions(seed):
    inputs, terms = random_terms(rng := random.Random(seed), np.random.default_rng(seed))
    for lanes in 1, rng.choice([2, 5, 8, 16]):
        check(inputs, terms, lanes, rng.choice(["llvm", BASELINE]))


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_on_a_gpu(seed, gpu):
    inputs, terms = random_terms(random.Random(seed), np.random.default_rng(seed))
    check(inputs, terms, 1 + seed % 2, gpu.type)
