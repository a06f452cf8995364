from treadle import relax
from treadle.relax import op
from treadle.relax.usage import bound_vars, uses
from treadle.relax.visitors import PyExprMutator, PyExprVisitor


def test_a_visitor_sees_every_definition_and_use(program):
    class Collect(PyExprVisitor):
        def __init__(self):
            self.defined, self.used = [], []

        def visit_var_def(self, var):
            self.defined.append(var)

        def visit_var_(self, var):
            self.used.append(var)

        visit_dataflow_var_ = visit_var_

    visitor = Collect()
    visitor.visit_expr(program)
    assert set(visitor.defined) == set(bound_vars(program))
    assert visitor.used == uses(program)


def test_a_mutator_may_return_nested_calls_and_rename_variables(program, assert_same_meaning):
    class NoSubtraction(PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            is_difference = call.op.name == "relax.subtract"
            return call.args[0] + op.negative(call.args[1]) if is_difference else call

        def visit_var_def_(self, var):
            return relax.Var(f"new_{var.name_hint}", var.struct_info)

    changed = NoSubtraction().visit_expr(program)
    assert_same_meaning(changed, program)
    assert "subtract" not in changed.script()
    assert changed.params[0].name_hint == "new_x"
