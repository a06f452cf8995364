"""Builds small graphs, and says what they mean: NumPy's result, in float64."""

import math

import numpy as np
import pytest

from treadle import relax, tir
from treadle.arith.evaluation import evaluate
from treadle.backend import link
from treadle.driver.build import build
from treadle.ir.span import Span, source_names
from treadle.passes import AnnotateTIROpPattern, FuseOps, LegalizeOps
from treadle.relax.well_formed import problems
from treadle.target import Cpu, Target

erf = np.vectorize(math.erf, otypes=["float64"])


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def rms_norm(x, weight, axes, epsilon):
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * weight


def layer_norm(x, gamma, beta, axes, epsilon, center, scale):
    normalized = rms_norm(x - x.mean(axes, keepdims=True), gamma if scale else 1, axes, epsilon)
    return normalized + (beta if center else 0)


def batch_norm(x, gamma, beta, mean, variance, axis, epsilon, center, scale, momentum, training):
    last = np.moveaxis(x, axis, -1)
    if training:
        mean, variance = (f(last.reshape(-1, len(mean)), axis=0) for f in (np.mean, np.var))
    result = (last - mean) / np.sqrt(variance + epsilon) * (gamma if scale else 1)
    return [np.moveaxis(result + (beta if center else 0), -1, axis)]


def attention(query, key, value, bias=0, *, scale, **unused):
    weights = softmax(np.einsum("bqhd,bkhd->bhqk", query, key) * scale + bias)
    return np.einsum("bhqk,bkhd->bqhd", weights, value)


def guarded_attention(query, key, value, bias=0, *, scale, **unused):
    weights = softmax(np.einsum("bqhd,bkhd->bhqk", query, key) * scale + bias)
    return np.einsum("bhqk,bkhd->bqhd", np.where(np.isnan(weights), 0, weights), value)


def conv2d(x, weight, data_layout, kernel_layout, out_layout, **unused):
    x = np.einsum(f"{data_layout}->NCHW", x)
    weight = np.einsum(f"{kernel_layout}->OIHW", weight)
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))
    return np.einsum(f"NIHWyx,CIyx->{out_layout}", windows, weight)


MEANINGS = {
    "astype": lambda x, dtype: x.astype(dtype).astype("float64"),
    "attention": attention,
    "batch_norm": batch_norm,
    "concat": np.concatenate,
    "conv2d": conv2d,
    "erf": erf,
    "flatten": np.ravel,
    "full": lambda shape, value, dtype: np.full(shape, value),
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "guarded_attention": guarded_attention,
    "layer_norm": layer_norm,
    "matmul": lambda a, b, out_dtype: a @ b,
    "permute_dims": np.transpose,
    "relu": lambda x: np.maximum(x, 0),
    "rms_norm": rms_norm,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softmax": softmax,
    "split": np.split,
    "take": lambda x, indices, axis, mode: x.take(indices, axis),
    "variance": np.var,
}


class Graph:
    """A module whose `main` computes `body`. A string in a shape is a symbolic size."""

    def __init__(self, body, *shapes, dtype="float32"):
        names = {n for shape in shapes for n in shape if isinstance(n, str)}
        self.sizes = {name: tir.SizeVar(name, "int64") for name in sorted(names)}
        self.shapes, self.dtype = shapes, dtype
        params = [
            relax.Var(f"x{i}", relax.TensorStructInfo([self.sizes.get(n, n) for n in shape], dtype))
            for i, shape in enumerate(shapes)
        ]
        builder = relax.BlockBuilder()
        with builder.function("main", params):
            with builder.dataflow():
                result = builder.emit_output(body(*params))
            builder.emit_func_output(result)
        self.mod = builder.finalize()

    @staticmethod
    def kernels(mod):
        return {v.name_hint: f for v, f in mod.functions.items() if isinstance(f, tir.PrimFunc)}

    @staticmethod
    def named(name, call):
        """`call`, as a model's node of this name would give it."""
        return call.replace(span=Span(name))

    def after(self, *passes):
        return _after(self.mod, *passes)

    def inputs(self, seed=0):
        random = np.random.default_rng(seed)
        numbers = {name: 3 + 2 * position for position, name in enumerate(self.sizes)}
        shapes = ([numbers.get(n, n) for n in shape] for shape in self.shapes)
        return [random.standard_normal(shape).astype(self.dtype) for shape in shapes]

    @staticmethod
    def calls(mod):
        values = (binding.value for binding in mod["main"].body.bindings)
        return [value for value in values if isinstance(value, relax.Call)]

    @classmethod
    def steps(cls, mod):
        """The name of each operator, kernel and function that `main` calls."""
        callees = (
            call.args[0] if "call_tir" in getattr(call.op, "name", "") else call.op
            for call in cls.calls(mod)
        )
        return [getattr(c, "name_hint", None) or c.name.rpartition(".")[2] for c in callees]

    @classmethod
    def origins(cls, mod):
        return [source_names(call.span) for call in cls.calls(mod)]

    @staticmethod
    def meaning(mod, inputs):
        func = mod["main"]
        known = {p: x.astype("float64") for p, x in zip(func.params, inputs, strict=True)}
        sizes = {
            extent: np.int64(number)
            for param in func.params
            for extent, number in zip(param.struct_info.extents, known[param].shape, strict=True)
            if isinstance(extent, tir.Var)
        }

        def value_of(expr):
            match expr:
                case relax.Constant():
                    array = expr.data.array
                    return array.astype("float64") if expr.data.dtype.is_float else array
                case relax.ShapeExpr():
                    return [int(evaluate(extent, sizes)) for extent in expr.values]
                case relax.Tuple():
                    return list(map(value_of, expr.fields))
                case relax.TupleGetItem():
                    return value_of(expr.tuple_value)[expr.index]
                case relax.Call():
                    name = expr.op.name.rpartition(".")[2]
                    attrs = dict(expr.attrs.items()) if expr.attrs else {}
                    meaning = MEANINGS.get(name) or getattr(np, name)
                    return meaning(*map(value_of, expr.args), **attrs)
            return known[expr]

        with np.errstate(all="ignore"):
            for binding in func.body.bindings:
                known[binding.var] = value_of(binding.value)
        return value_of(func.body.body)

    def assert_gives(self, results, inputs, tolerance=1e-5):
        expected = self.meaning(self.mod, inputs)
        if not isinstance(expected, list):
            results, expected = [results], [expected]
        for got, wanted in zip(results, expected, strict=True):
            assert got.shape == wanted.shape
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)

    def rewritten(self, *passes, inputs=None, tolerance=1e-5):
        """The steps of `main` after passes from operators to operators, which keep its meaning."""
        mod, inputs = self.after(*passes), inputs or self.inputs()
        self.assert_gives(self.meaning(mod, inputs), inputs, tolerance)
        return self.steps(mod)

    def compiled(self, *passes, tolerance=1e-5):
        """The module after these passes alone, whose native code keeps the graph's meaning."""
        mod, inputs = self.after(*passes), self.inputs()
        self.assert_gives(self.run(mod, inputs), inputs, tolerance)
        return mod

    @staticmethod
    def run(mod, inputs):
        executable = link(LegalizeOps(keep_views=True)(mod), Cpu.of(Target("cpu")))
        results = executable.function("main")(inputs)
        return results if len(results) > 1 else results[0]


@pytest.fixture
def fusion():
    return LegalizeOps(keep_views=True), AnnotateTIROpPattern(), FuseOps()


@pytest.fixture
def graph():
    return Graph


@pytest.fixture
def weights():
    """Makes a random constant of a given shape."""
    random = np.random.default_rng(1)
    return lambda *shape: relax.const(random.standard_normal(shape), "float32")


def _after(mod, *passes):
    for step in passes:
        mod = step(mod)
        assert problems(mod) == []
    return mod


@pytest.fixture
def after():
    """Applies passes to a module, which each must leave well formed."""
    return _after


@pytest.fixture
def run():
    """Builds a module with no more than the back end needs, or by a pipeline, and calls it."""

    def call(mod, *inputs, name="main", pipeline=None):
        results = build(mod, pipeline=pipeline).function(name)(list(inputs))
        return results[0] if len(results) == 1 else results

    return call
