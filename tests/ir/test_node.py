import pickle
import sys

import pytest

import treadle
from treadle import tir
from treadle.ir.module import IRModule
from treadle.ir.serialization import load_json, save_json
from treadle.ir.structural import first_mismatch, structural_equal, structural_hash
from treadle.ir.traversal import rewrite
from treadle.relax.conversion import const
from treadle.relax.expr import Function, Tuple, Var
from treadle.relax.struct_info import TensorStructInfo


def module(scale=2.0):
    n, i = tir.Var("n", "int64"), tir.Var("i", "int64")
    a = tir.decl_buffer([n], "float32", "A")
    kernel = tir.PrimFunc([a], tir.For.over(i, n, tir.BufferStore(a, a[i] * scale, [i])))
    x = Var("x", TensorStructInfo([tir.Var("m", "int64"), 2]))
    return IRModule({"kernel": kernel, "main": Function([x], Tuple([x, const(float("nan"))]))})


def test_a_node_cannot_be_changed():
    with pytest.raises(AttributeError, match="immutable"):
        tir.Var("x", "int32").name = "y"


def test_a_constructor_names_the_field_that_it_refuses():
    with pytest.raises(treadle.Error, match="While: `body` takes Stmt, not int"):
        tir.While(True, 3)


def test_equality_and_hash_ignore_which_objects_the_variables_are():
    assert structural_equal(module(), module())
    assert structural_hash(module()) == structural_hash(module())


def test_a_mismatch_gives_the_path_to_it():
    mismatch = first_mismatch(module(2.0), module(3.0))
    assert (
        str(mismatch.lhs_path) == '<root>.functions[I.GlobalVar("kernel")].body.body.value.b.value'
    )
    assert (mismatch.lhs, mismatch.rhs) == (2.0, 3.0)


def test_two_variables_cannot_pair_with_one():
    x, y, z = (tir.Var(name, "int32") for name in "xyz")
    assert structural_equal(x + y, y + z, map_free_vars=True)
    assert not structural_equal(x + y, z + z, map_free_vars=True)
    assert not structural_equal(x + y, y + z)


@pytest.mark.parametrize(
    "copy", [lambda m: load_json(save_json(m)), lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_saved_module_comes_back_equal(copy):
    assert structural_equal(copy(module()), module())


def test_a_rewrite_that_changes_nothing_gives_the_same_object():
    kernel = module()["kernel"]
    assert rewrite(kernel, lambda node: node) is kernel


def test_a_long_sum_needs_no_stack():
    x, y = tir.Var("x", "int32"), tir.Var("y", "int32")
    total = sum([x] * 5 * sys.getrecursionlimit(), x)
    changed = load_json(save_json(tir.substitute(total, {x: y})))
    assert structural_equal(total, changed, map_free_vars=True)
    assert structural_hash(total, True) == structural_hash(changed, True)


def test_loads_from_two_buffers_of_one_shape_differ():
    a, b = (tir.decl_buffer([4], "int64") for _ in range(2))
    assert not structural_equal(a[0], b[0])
    assert structural_equal(a[0], a[0])
