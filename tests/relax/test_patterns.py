import numpy as np
import pytest

from treadle import Error, relax, tir
from treadle.ir.module import IRModule
from treadle.relax import op
from treadle.relax.dpl.graph import PatternContext
from treadle.relax.dpl.rewriting import PatternMatchingRewriter, rewrite_bindings, rewrite_call
from treadle.relax.dpl.shorthand import is_const, is_op, wildcard
from treadle.relax.normalizer import Normalizer


def function(count, body, shape=None):
    info = relax.TensorStructInfo(shape or [tir.Var("n", "int64")], "int64")
    params, builder = [relax.Var(f"x{i}", info) for i in range(count)], relax.BlockBuilder()
    with builder.function("f", params, private=True):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()["f"]


def rewriter(count, pattern, replacement, shape=None):
    functions = {"pattern": pattern, "replacement": replacement}
    mod = IRModule({name: function(count, body, shape) for name, body in functions.items()})
    return PatternMatchingRewriter.from_module(mod)


def operators(func):
    return [b.value.op.name[6:] for b in func.body.bindings if isinstance(b.value, relax.Call)]


def test_only_commutative_operators_match_in_either_order():
    x, one = relax.Var("x", relax.TensorStructInfo([2])), relax.const(1.0)
    assert (wildcard() + is_const()).match(op.add(one, x))
    assert not (wildcard() - is_const()).match(op.subtract(one, x))


def test_a_size_in_a_pattern_stands_for_one_extent():
    square = wildcard().has_struct_info(relax.TensorStructInfo([tir.Var("k", "int64")] * 2))
    assert square.match(relax.Var("x", relax.TensorStructInfo([3, 3])))
    assert not square.match(relax.Var("x", relax.TensorStructInfo([3, 4])))


def test_rewriting_by_identities_keeps_the_meaning(program, assert_same_meaning):
    a, b = wildcard(), wildcard()
    no_difference = PatternMatchingRewriter.from_pattern(a - b, lambda _, at: at[a] + -at[b])
    rules = no_difference | rewriter(2, lambda x, y: -(x + y), lambda x, y: -x + -y)
    rules |= rewriter(1, lambda x: op.negative(-x), lambda x: x)
    rewritten = rules(program)
    assert_same_meaning(rewritten, program)
    assert "subtract" not in rewritten.script()


def test_a_pattern_function_matches_only_its_own_attributes():
    rule = rewriter(1, lambda x: op.flip(x, 0), lambda x: -x, [2, 2])
    assert operators(rule(function(1, lambda x: op.flip(x, 0), [2, 2]))) == ["negative"]
    assert operators(rule(function(1, lambda x: op.flip(x, 1), [2, 2]))) == ["flip"]


def test_a_tuple_pattern_matches_separate_variables(interpret):
    rule = rewriter(2, lambda x, y: (x + y, x - y), lambda x, y: (x + y, x + -y))
    rewritten = rule(function(2, lambda x, y: (x + y) * (x - y)))
    assert "subtract" not in operators(rewritten)
    assert interpret(rewritten, np.array([5]), np.array([3])).tolist() == [16]


@pytest.mark.parametrize(
    "effect",
    [
        op.print,
        lambda x: op.call_inplace_packed("f", x, inplace_indices=0, sinfo_args=x.struct_info),
    ],
)
def test_no_match_spans_an_effect(effect):
    x = relax.Var("x", relax.TensorStructInfo([2], "int64"))
    y, z = relax.Var("y"), relax.Var("z")
    steps = [(y, -x), (relax.Var("_"), effect(x)), (z, -y)]
    block = relax.BindingBlock([relax.VarBinding(*step) for step in steps])
    func = Normalizer().normalize(relax.Function([x], relax.SeqExpr([block], z), x.struct_info))
    assert rewriter(1, lambda x: op.negative(-x), lambda x: x)(func) is func


def test_endless_rewriting_is_reported():
    a = wildcard()
    with pytest.raises(Error, match="does not end"):
        rewrite_call(
            is_op("relax.negative")(a), lambda _, at: -(at[a] + at[a]), function(1, op.negative)
        )


def test_a_graph_pattern_finds_siblings(interpret):
    with PatternContext() as ctx:
        x, a, b = wildcard(), wildcard(), wildcard()
        first, second = x * a, x * b
        total = first + second

    def factored(at, values):
        return {at[total]: at[x] * (at[a] + at[b])}

    rewritten = rewrite_bindings(ctx, factored, function(3, lambda x, a, b: x * a + x * b))
    assert operators(rewritten) == ["add", "multiply"]
    assert interpret(rewritten, *np.array([[2], [3], [4]])).tolist() == [14]
    assert ctx.match_dfb(function(3, lambda x, a, b: x * a + a * b).body.blocks[0]) is None
