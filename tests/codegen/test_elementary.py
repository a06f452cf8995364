"""The mathematical functions, over the whole range of each float type, against float64."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import tvm
from treadle import te, tir
from treadle.driver.build import build
from treadle.ir.transform import PassContext
from treadle.runtime import host
from treadle.runtime.machine import VirtualMachine

REFERENCES = {
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10.0**x,
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}
OF_TWO = {
    "pow": np.power,
    "atan2": np.arctan2,
    **{name: getattr(np, name) for name in ("hypot", "fmod", "copysign")},
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kernel(functions, dtype, count):
    """Each function of `count` vectors. A name stands for one of `tir.math`."""
    shape = [tir.SizeVar("n", "int64")]
    inputs = [te.placeholder(shape, dtype) for _ in range(count)]

    def applied(function):
        function = function if callable(function) else getattr(tir.math, function)
        return te.compute(shape, lambda i: function(*(x[i] for x in inputs)))

    return te.create_prim_func([*inputs, *map(applied, functions)])


def run(functions, *arrays, target=None):
    """Under the default schedule, there are vectors, and a ragged tail."""
    func = kernel(functions, arrays[0].dtype.name, len(arrays))
    results = [np.empty_like(arrays[0]) for _ in functions]
    VirtualMachine(build(func, target))(*arrays, *results)
    return results


def sweep(dtype, count):
    """Values from every binade, from where most functions bend, and the special ones."""
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 256**size, count, f"u{size}")
    plain = [
        *np.linspace(-110, 110, count),
        0,
        -0.0,
        1,
        -1,
        2,
        -3,
        0.5,
        89,
        np.inf,
        -np.inf,
        np.nan,
    ]
    numbers = bits.view(dtype)[~np.isnan(bits.view(dtype))]
    return np.concatenate([numbers, np.array(plain).astype(dtype)])


def check(references, *arrays, target=None):
    info = ml_dtypes.finfo(arrays[0].dtype)
    units = 1 if info.bits == 16 else 4
    results = run(references, *arrays, target=target)
    for (name, reference), result in zip(references.items(), results, strict=True):
        exact = reference(*(x.astype("float64") for x in arrays))
        np.testing.assert_allclose(
            result.astype("float64"),
            exact.astype(result.dtype).astype("float64"),
            rtol=units * float(info.eps),
            atol=2 * float(info.smallest_subnormal),
            err_msg=str(name),
        )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_binade_is_within_the_contract(dtype):
    check(REFERENCES, sweep(dtype, 100_000 if dtype == "float32" else 10_000))
    x = sweep(dtype, 40)
    check(OF_TWO, np.repeat(x, len(x)), np.tile(x, len(x)))


@pytest.mark.skipif(not host.triple().startswith("x86"), reason="every other processor has FMA")
def test_no_formula_relies_on_fma():
    target = "llvm -mcpu=x86-64"
    check(REFERENCES, sweep("float32", 20_000), target=target)
    x = sweep("float32", 40)
    check(OF_TWO, np.repeat(x, len(x)), np.tile(x, len(x)), target=target)


@pytest.mark.parametrize(("functions", "count"), [(REFERENCES, 1), (["pow", "atan2", "hypot"], 2)])
def test_scalars_give_the_bits_that_vectors_do(functions, count):
    arrays = [np.random.default_rng(k).permutation(sweep("float32", 2000)) for k in range(count)]
    vectors = run(functions, *arrays)
    with PassContext(config={"tir.disable_vectorize": True}):
        np.testing.assert_array_equal(run(functions, *arrays), vectors)


@pytest.mark.parametrize("target", ["x86_64-linux-gnu -mcpu=x86-64", "aarch64-linux-gnu"])
def test_the_formulas_are_vector_code_that_calls_no_library(target):
    for func in kernel(REFERENCES, "float32", 1), kernel(["pow", "atan2", "hypot"], "float32", 2):
        assembly = tvm.tir.build(func, f"llvm -mtriple={target}").inspect_source("s")
        assert re.search(r"mulps|fmla\s+v", assembly)
        called = re.findall(r"^\s+(?:callq|bl)\s+(\w+)", assembly, re.MULTILINE)
        assert all(name.startswith("treadle") for name in called), called


def test_angles_near_a_multiple_of_a_right_angle():
    turns = np.concatenate([np.arange(50_000), np.geomspace(5e4, 1e38, 50_000).round()])
    hardest = 16367173 * 2.0**72  # within 2e-9 of one
    x = np.append(turns * (np.pi / 2), hardest).astype("float32")
    check({name: REFERENCES[name] for name in ("sin", "cos", "tan")}, np.append(x, -x))


def test_powers_up_to_the_ends_of_the_range():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(0.5, 2, 20_000), abs(sweep("float32", 10_000))).astype("float32")
    check({"pow": np.power}, x, (rng.uniform(-155, 130, len(x)) / np.log2(x)).astype("float32"))
    odd = np.array([-(2**24) + 1, -3, 2**23 + 1, 2**24, 2**22 + 0.5, 1e30], "float32")
    bases = np.array([-1, -1.000001, -0.0, -np.inf], "float32")
    check({"pow": np.power}, np.repeat(bases, len(odd)), np.tile(odd, len(bases)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_constant_exponents(dtype):
    def raised(exponent):
        return lambda x: tir.math.pow(x, tir.const(exponent, dtype))

    # An array of exponents keeps NumPy from taking a square root, which differs at minus infinity.
    few = {raised(k / 2): lambda x, k=k: x ** np.full_like(x, k / 2) for k in range(-10, 11)}
    check(few, sweep(dtype, 5000))


def test_a_small_constant_exponent_takes_no_logarithm():
    powers = [lambda x, k=k: tir.math.pow(x, k) for k in (-2.0, -0.5, 0.5, 1.5, 4.0)]
    assert "double" not in tvm.tir.build(kernel(powers, "float32", 1)).inspect_source("ll")


def test_results_that_are_whole_numbers_are_exact():
    base, exponent = np.mgrid[-15:16, 0:7].reshape(2, -1)
    [powers] = run(["pow"], base.astype("float32"), exponent.astype("float32"))
    np.testing.assert_array_equal(powers, base**exponent)
    for name, radix, k in ("2", 2.0, np.arange(-149, 128)), ("10", 10.0, np.arange(11)):
        np.testing.assert_array_equal(run([f"log{name}"], np.float32(radix**k))[0], k)
        np.testing.assert_array_equal(run([f"exp{name}"], np.float32(k))[0], radix**k)
    at_zero = run(["sin", "tan", "expm1", "log1p", "cos", "cosh"], np.zeros(1, "float32"))
    np.testing.assert_array_equal(np.ravel(at_zero), [0, 0, 0, 0, 1, 1])


def test_limits_are_exact_and_nan_is_kept():
    limits = {"exp": (0, np.inf), "erf": (-1, 1), "tanh": (-1, 1), "sigmoid": (0, 1)}
    x = np.array([-np.inf, -3e38, -200, np.nan, 200, 3e38, np.inf], np.float32)
    for (low, high), result in zip(limits.values(), run(limits, x), strict=True):
        np.testing.assert_array_equal(result, [low] * 3 + [np.nan] + [high] * 3)


def test_formulas_that_are_easy_to_get_wrong():
    x = np.array([89, 1e4, -1e4, np.inf, -np.inf, 0, np.nan], np.float32)
    np.testing.assert_allclose(run(["sinh"], x)[0][0], 2.2448e38, rtol=1e-4)
    a, b = np.repeat(x, len(x)), np.tile(x, len(x))
    total, neighbour = run(["logaddexp", "nextafter"], a, b)
    np.testing.assert_allclose(total, np.logaddexp(a, b), rtol=1e-6)
    np.testing.assert_array_equal(neighbour, np.nextafter(a, b))
