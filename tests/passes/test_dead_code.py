import pytest

from treadle import Error, relax
from treadle.ir.transform import ApplyPassToFunction
from treadle.passes import DeadCodeElimination
from treadle.relax import op
from treadle.te import topi


@pytest.fixture
def mod():
    builder = relax.BlockBuilder()
    x, y = (relax.Var(name, relax.TensorStructInfo([2])) for name in "xy")
    with builder.function("spare", [y], private=True):
        builder.emit_func_output(builder.emit_te(topi.sqrt, y))
    with builder.function("main", [x], pure=False):
        builder.emit_te(topi.exp, x)
        builder.emit(op.print(builder.emit_te(topi.tanh, x)))
        builder.emit_func_output(x)
    return builder.finalize()


def test_what_a_side_effect_needs_is_kept(graph, mod):
    swept = DeadCodeElimination()(mod)
    assert graph.steps(swept) == ["tanh", "print"]
    assert swept.global_var_map.keys() == {"main", "tanh"}
    assert len(mod.functions) == 5


def test_entry_functions(mod):
    swept = DeadCodeElimination(["spare"])(mod)
    assert swept.global_var_map.keys() == {"main", "tanh", "spare", "sqrt"}
    with pytest.raises(Error, match="no function 'absent'"):
        DeadCodeElimination(["absent"])(mod)


def test_a_part_of_a_module_loses_no_function(graph, mod):
    swept = ApplyPassToFunction(DeadCodeElimination(), "main|spare")(mod)
    assert graph.steps(swept) == ["tanh", "print"]
    assert swept.global_var_map == mod.global_var_map
    assert "global_symbol" not in swept["spare"].attrs
    with pytest.raises(Error, match="no function matches 'mai'"):
        ApplyPassToFunction(DeadCodeElimination(), "mai", True)(mod)
