import pytest

from treadle import relax, tir
from treadle.relax import BindingBlock, DataflowBlock, VarBinding, op
from treadle.relax.normalizer import Normalizer
from treadle.relax.well_formed import problems

INFO = relax.TensorStructInfo([4])
x, y, z = (relax.Var(name, INFO) for name in "xyz")
local = relax.DataflowVar("local", INFO)
unit = relax.Var("unit", relax.TupleStructInfo([]))
sized = relax.Var("sized", relax.TensorStructInfo([tir.Var("k", "int64")]))
integers = relax.Var("integers", relax.TensorStructInfo([4], "int32"))
kernel = relax.Var("kernel", relax.FuncStructInfo([INFO, INFO], unit.struct_info))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([BindingBlock([VarBinding(y, z + x)])], "z is not defined"),
        ([BindingBlock([VarBinding(y, x), VarBinding(y, x)])], "y is defined more than once"),
        ([BindingBlock([VarBinding(local, x)])], "outside a dataflow block"),
        (
            [DataflowBlock([VarBinding(local, x)]), BindingBlock([VarBinding(y, local)])],
            "local is not defined in this dataflow block",
        ),
        ([BindingBlock([VarBinding(sized, x)])], "size k is not defined"),
        ([BindingBlock([VarBinding(integers, x)])], "integers is annotated as"),
        ([BindingBlock([VarBinding(unit, op.print(x))])], "needs `pure=False`"),
        ([DataflowBlock([VarBinding(unit, op.print(x))])], "cannot be inside a dataflow block"),
        ([BindingBlock([VarBinding(y, op.call_tir(kernel, [x, x], INFO))])], "takes 2 arguments"),
        (
            [BindingBlock([VarBinding(integers, op.call_tir(kernel, x, integers.struct_info))])],
            "argument 1 of the kernel",
        ),
    ],
)
def test_each_broken_rule_is_named(blocks, message):
    func = Normalizer().normalize(relax.Function([x, kernel], relax.SeqExpr(blocks, x), INFO))
    [problem] = problems(func)
    assert message in problem


def test_a_nested_call_is_not_in_normal_form():
    func = relax.Function([x], x + x, INFO)
    assert "must be bound to a variable" in problems(func)[0]
    assert problems(Normalizer().normalize(func)) == []
