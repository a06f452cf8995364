import itertools
import random

import pytest

from treadle import Error, relax, tir
from treadle.ir.module import VDevice
from treadle.ir.serialization import load_json, save_json
from treadle.ir.structural import structural_equal, structural_hash
from treadle.relax.distributed import DeviceMesh, DTensorStructInfo, Placement
from treadle.relax.sizes import erase_to_well_defined, needed_sizes
from treadle.relax.subtyping import (
    FAIL_L0,
    base_check,
    call_result,
    is_base_of,
    lowest_common_ancestor,
)

n, m = tir.Var("n", "int64"), tir.Var("m", "int64")
MESH = DeviceMesh([2], tir.Range(0, 2))


def random_info(rng, depth=2):
    extents = [rng.choice([2, 3, n, m, n + 1]) for _ in range(rng.randrange(3))]
    known = rng.choice([{}, {"ndim": len(extents)}, None, None])
    match rng.randrange(9 if depth else 6):
        case 0:
            return relax.ObjectStructInfo()
        case 1:
            return relax.PrimStructInfo("int64", rng.choice([None, n, 2]))
        case 2:
            return relax.ShapeStructInfo(**({"values": extents} if known is None else known))
        case 3 if extents:
            spread = rng.choice(["R", "S[0]"])
            return DTensorStructInfo(relax.TensorStructInfo(extents), MESH, spread)
        case 6 | 7:
            fields = [random_info(rng, depth - 1) for _ in range(rng.randrange(3))]
            return relax.TupleStructInfo(fields)
        case 8:
            result, purity = random_info(rng, 0), rng.random() < 0.5
            if rng.random() < 0.3:
                return relax.FuncStructInfo.opaque_func(ret=result, purity=purity)
            return relax.FuncStructInfo([random_info(rng, 0)], result, purity)
    return relax.TensorStructInfo(
        dtype=rng.choice(["float32", "float32", "int32", None]),
        vdevice=rng.choice([None, None, VDevice("llvm")]),
        **({"shape": extents} if known is None else known),
    )


@pytest.fixture(scope="module")
def infos():
    rng = random.Random(0)
    return [random_info(rng) for _ in range(120)]


def test_the_base_check_is_reflexive_and_transitive(infos):
    derived = [{j for j, b in enumerate(infos) if is_base_of(a, b)} for a in infos]
    assert sum(map(len, derived)) > 5 * len(infos)
    for i, below in enumerate(derived):
        assert is_base_of(infos[i], infos[i].map_children(lambda part: part.replace(span=None)))
        assert all(derived[j] <= below for j in below)


def test_the_common_ancestor_is_commutative_and_a_base_of_both(infos):
    for a, b in itertools.combinations(infos, 2):
        ancestor = lowest_common_ancestor(a, b)
        assert ancestor == lowest_common_ancestor(b, a)
        assert is_base_of(ancestor, a)
        assert is_base_of(ancestor, b)


def test_disjoint_struct_info_has_no_value_in_common(infos):
    tensors = [info for info in infos if isinstance(info, relax.TensorStructInfo)]
    for a, b in itertools.permutations(tensors, 2):
        if base_check(a, b) is FAIL_L0:
            assert not any(is_base_of(a, c) and is_base_of(b, c) for c in tensors)


def test_erasure_gives_a_base_without_the_sizes(infos):
    for info in infos:
        erased = erase_to_well_defined(info, {n: n})
        assert is_base_of(erased, info)
        if "Callable" not in str(info):
            assert all(size is n for size in needed_sizes(erased))


def test_json_keeps_struct_info(infos):
    for info in infos:
        loaded = load_json(save_json(info))
        assert structural_equal(loaded, info, map_free_vars=True)
        assert structural_hash(loaded, True) == structural_hash(info, True)


def test_a_call_gives_the_signature_its_sizes():
    signature = relax.FuncStructInfo(
        [relax.TensorStructInfo([n, m])], relax.TensorStructInfo([n * m + 1])
    )
    callee = relax.Var("f", signature)

    def result(info):
        return call_result(signature, callee(relax.Var("x", info)))

    assert result(relax.TensorStructInfo([3, 4])) == relax.TensorStructInfo([13])
    assert result(relax.TensorStructInfo(ndim=2)) == relax.TensorStructInfo(ndim=1)
    with pytest.raises(Error, match="argument 0 of f"):
        result(relax.TensorStructInfo([3, 4], "int32"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DeviceMesh([2, 2], [0, 1, 2]), "has 4 devices, not 3"),
        (lambda: DeviceMesh([2], [1, 1]), "one place"),
        (lambda: Placement.from_text("S[0], X"), "a list of"),
        (lambda: DTensorStructInfo(relax.TensorStructInfo([4]), MESH, "R, R"), "each axis"),
        (lambda: DTensorStructInfo(relax.TensorStructInfo([4]), MESH, "S[1]"), "no axis 1"),
    ],
)
def test_a_bad_distribution_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
