"""The default schedules keep the meaning of any blocks that a user writes.

The programs resemble what the rules look for, but update in place, write in part, start sums from
other values, and share buffers between stages. Their numbers are small and whole, so exact.
"""

import random

import numpy as np
import pytest

import tvm
from tvm import te, tir

NAMES = "A", "B", "C", "D", "S", "U"


def stage(rng, number, size, readable):
    """A block over two or three axes, and the name of the buffer that it writes."""
    is_sum = rng.random() < 0.55
    extents = [rng.choice([size] * 6 + [f"{size} - 1", f"{size} // 2", "1"]) for _ in "ijk"]
    axes = ["vi", "vj", "vk"][: 2 + is_sum]
    target = rng.choice(["C", "D", "S", "U"])
    is_whole = rng.random() < 0.6 or target not in readable
    if is_whole:
        extents[:2] = size, size
    unusual = [f"{size} - 1 - vi, vj", "vj, vi"] + ["vi, 0", "vi // 2, vj"] * (not is_whole)
    written = f"{target}[{rng.choice(['vi, vj'] * 6 + unusual[: 2 if is_sum else 4])}]"

    def load(usual):
        odd = [*axes, "0", f"{size} - 1 - vj", f"(vi + {axes[-1]}) % {size}", "vj // 2"]
        place = usual if rng.random() < 0.75 else f"{rng.choice(odd)}, {rng.choice(odd)}"
        return f"{rng.choice([b for b in readable if b != target or not is_sum])}[{place}]"

    lines = [f'{", ".join(axes)} = T.axis.remap("{"SSR"[: len(axes)]}", [{", ".join(axes)}])']
    lines[0] = lines[0].replace("[vi, vj", "[i, j").replace("vk])", "k])")
    if not is_whole and rng.random() < 0.3:
        lines.append(f"T.where({rng.choice(['j <= i', 'i % 2 == 0', 'j < 5'])})")
    if is_sum:
        left, right = load("vi, vk"), load(rng.choice(["vk, vj", "vj, vk"]))
        term = rng.choice([f"{left} * {right}"] * 4 + [left, f"{left} - {right}"])
        if target not in readable or rng.random() < 0.7:
            lines += [
                "with T.init():",
                f"    {written} = {rng.choice(['0', '0', '3', 'A[vi, vj]'])}",
            ]
        forms = [f"{written} + {term}"] * 4 + [f"T.max({written}, {term})", f"{written} - {term}"]
        lines.append(f"{written} = {rng.choice(forms)}")
    else:
        a, b = load("vi, vj"), load(rng.choice(["vi, vj", "0, vj", "vi, 0"]))
        forms = [a, f"{a} + {b}", f"T.max({a}, 0) - {b}", f"T.if_then_else(vj < vi, {a}, {b})"]
        lines.append(f"{written} = {rng.choice(forms)}")
    loops = list(zip("ijk", extents, strict=True))[: len(axes)]
    if rng.random() < 0.2:
        rng.shuffle(loops)
    variables, counts = (", ".join(column) for column in zip(*loops, strict=True))
    head = [f"for {variables} in T.grid({counts}):", f'    with T.block("b{number}"):']
    return head + [f"        {line}" for line in lines], target


def program(rng, size, dtype):
    lines = ["n = T.int64()"] * (size == "n")
    lines += [f'{b} = T.match_buffer({b.lower()}, ({size}, {size}), "{dtype}")' for b in NAMES[:4]]
    lines += [f'{b} = T.alloc_buffer(({size}, {size}), "{dtype}")' for b in NAMES[4:]]
    readable = ["A", "B", *rng.sample(["C", "D"], rng.randint(0, 2))]
    for number in range(rng.randint(1, 3)):
        nest, target = stage(rng, number, size, readable)
        lines += nest
        readable += [target] * 2
    if target in "SU":
        lines += [f"for i, j in T.grid({size}, {size}):", '    with T.block("out"):']
        lines += ['        vi, vj = T.axis.remap("SS", [i, j])']
        lines += [f"        D[vi, vj] = {target}[vi, vj] + 1"]
    header = "@T.prim_func\ndef main(a: T.handle, b: T.handle, c: T.handle, d: T.handle):"
    return "\n    ".join([header, 'T.func_attr({"tir.noalias": True})', *lines])


def check(seed, target="llvm"):
    rng = random.Random(seed)
    extent, dtype = rng.choice([7, 16, 33, 70]), rng.choice(["float32"] * 3 + ["float64", "int32"])
    text = program(rng, rng.choice([str(extent)] * 3 + ["n"]), dtype)
    func = tvm.script.from_source(text)
    compare(func, [(extent, extent)] * 4, dtype, seed, target)


def compare(func, shapes, dtype, seed, target):
    numbers = np.random.default_rng(seed)
    expected = [numbers.integers(-1, 2, shape).astype(dtype) for shape in shapes]
    actual = [array.copy() for array in expected]
    with tvm.transform.PassContext(0):
        tvm.compile(func)(*expected)
    with tvm.transform.PassContext(config={"tir.instrument_bound_checkers": seed % 2 == 1}):
        tvm.compile(func, target)(*actual)
    for ours, plain in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5 * abs(plain).max(), err_msg=str(func))


def derived(rng, tensors, sizes):
    """A tensor over some named axes, which reads others through windows and sums the rest."""
    sources = [tensors[-1], *rng.sample(tensors, rng.randint(0, 1))]
    names = list(dict.fromkeys(name for _, axes in sources for name in axes))
    summed = rng.sample(names, min(rng.choice([0, 0, 1, 1, 2]), len(names) - 1))
    kept = [name for name in names if name not in summed]
    if rng.random() < 0.2:
        rng.shuffle(kept)
    over = {name: te.reduce_axis((0, sizes[name]), f"r{name}") for name in summed}
    slides = rng.choice(kept) if rng.random() < 0.3 else None
    taps = [te.reduce_axis((0, rng.randint(2, 3)), "tap")] * bool(slides and rng.random() < 0.6)
    combine = rng.choice([tir.multiply, tir.multiply, tir.subtract, te.max])
    reducer, stride = rng.choice([te.sum, te.sum, te.max]), rng.choice([1, 1, 2])

    def load(tensor, axes, at):
        if slides not in axes or tensor is not sources[0][0]:
            return tensor(*(at[name] for name in axes))
        moved = at[slides] * stride + sum(taps) - 1
        value = tensor(*(moved if name == slides else at[name] for name in axes))
        return tir.if_then_else(tir.all(moved >= 0, moved < sizes[slides]), value, 0.0)

    def element(*position):
        at = over | dict(zip(kept, position, strict=True))
        first, *others = (load(tensor, axes, at) for tensor, axes in sources)
        value = combine(first, others[0] if others else -1.0)
        return reducer(value, [*over.values(), *taps]) if over or taps else value

    return te.compute([sizes[name] for name in kept], element), kept


def check_chain(seed, target="llvm"):
    rng = random.Random(seed)
    extents = {name: rng.choice([1, 3, 8, 17, 32, 50]) for name in "abcd"}
    sizes = extents | {name: te.size_var(name) for name in rng.sample("abcd", rng.randint(0, 1))}
    named = [sorted(rng.sample("abcd", rng.randint(1, 3))) for _ in range(3)]
    tensors = [(te.placeholder([sizes[name] for name in axes]), axes) for axes in named]
    for _ in range(rng.randint(2, 5)):
        tensors.append(derived(rng, tensors, sizes))
    params = [*tensors[:3], *(t for t in tensors[3:-1] if rng.random() < 0.2), tensors[-1]]
    func = te.create_prim_func([tensor for tensor, _ in params])
    compare(func, [[extents[name] for name in axes] for _, axes in params], "float32", seed, target)


@pytest.mark.parametrize("seed", [*range(20), 69, 255])
def test_random_blocks(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(15))
def test_random_tensor_expressions(seed):
    check_chain(seed)


@pytest.mark.parametrize("seed", [*range(20, 26), 155])
def test_random_kernels_on_a_gpu(seed, gpu):
    check(seed, gpu.type)
    check_chain(seed, gpu.type)
