"""The default schedules keep the meaning of any blocks that a user writes.

The programs resemble what the rules look for, but update in place, write in part, start sums from
other values, and share buffers between stages. Their numbers are small and whole, so exact.
"""

import random

import numpy as np
import pytest

import tvm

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


def check(seed):
    rng = random.Random(seed)
    extent, dtype = rng.choice([7, 16, 33, 70]), rng.choice(["float32"] * 3 + ["float64", "int32"])
    text = program(rng, rng.choice([str(extent)] * 3 + ["n"]), dtype)
    func = tvm.script.from_source(text)
    expected = np.random.default_rng(seed).integers(-1, 2, (4, extent, extent)).astype(dtype)
    actual = expected.copy()
    with tvm.transform.PassContext(0):
        tvm.compile(func)(*expected)
    with tvm.transform.PassContext(config={"tir.instrument_bound_checkers": seed % 2 == 1}):
        tvm.compile(func)(*actual)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max(), err_msg=text)


@pytest.mark.parametrize("seed", [*range(20), 69, 255])
def test_random_blocks(seed):
    check(seed)
