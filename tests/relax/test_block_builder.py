import numpy as np
import pytest

from treadle import Error, relax, te, tir
from treadle.ir.serialization import load_json, save_json
from treadle.ir.span import Span, source_names
from treadle.ir.structural import structural_equal, structural_hash
from treadle.relax import op
from treadle.relax.dead_bindings import remove_all_unused
from treadle.relax.functor import Mutator, rewrite_bindings
from treadle.relax.well_formed import problems
from treadle.script import from_source


def vector(name, extent=3):
    return relax.Var(name, relax.TensorStructInfo([extent], "int64"))


def build(params, body):
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(body(builder))
    return builder.finalize()


def test_a_deep_expression_is_flattened_and_its_shared_parts_computed_once(interpret):
    x = total = vector("x")
    for _ in range(3000):
        total = total + x
    func = build([x], lambda builder: total * total)["main"]
    assert len(func.body.bindings) == 3001
    assert interpret(func, np.array([1, 2, 3])).tolist() == [(3001 * i) ** 2 for i in (1, 2, 3)]


def test_a_long_function_costs_no_stack():
    def chain(builder):
        last = x
        for _ in range(5000):
            builder.emit(op.negative(last))
            last = builder.emit(last + x)
        return last

    x = vector("x")
    func = remove_all_unused(build([x], chain)["main"])
    assert len(func.body.bindings) == 5000
    assert problems(func) == []


def test_a_size_from_a_cast_does_not_leave_the_function():
    n, m = tir.Var("n", "int64"), tir.Var("m", "int64")
    x, y = vector("x", n), relax.Var("y", relax.TensorStructInfo(dtype="int64", ndim=1))

    def cast_twice(builder):
        return [builder.match_cast(y, vector("", size).struct_info) for size in (n, m)]

    func = build([x, y], cast_twice)["main"]
    assert func.ret_struct_info == relax.TupleStructInfo([x.struct_info, y.struct_info])


def test_equal_kernels_are_added_once_and_take_the_sizes_that_no_shape_tells():
    def doubled(a):
        return te.compute(a.shape, lambda i: a[i] * 2)

    n = tir.Var("n", "int64")
    x, shape = vector("x", n * 2), relax.Var("s", relax.ShapeStructInfo([n]))
    mod = build([x, shape], lambda builder: builder.emit_te(doubled, builder.emit_te(doubled, x)))
    assert sorted(mod.global_var_map) == ["doubled", "main"]
    assert mod["main"].body.bindings[0].value.args[2].values[0] is n
    assert mod["doubled"].params[-1] is not n
    assert problems(mod) == []


def test_a_public_function_gets_its_name_from_a_kernel():
    def main(a):
        return te.compute(a.shape, lambda i: -a[i])

    x = vector("x")
    mod = build([x], lambda builder: builder.emit_te(main, x))
    assert isinstance(mod[mod["main"].body.bindings[0].value.args[0]], tir.PrimFunc)
    assert problems(mod) == []


def test_spans_survive_normalising_and_rewriting():
    x = vector("x")
    named = op.add(op.negative(x), x).replace(span=Span("node_7"))
    func = build([x], lambda builder: named)["main"]
    changed = rewrite_bindings(func, lambda v, _: v.args[1] + v.args[0] if v.args[1:] else v)
    assert changed is not func
    assert source_names(changed.body.bindings[-1].value.span) == ["node_7"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda builder, x: builder.emit_output(x), "inside `with builder.dataflow"),
        (lambda builder, x: builder.emit(object()), "expected a Relax expression"),
        (lambda builder, x: builder.emit(relax.Var("y") + x), "y is used, but has no struct info"),
        (lambda builder, x: builder.emit(x[0]), "only a tuple"),
        (lambda builder, x: builder.match_cast(x, vector("", 4).struct_info), "can be cast"),
        (lambda builder, x: None, "has no result"),
    ],
)
def test_misuse_is_reported_and_leaves_the_builder_usable(misuse, message):
    builder, x = relax.BlockBuilder(), vector("x")
    with pytest.raises(Error, match=message), builder.function("bad", [x]):
        misuse(builder, x)
    with builder.function("good", [x]):
        builder.emit_func_output(x + x)
    assert list(builder.get().global_var_map) == ["good"]


def test_a_mutator_that_changes_nothing_returns_its_input(program):
    assert problems(program) == []
    assert Mutator().visit_function(program) is program


def test_json_keeps_a_program(program, assert_same_meaning):
    loaded = load_json(save_json(program))
    assert structural_equal(loaded, program)
    assert structural_hash(loaded) == structural_hash(program)
    assert_same_meaning(loaded, program)


def test_printing_and_parsing_keeps_a_program(program):
    parsed = from_source(program.script())
    assert structural_equal(parsed, program)
    assert structural_hash(parsed) == structural_hash(program)
