"""Random Relax programs, and a NumPy interpreter that says what they mean."""

import random

import numpy as np
import pytest

from treadle import relax, tir
from treadle.ir.expr import GlobalVar, Op
from treadle.relax import op
from treadle.relax.well_formed import problems

_NUMPY = {
    "relax.add": np.add,
    "relax.subtract": np.subtract,
    "relax.multiply": np.multiply,
    "relax.negative": np.negative,
}


def _evaluate(expr, env, mod):
    def value(part):
        return _evaluate(part, env, mod)

    match expr:
        case relax.Var():
            return env[expr]
        case GlobalVar():
            return value(mod[expr])
        case Op():
            return _NUMPY[expr.name]
        case relax.Constant():
            return expr.data.numpy()
        case relax.Tuple():
            return tuple(map(value, expr.fields))
        case relax.TupleGetItem():
            return value(expr.tuple_value)[expr.index]
        case relax.Call():
            return value(expr.op)(*map(value, expr.args))
        case relax.If():
            return value(expr.true_branch if value(expr.cond) else expr.false_branch)
        case relax.Function():
            return lambda *args: _evaluate(
                expr.body, {**env, **dict(zip(expr.params, args, strict=True))}, mod
            )
    for binding in expr.bindings:
        env[binding.var] = value(binding.value)
    return value(expr.body)


@pytest.fixture(scope="session")
def interpret():
    return lambda func, *args, mod=None: _evaluate(func, {}, mod)(*args)


class _Generator:
    """Writes functions of two int64 vectors and a flag, with every kind of binding in them."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.builder = relax.BlockBuilder()
        self.info = relax.TensorStructInfo([tir.Var("n", "int64")], "int64")
        self.flag = relax.Var("flag", relax.TensorStructInfo([], "bool"))

    def function(self):
        params = [relax.Var(name, self.info) for name in "xy"]
        body = self.body(params, depth=2)
        return relax.Function([*params, self.flag], body)

    def body(self, visible, depth):
        builder, blocks = self.builder, []
        builder.begin_scope(visible)
        for _ in range(self.rng.randint(1, 3)):
            is_dataflow = self.rng.random() < 0.6
            builder.begin_block(is_dataflow)
            local = list(visible)
            for _ in range(self.rng.randint(1, 6)):
                local.append(self.binding(local, 0 if is_dataflow else depth))
            visible = [*visible, builder.emit_output(local[-1])] if is_dataflow else local
            blocks.append(builder.end_block())
        builder.end_scope()
        return builder.sequence(blocks, visible[-1])

    def binding(self, visible, depth):
        builder, rng = self.builder, self.rng
        a, b = rng.choice(visible[-3:]), rng.choice(visible)
        match rng.randrange(9):
            case 0:
                return builder.emit(a)
            case 1:
                return builder.emit(relax.TupleGetItem(builder.emit((a, b)), rng.randrange(2)))
            case 2:
                renamed = relax.TensorStructInfo([tir.Var("m", "int64")], "int64")
                return builder.match_cast(builder.match_cast(a, renamed), self.info)
            case 3:
                return builder.emit(a * builder.emit(relax.const(rng.randint(2, 5), "int64")))
            case 4:
                return builder.emit(op.negative(op.negative(a) + b))
            case 5 if depth:
                branches = [self.body(visible, depth - 1) for _ in range(2)]
                return builder.emit(relax.If(self.flag, *branches))
        return builder.emit(rng.choice([op.add, op.subtract, op.multiply])(a, b))


@pytest.fixture(params=range(25))
def program(request):
    return _Generator(request.param).function()


@pytest.fixture(scope="session")
def assert_same_meaning(interpret):
    """Check that a function is well formed, and computes what one of the random programs does."""

    def check(changed, original):
        assert problems(changed) == []
        x, y = np.array([3, -7, 11]), np.array([-2, 5, 13])
        for flag in (False, True):
            expected = interpret(original, x, y, flag)
            np.testing.assert_array_equal(interpret(changed, x, y, flag), expected)

    return check
