"""Copying, binding, inlining and tidying keep what a program computes."""

import numpy as np
import pytest

from treadle import Error, relax, tir
from treadle.ir.expr import GlobalVar
from treadle.ir.module import IRModule
from treadle.ir.structural import structural_equal
from treadle.relax import op
from treadle.relax.call_graph import detect_recursion
from treadle.relax.canonical import canonicalize_bindings
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.normalizer import Normalizer
from treadle.relax.substitution import copy_with_new_vars
from treadle.relax.usage import UseDef, all_vars, bindings, defined_sizes, free_vars
from treadle.relax.well_formed import problems
from treadle.script import from_source


def test_a_copy_is_equal_and_shares_nothing(program):
    copy = copy_with_new_vars(program)
    assert structural_equal(copy, program)
    assert problems(IRModule({"a": program, "b": copy})) == []
    assert set(all_vars(copy)).isdisjoint(all_vars(program))


def test_the_canonical_form_has_no_aliases_or_needless_casts(program, assert_same_meaning):
    canonical = canonicalize_bindings(program)
    assert_same_meaning(canonical, program)
    assert not any(isinstance(b.value, relax.Var) for b in bindings(canonical))
    assert len(defined_sizes(canonical)) == 1
    assert canonicalize_bindings(canonical) is canonical


def test_a_cast_that_checks_a_known_size_stays():
    n = tir.Var("n", "int64")
    x, y = relax.Var("x", relax.TensorStructInfo([n])), relax.Var("y", relax.TensorStructInfo([4]))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, y]):
        builder.emit_func_output(builder.match_cast(y, x.struct_info))
    func = builder.get()["main"]
    assert canonicalize_bindings(func) is func


def test_only_used_bindings_and_casts_remain(program, assert_same_meaning):
    swept = remove_all_unused(program)
    assert_same_meaning(swept, program)
    flow = UseDef.of(swept)
    for binding in bindings(swept):
        is_used = flow.users[binding.var] or binding.var in flow.outputs
        assert is_used or isinstance(binding, relax.MatchCast)


def test_an_effect_keeps_its_operands():
    x, builder = relax.Var("x", relax.TensorStructInfo([2])), relax.BlockBuilder()
    with builder.function("main", [x], pure=False):
        builder.emit(op.print(x + x))
        builder.emit(x * x)
        builder.emit_func_output(x)
    kept = remove_all_unused(builder.get()["main"]).body.bindings
    assert [binding.value.op.name for binding in kept] == ["relax.add", "relax.print"]


def test_binding_a_parameter_fixes_its_sizes(program, interpret):
    x, y = np.array([1, 2, 3]), np.array([4, -5, 6])
    bound = program.bind_params({"y": y})
    assert problems(bound) == []
    assert bound.ret_struct_info == relax.TensorStructInfo([3], "int64")
    np.testing.assert_array_equal(interpret(bound, x, True), interpret(program, x, y, True))
    assert program.bind_symbolic_vars({"n": 3}).ret_struct_info == bound.ret_struct_info


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"z": np.zeros(2)}, "no parameter 'z'"),
        ({"x": np.zeros(2, "float32")}, "x must be"),
        ({"x": np.zeros(2, "int64"), "y": np.zeros(3, "int64")}, "y must be"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(values, message):
    info = relax.TensorStructInfo([tir.Var("n", "int64")], "int64")
    params = [relax.Var(name, info) for name in "xy"]
    with pytest.raises(Error, match=message):
        relax.Function(params, params[0]).bind_params(values)


def test_inlining_into_a_dataflow_block(program, interpret):
    builder = relax.BlockBuilder()
    callee = builder.add_func(program, "callee")
    x, y, flag = params = copy_with_new_vars(program).params
    with builder.function("main", params):
        with builder.dataflow():
            inner = builder.emit(x - y)
            result = builder.emit_output(callee(callee(inner, y, flag), x, flag) + inner)
        builder.emit_func_output(result)
    mod = builder.get()
    inlined = mod["main"].inline_functions({"callee": program})
    assert problems(inlined) == []
    args = np.array([1, 2]), np.array([3, -4]), True
    np.testing.assert_array_equal(interpret(inlined, *args), interpret(mod["main"], *args, mod=mod))


def test_recursion_is_found_and_not_inlined():
    signature = relax.FuncStructInfo([], relax.ObjectStructInfo())
    names = {name: GlobalVar(name).set_struct_info(signature) for name in "abc"}
    calls = {"a": "b", "b": "c", "c": "b"}
    mod = IRModule(
        {
            names[name]: Normalizer().normalize(relax.Function([], names[callee](), signature.ret))
            for name, callee in calls.items()
        }
    )
    assert detect_recursion(mod) == [[names["b"], names["c"]]]
    with pytest.raises(Error, match="b calls c calls b"):
        mod["a"].inline_functions({"b": mod["b"], "c": mod["c"]})


def test_a_local_function_that_calls_itself_follows_a_bound_size():
    func = from_source("""
@R.function
def main(x: R.Tensor(["n"], "int64"), again: R.Tensor([], "bool")):
    n = T.int64()
    @R.function
    def loop(y: R.Tensor([n], "int64")) -> R.Tensor([n], "int64"):
        if again:
            result = loop(y)
        else:
            result = x + y
        return result
    return loop(x)
""")
    assert structural_equal(copy_with_new_vars(func), func)
    assert free_vars(func.bind_symbolic_vars({"n": 3})) == []
    with pytest.raises(Error, match="n is an extent, so it cannot be -1"):
        func.bind_symbolic_vars({"n": -1})
