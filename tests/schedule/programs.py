"""Programs to schedule, and a check that a schedule has kept their results."""

import numpy as np

from treadle import te, tir
from treadle.arith.evaluation import evaluate
from treadle.driver.build import build
from treadle.ir.transform import PassContext
from treadle.runtime.machine import VirtualMachine


def checking(func, opt_level=0):
    """Native code that checks each access, and whose scratch memory starts as NaN."""
    with PassContext(opt_level, config={"tir.instrument_bound_checkers": True}):
        return VirtualMachine(build(func.with_attr("tir.is_scheduled", True)))["main"]


class Program:
    """A function of tensors, whose last are outputs, with the same computation in NumPy."""

    def __init__(self, tensors, reference):
        self.func = te.create_prim_func(tensors, "int64")
        self.reference = reference
        self.shapes = [self.func.buffer_map[param].shape for param in self.func.params]
        self.sizes = {v.name: v for shape in self.shapes for v in tir.variables(*shape)}

    def check(self, sch, *cases):
        """Compile the scheduled function in checking mode, and compare it with NumPy."""
        self.compare(checking(sch.mod["main"]), *cases)

    def compare(self, run, *cases):
        """Call `run` with each dict of sizes. Its outputs start as NaN."""
        rng = np.random.default_rng(0)
        for case in cases or [{}]:
            values = {var: case[name] for name, var in self.sizes.items()}
            shapes = [[int(evaluate(size, values)) for size in shape] for shape in self.shapes]
            count = self.reference.__code__.co_argcount
            inputs = [rng.standard_normal(shape, np.float32) for shape in shapes[:count]]
            outputs = [np.full(shape, np.nan, np.float32) for shape in shapes[count:]]
            run(*inputs, *outputs)
            expected = self.reference(*(x.astype(np.float64) for x in inputs))
            for got, want in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-4, equal_nan=False)


def extents(*sizes):
    """Each program takes its extents as numbers, or as names of symbolic sizes."""
    return [tir.SizeVar(s, "int64") if isinstance(s, str) else tir.index(s) for s in sizes]


def dense(*sizes):
    b, s, k, n = extents(*sizes)
    x, w = te.placeholder((b, s, k), name="X"), te.placeholder((k, n), name="W")
    bias, r = te.placeholder((n,), name="bias"), te.reduce_axis((0, k), "r")
    c = te.compute((b, s, n), lambda i, j, o: te.sum(x[i, j, r] * w[r, o], r), "C")
    out = te.compute((b, s, n), lambda i, j, o: tir.op.maximum(c[i, j, o] + bias[o], 0), "Out")
    return Program([x, w, bias, out], lambda x, w, bias: [np.maximum(x @ w + bias, 0)])


def matmul(*sizes):
    m, k, n = extents(*sizes)
    a, b = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), "r")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), "C")
    return Program([a, b, c], lambda a, b: [a @ b])


def convolution(*sizes):
    """3×3, padded by one, channels last."""
    n, h, w, c, f = extents(*sizes)
    x, k = te.placeholder((n, h, w, c), name="X"), te.placeholder((3, 3, c, f), name="K")

    def padded(b, y, z, i):
        inside = tir.op.all(y >= 1, y < h + 1, z >= 1, z < w + 1)
        return tir.op.if_then_else(inside, x[b, y - 1, z - 1, i], 0.0)

    pad = te.compute((n, h + 2, w + 2, c), padded, "Pad")
    p, q, r = (te.reduce_axis((0, e), "r") for e in (*extents(3, 3), c))
    conv = te.compute(
        (n, h, w, f),
        lambda b, y, z, o: te.sum(pad[b, y + p, z + q, r] * k[p, q, r, o], [p, q, r]),
        "C",
    )
    out = te.compute((n, h, w, f), lambda *i: conv[i] * 2.0, "Out")

    def reference(x, k):
        pad = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(pad, (3, 3), (1, 2))
        return [2 * np.einsum("nhwcpq,pqcf->nhwf", windows, k)]

    return Program([x, k, out], reference)


def attention(*sizes):
    b, s, d = extents(*sizes)
    q, k, v = (te.placeholder((b, s, d), name=name) for name in "QKV")
    r, t, u, z = (te.reduce_axis((0, e), "r") for e in (d, s, s, s))
    score = te.compute((b, s, s), lambda n, i, j: te.sum(q[n, i, r] * k[n, j, r], r), "Score")
    peak = te.compute((b, s), lambda n, i: te.max(score[n, i, t], t), "Max")
    exp = te.compute((b, s, s), lambda n, i, j: tir.math.exp(score[n, i, j] - peak[n, i]), "Exp")
    total = te.compute((b, s), lambda n, i: te.sum(exp[n, i, u], u), "Sum")
    mix = te.compute((b, s, d), lambda n, i, j: te.sum(exp[n, i, z] * v[n, z, j], z), "Mix")
    out = te.compute((b, s, d), lambda n, i, j: mix[n, i, j] / total[n, i], "Out")

    def reference(q, k, v):
        exp = np.exp(q @ k.swapaxes(1, 2))
        return [exp / exp.sum(-1, keepdims=True) @ v]

    return Program([q, k, v, out], reference)


def softmax(*sizes):
    m, n = extents(*sizes)
    x = te.placeholder((m, n), name="X")
    r, t = (te.reduce_axis((0, n), "r") for _ in range(2))
    peak = te.compute((m,), lambda i: te.max(x[i, r], r), "Max")
    exp = te.compute((m, n), lambda i, j: tir.math.exp(x[i, j] - peak[i]), "Exp")
    total = te.compute((m,), lambda i: te.sum(exp[i, t], t), "Sum")
    out = te.compute((m, n), lambda i, j: exp[i, j] / total[i], "Out")
    return Program([x, out], lambda x: [np.exp(x) / np.exp(x).sum(1, keepdims=True)])


def chain(*sizes):
    """Elementwise blocks: a transpose, a flip, a stencil, and two outputs."""
    m, n = extents(*sizes)
    x = te.placeholder((m, n), name="X")
    a = te.compute((n, m), lambda i, j: x[j, i] + 1.0, "A")
    b = te.compute((n, m), lambda i, j: a[n - 1 - i, j] * 2.0, "B")
    c = te.compute((n, m), lambda i, j: b[i, j] - b[i, tir.op.minimum(j + 1, m - 1)], "C")
    d = te.compute((n, m), lambda i, j: c[i, j] * 3.0, "D")
    e = te.compute((m, n), lambda i, j: d[j, i] + x[i, j], "E")

    def reference(x):
        b = (x.T + 1)[::-1] * 2
        d = 3 * (b - np.concatenate([b[:, 1:], b[:, -1:]], 1))
        return [d, d.T + x]

    return Program([x, d, e], reference)


def totals(*sizes):
    """Sums of squares over two axes, then the sum of those."""
    m, n, k = extents(*sizes)
    x = te.placeholder((m, n, k), name="X")
    p, q, r = (te.reduce_axis((0, e), "r") for e in (m, k, n))
    square = te.compute((m, n, k), lambda *i: x[i] * x[i], "Square")
    part = te.compute((n,), lambda j: te.sum(square[p, j, q], [p, q]), "Part")
    out = te.compute((), lambda: te.sum(part[r], r), "Out")
    return Program([x, out], lambda x: [(x * x).sum()])


def affine(*sizes):
    """A product with a transposed operand, plus a bias."""
    m, k, n = extents(*sizes)
    a, b = te.placeholder((m, k), name="A"), te.placeholder((n, k), name="B")
    bias, r = te.placeholder((n,), name="bias"), te.reduce_axis((0, k), "r")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[j, r], r), "C")
    out = te.compute((m, n), lambda i, j: c[i, j] + bias[j], "Out")
    return Program([a, b, bias, out], lambda a, b, bias: [a @ b.T + bias])


def pooling(*sizes):
    """A maximum over 3×2 windows, a sum over 3×3 windows two rows apart, and each row twice."""
    h, w = extents(*sizes)
    x = te.placeholder((h * 2 + 3, w + 3), name="X")
    p, q, r, s = (te.reduce_axis((0, e), "r") for e in extents(3, 2, 3, 3))
    peak = te.compute((h * 2 + 1, w + 2), lambda i, j: te.max(x[i + p, j + q], [p, q]), "Max")
    total = te.compute((h, w), lambda i, j: te.sum(peak[i * 2 + r, j + s], [r, s]), "Sum")
    out = te.compute((h * 2, w), lambda i, j: total[i // 2, j] - 1.0, "Out")
    like = te.placeholder((h, w), name="Like")  # it tells the function its sizes

    def reference(like, x):
        windows = np.lib.stride_tricks.sliding_window_view
        peak = windows(x, (3, 2)).max((2, 3))
        return [windows(peak, (3, 3))[::2].sum((2, 3)).repeat(2, 0) - 1]

    return Program([like, x, out], reference)
