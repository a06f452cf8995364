"""Affine maps and index maps, against enumeration."""

import math
import random

import numpy as np
import pytest

import treadle
from treadle import tir
from treadle.arith import AffineMap, Facts
from treadle.arith.evaluation import evaluate
from treadle.tir import IndexMap, Range, op


def loops(*extents):
    return {tir.Var(f"v{i}", "int64"): Range(tir.index(e)) for i, e in enumerate(extents)}


def grid(domains):
    points = np.indices([int(r.extent) for r in domains.values()]).reshape(len(domains), -1)
    return dict(zip(domains, points, strict=True))


def table(exprs, values):
    size = len(next(iter(values.values())))
    return np.stack([np.broadcast_to(evaluate(e, values), size) for e in exprs], axis=1)


def scheduled(rng):
    """Block bindings after random splits, fusions and reorderings, with their loops and guard."""
    box = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
    domains = loops(*box)
    indices, guard = list(domains), tir.const(True)
    for _ in range(rng.randint(1, 3)):
        if len(domains) > 1 and rng.random() < 0.5:
            a, b = rng.sample(list(domains), 2)
            outer, inner = domains.pop(a).extent, domains.pop(b).extent
            [fused] = fresh = loops(outer * inner)
            change = {a: fused // inner, b: fused % inner}
        else:
            var, factor = rng.choice(list(domains)), rng.randint(2, 4)
            extent = int(domains.pop(var).extent)
            high, low = fresh = loops(-(-extent // factor), factor)
            change = {var: high * factor + low}
            guard = op.all(guard, var < extent) if extent % factor else guard
        domains |= fresh
        *indices, guard = (tir.substitute(e, change) for e in [*indices, guard])
    return indices, domains, guard, [Range(tir.index(e)) for e in box]


def test_what_scheduling_makes_is_bijective():
    rng = random.Random(0)
    cases = [scheduled(rng) for _ in range(300)]
    proved = [AffineMap(*case[:3]).is_bijective(case[3]) for case in cases]
    assert sum(proved) >= 0.9 * len(cases)


def test_no_answer_is_wrong():
    rng = random.Random(1)
    injective = 0
    for _ in range(500):
        indices, domains, guard, box = scheduled(rng)
        at, other = rng.randrange(len(indices)), rng.choice([*domains, *indices])
        small = rng.choice([-3, -2, -1, 1, 2, 3])
        old = indices[at]
        indices[at] = rng.choice([old, old + other * small, old * small + other, old % small + 1])
        guard = rng.choice([guard, guard, tir.const(True), op.all(guard, other >= 1)])
        solved, values = AffineMap(indices, domains, guard), grid(domains)
        live = table([guard], values)[:, 0] != 0
        image = table(indices, values)[live]
        outputs = list(loops(*[1] * len(indices)))
        for var, value in solved.inverse(outputs).items():
            back = table([value], dict(zip(outputs, image.T, strict=True)))[:, 0]
            np.testing.assert_array_equal(back, values[var][live])
        if solved.is_injective:
            injective += 1
            wanted = grid(dict(zip(outputs, box, strict=True)))
            hit = table([op.all(*solved.conditions(outputs, box))], wanted)[:, 0]
            points = set(map(tuple, image))
            assert list(hit) == [tuple(point) in points for point in table(outputs, wanted)]
            if solved.is_bijective(box):
                assert all(hit)
                assert len(image) == math.prod(int(side.extent) for side in box)
    assert injective > 150


def test_a_predicate_keeps_a_tile_from_the_next():
    tile, outer, inner = domains = loops(5, 3, 8)
    offset = outer * 8 + inner
    assert AffineMap([tile * 4 + offset], domains, offset < 4).is_injective
    assert not AffineMap([tile * 4 + offset], domains, offset < 5).is_injective


def test_symbolic_extents():
    batch, length = tir.SizeVar("B", "int64"), tir.SizeVar("S", "int64")
    b, s, n = domains = loops(batch, length, 8)
    assert AffineMap([b * length + s, n], domains).is_bijective([Range(batch * length), Range(8)])
    assert not AffineMap([b * batch + s, n], domains).is_injective
    assert AffineMap([b + s, n], domains).determines(n)

    box = [Range(batch), Range(length)]
    [f] = domains = loops(batch * length)
    assert AffineMap([f // length, f % length], domains).is_bijective(box)

    outer, inner = domains = loops((batch * length + 5) // 6, 6)
    row = outer * 6 + inner
    guard = row < batch * length
    assert AffineMap([row], domains, guard).is_bijective([Range(batch * length)])
    assert AffineMap([row // length, row % length], domains, guard).is_bijective(box)
    assert not AffineMap([row], domains).is_bijective([Range(batch * length)])


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (lambda i: [i // 4, i % 4], [14]),
        (lambda i: [i // 4, i % 4], [3]),
        (lambda i: [(i + 5) // 32, (i + 5) // 4 % 8, (i + 5) % 4], [100]),
        (lambda i, j: [j // 3, i * 3 + j % 3], [4, 7]),
        (lambda i, j: [i + j, j], [3, 4]),
        (lambda i, j: [4 - i, 2 * j], [5, 3]),
    ],
)
def test_an_index_map_is_inverted_outside_its_padding(layout, shape):
    index_map = IndexMap.from_func(layout)
    source = np.arange(1, math.prod(shape) + 1).reshape(shape)
    moved = index_map.map_tensor(source).numpy()
    inverse, padding = index_map.non_surjective_inverse(shape)
    places = dict(zip(inverse.initial_indices, np.indices(moved.shape), strict=True))
    np.testing.assert_array_equal(evaluate(padding, places), moved == 0)
    back = tuple(evaluate(index, places)[moved != 0] for index in inverse.final_indices)
    np.testing.assert_array_equal(source[back], moved[moved != 0])


def test_an_index_map_takes_the_type_of_its_indices_and_keeps_symbolic_sizes():
    n = tir.Var("n", "int32")
    index_map, separators = IndexMap.from_func_with_separators(
        lambda *i: [i[0] // 4, IndexMap.AXIS_SEPARATOR, i[0] % 4], ndim=1
    )
    tiles, lanes = index_map.map_shape([n])
    assert separators == [1]
    assert tiles.dtype == lanes.dtype == "int32"
    assert Facts().equal(tiles, (n + 3) // 4)


def test_a_map_without_an_inverse_is_refused():
    with pytest.raises(treadle.Error, match="one-to-one"):
        IndexMap.from_func(lambda i: [i // 2]).inverse([8])
    with pytest.raises(treadle.Error, match="padding"):
        IndexMap.from_func(lambda i: [i // 4, i % 4]).inverse([7])
    with pytest.raises(treadle.Error, match="takes 1 indices, not 2"):
        IndexMap.from_func(lambda i: [i]).map_indices([0, 0])
