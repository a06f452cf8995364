"""Annotated programs, each with inputs and the results that NumPy gives in float64."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from treadle import relax, te, tir
from treadle.relax import op
from treadle.relax.distributed import DeviceMesh


@dataclass
class Value:
    expr: relax.Expr
    array: np.ndarray


class Program:
    """Builds a function and computes it side by side. An extent in `symbolic` is a named size."""

    def __init__(self, mesh, seed=0, symbolic=()):
        self.mesh = DeviceMesh(mesh, range(math.prod(mesh)))
        self.random = np.random.default_rng(seed)
        self.sizes = {n: tir.SizeVar(f"n{n}", "int64") for n in symbolic}
        self.builder, self.params, self.inputs = relax.BlockBuilder(), [], []
        self.builder.begin_block(dataflow=True)

    def shape(self, extents):
        return [self.sizes.get(n, n) for n in extents]

    def input(self, *shape, dtype="float32"):
        self.inputs.append(array := np.asarray(self.random.standard_normal(shape) * 2, dtype))
        info = relax.TensorStructInfo(self.shape(shape), dtype)
        self.params.append(param := relax.Var(f"x{len(self.params)}", info))
        return Value(param, array.astype("float64"))

    def weight(self, *shape):
        if not self.sizes.keys().isdisjoint(shape):
            return self.input(*shape)
        array = np.asarray(self.random.standard_normal(shape), "float32")
        return Value(relax.const(array), array.astype("float64"))

    def apply(self, build, compute, *operands):
        expr = self.builder.emit(build(*(x.expr for x in operands)))
        return Value(expr, np.asarray(compute(*(x.array for x in operands))))

    def placed(self, x, placement):
        return self.apply(
            lambda e: op.distributed.annotate_sharding(e, self.mesh, placement), np.copy, x
        )

    def split(self, x, axis):
        """Along the mesh's last axis."""
        return self.placed(x, ", ".join(["R"] * (len(self.mesh.shape) - 1) + [f"S[{axis}]"]))

    def matmul(self, a, b):
        return self.apply(op.matmul, np.matmul, a, b)

    def reshape(self, x, *shape):
        return self.apply(
            lambda e: op.reshape(e, relax.ShapeExpr(self.shape(shape))),
            lambda a: a.reshape(shape),
            x,
        )

    def finish(self, *results):
        output = self.builder.emit_output(relax.Tuple([x.expr for x in results]))
        body = self.builder.sequence([self.builder.end_block()], output)
        self.mod = self.builder.get().clone()
        self.mod["main"] = relax.Function(self.params, body).with_attr("global_symbol", "main")
        self.expected = [x.array for x in results]
        return self

    def check(self, results):
        results = results if isinstance(results, tuple | list) else [results]
        for result, expected in zip(results, self.expected, strict=True):
            assert result.shape == expected.shape
            scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
            np.testing.assert_allclose(np.asarray(result), expected, rtol=0, atol=1e-4 * scale)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def mlp(mesh, hidden=13, annotated=True):
    """On a mesh of two axes, the first splits the symbolic batch."""
    p = Program(mesh, symbolic=[5])
    x, up = p.input(5, 8), p.weight(8, hidden)
    if annotated:
        x, up = p.placed(x, "S[0], R") if len(mesh) > 1 else x, p.split(up, 1)
    inner = p.apply(op.add, np.add, p.matmul(x, up), p.weight(hidden))
    inner = p.apply(op.nn.relu, lambda a: np.maximum(a, 0), inner)
    return p.finish(p.matmul(inner, p.weight(hidden, 8)))


def attention(mesh, groups=3, annotated=True):
    """Three heads of queries share each key, and only the queries' weight is annotated."""
    p, heads = Program(mesh, symbolic=[2, 7]), 3 * groups
    x, for_queries = p.input(2, 7, 16), p.weight(16, heads * 4)
    q = p.reshape(
        p.matmul(x, p.split(for_queries, 1) if annotated else for_queries), 2, 7, heads, 4
    )
    k, v = (p.reshape(p.matmul(x, p.weight(16, groups * 4)), 2, 7, groups, 4) for _ in "kv")

    def attend(q, k, v):
        k, v = (a.repeat(3, axis=2) for a in (k, v))
        return np.einsum("bhqk,bkhd->bqhd", softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / 64), v)

    mixed = p.apply(lambda *qkv: op.nn.attention(*qkv, scale=1 / 64), attend, q, k, v)
    out = p.matmul(p.reshape(mixed, 2, 7, heads * 4), p.weight(heads * 4, 16))
    return p.finish(p.apply(op.add, np.add, x, out))


def placements(mesh, rank):
    specs = ["R", *(f"S[{axis}]" for axis in range(rank))]
    return [", ".join(chosen) for chosen in itertools.product(specs, repeat=len(mesh))]


def reductions(mesh):
    """Partial results of each kind, and a product that is wanted in parts. NaN is kept."""
    p = Program(mesh, symbolic=[1])
    x, few, whole = p.input(5, 7), p.input(1, 4), p.input(6, 4, dtype="int32")
    p.inputs[0][3, 2] = x.array[3, 2] = np.nan
    x, few, whole = (p.placed(t, ", ".join(["S[0]"] * len(mesh))) for t in (x, few, whole))
    results = [
        p.apply(lambda e, n=name: getattr(op, n)(e, [0]), lambda a, n=name: getattr(np, n)(a, 0), t)
        for t, name in [(x, "max"), (x, "min"), (x, "prod"), (few, "max"), (whole, "sum")]
    ]
    product = p.matmul(p.split(p.input(5, 6), 1), p.weight(6, 9))
    return p.finish(
        *results,
        p.apply(op.exp, np.exp, p.split(p.apply(op.tanh, np.tanh, p.split(product, 1)), 0)),
    )


def _kernel_product(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))


def _kernel_by_position(a):
    """Only its first axis may be split, and it needs that axis's whole extent."""
    return te.compute(
        a.shape, lambda i, j: a[i, j] * j.astype("float32") + a.shape[0].astype("float32")
    )


def _step(p, x, others):
    """One random operation on `x`."""
    shape, pick = x.array.shape, lambda options: options[p.random.integers(len(options))]
    if not shape:
        return p.apply(op.multiply, np.multiply, x, pick(others))
    axis, width, last = pick(range(len(shape))), pick(EXTENTS), shape[-1]
    order = p.random.permutation(len(shape)).tolist()
    alike = pick([y for y in others if y.array.shape == shape])
    keep, name = pick([False, True]), pick(["sum", "max", "min", "mean"])
    options = [
        lambda: p.apply(op.tanh, np.tanh, x),
        lambda: p.apply(op.subtract, np.subtract, x, alike),
        lambda: p.apply(op.add, np.add, x, p.weight(*[pick([n, n, 1]) for n in shape[axis:]])),
        lambda: p.matmul(x, annotated(p, p.weight(last, width))),
        lambda: p.matmul(x, annotated(p, p.input(*shape[:-2], last, width))),
        lambda: p.apply(lambda e: op.permute_dims(e, order), lambda a: a.transpose(order), x),
        lambda: p.apply(
            lambda e: op.nn.softmax(op.tanh(e), axis), lambda a: softmax(np.tanh(a), axis), x
        ),
        lambda: p.apply(lambda e: op.cumsum(e, axis), lambda a: a.cumsum(axis), x),
        lambda: p.apply(lambda e: op.sort(e, axis), lambda a: np.sort(a, axis), x),
        lambda: p.apply(
            lambda e: getattr(op, name)(e, [axis], keep),
            lambda a: getattr(np, name)(a, axis, keepdims=keep),
            x,
        ),
        lambda: p.apply(lambda *e: op.stack(e, axis), lambda *a: np.stack(a, axis), x, alike),
    ]
    if p.sizes.keys().isdisjoint(tail := shape[-2:]):
        size = math.prod(tail)
        first = pick([n for n in range(1, size + 1) if size % n == 0])
        if p.sizes.keys().isdisjoint([first, size // first]):
            options += [lambda: p.reshape(x, *shape[:-2], first, size // first)] * 2
    if shape[axis] not in p.sizes and shape[axis] % 2 == 0 and shape[axis] // 2 not in p.sizes:
        options += [
            lambda: p.apply(
                lambda *e: op.concat(e, axis), lambda *a: np.concatenate(a, axis), x, alike
            ),
            lambda: p.apply(
                lambda e: op.split(e, 2, axis)[1], lambda a: np.split(a, 2, axis)[1], x
            ),
            lambda: p.apply(lambda e: op.repeat(e, 2, axis), lambda a: a.repeat(2, axis), x),
        ]
    if len(shape) == 2:
        call = p.builder.call_te
        options += [
            lambda: p.apply(
                lambda *e: call(_kernel_product, *e),
                np.matmul,
                x,
                annotated(p, p.weight(last, width)),
            ),
            lambda: p.apply(
                lambda e: call(_kernel_by_position, e), lambda a: a * np.arange(last) + len(a), x
            ),
        ] * 2
    return pick(options)()


EXTENTS = [2, 3, 4, 5, 6, 7, 8, 12]


def annotated(p, x, chance=0.5):
    options = placements(p.mesh.shape, x.array.ndim)
    return (
        p.placed(x, options[p.random.integers(len(options))]) if p.random.random() < chance else x
    )


def random_graph(mesh, seed, steps=8):
    p = Program(mesh, seed, symbolic=[3, 7] if seed % 2 else [])
    values = [annotated(p, p.input(*p.random.choice(EXTENTS, 2 + seed // 2 % 2).tolist()), 1)]
    for _ in range(steps):
        small = [x for x in values if x.array.ndim < 4 and x.array.size < 2000]
        x = small[max(p.random.integers(len(small), size=3))]
        values.append(annotated(p, _step(p, x, values), 0.35))
    return p.finish(values[0], values[len(values) // 2], values[-2], values[-1])
