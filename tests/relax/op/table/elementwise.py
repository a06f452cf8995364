"""Functions of elements."""

import numpy as np

from table import SPECIAL, WIDE, bools, bound, case, erf, floats, ints, sigmoid, sweep
from treadle.relax import op

UNARY = {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": erf, "sigmoid": sigmoid}
for name in ["abs", "negative", "sign", "square", "floor", "ceil", "trunc", "round"]:
    case(f"{name}-int", getattr(op, name), getattr(np, name), ints(-9, 9, 2, 5))
    UNARY[name] = getattr(np, name)
for name in "exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh".split():  # noqa: SIM905
    UNARY[name] = getattr(np, name)
for name in ["isnan", "isinf", "isfinite"]:
    UNARY[name] = getattr(np, name)
for name, reference in UNARY.items():
    case(name, getattr(op, name), reference, WIDE, batched=1)
case("bitwise_not", op.bitwise_not, np.invert, ints(-9, 9, 7), batched=1)
case("logical_not", op.logical_not, np.logical_not, bools(7), batched=1)
case("astype-bool", bound(op.astype, "bool"), lambda x: x != 0, WIDE)
case("astype-int", bound(op.astype, "int16"), np.trunc, floats(3, 5) * 9)
case("astype-half", bound(op.astype, "float16"), np.float16, WIDE, batched=1)
case("clip", bound(op.clip, -0.5, 1), bound(np.clip, -0.5, 1), WIDE, batched=1)
case("clip-int", bound(op.clip, 0, 255), bound(np.clip, 0, 127), ints(-99, 99, 9, dtype="int8"))

ARITHMETIC = {"mod": np.fmod, "floor_mod": np.mod}
for name in "add subtract multiply floor_divide maximum minimum".split():  # noqa: SIM905
    ARITHMETIC[name] = getattr(np, name)
for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
    ARITHMETIC[name] = getattr(np, name)
for name, reference in ARITHMETIC.items():
    case(name, getattr(op, name), reference, np.float32(SPECIAL[:, None]), np.float32(SPECIAL))
    case(
        f"{name}-int",
        getattr(op, name),
        reference,
        ints(-9, 9, 9, 1),
        np.int32([3, -3, 1, -5]),
        batched=1,
    )
case("divide", op.divide, np.divide, WIDE[:, None], WIDE, batched=1)
case("divide-int", op.divide, lambda a, b: np.trunc(a / b), ints(-9, 9, 9, 1), np.int32([3, -2]))
case(
    "power",
    op.power,
    np.power,
    np.float32(SPECIAL[:, None]),
    np.float32([0, 2, -1, 0.5, 3]),
    batched=1,
)
case("power-int", op.power, np.power, np.int64([[3], [-1], [0]]), np.int64([0, 1, 2, 39]))
case("log_add_exp", op.log_add_exp, np.logaddexp, WIDE[:, None], WIDE, batched=1)
for name in ["logical_and", "logical_or", "logical_xor"]:
    case(name, getattr(op, name), getattr(np, name), bools(5, 1), bools(4), batched=1)
for name in ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]:
    case(name, getattr(op, name), getattr(np, name), ints(-99, 99, 3, 4), ints(0, 9, 4), batched=1)
case("add-scalars", op.add, np.add, (), ())
case("add-empty", op.add, np.add, (0, 1), (3,))
case("add-primitive", bound(op.add, 1.5), lambda x: x + 1.5, (2, 3))
case("where", op.where, np.where, bools(3, 1), (2, 1, 4), ())
sweep("ewise_fma", op.ewise_fma, lambda a, b, c: a * b + c, lambda n: [(2, n)] * 3)
sweep("wrap_param", op.wrap_param, np.copy, lambda n: [floats(n).astype("float16")])
case("masked_fill", op.masked_fill, lambda x, m, v: np.where(m, v, x), (2, 3), bools(3), ())
case("floor_divide-near", op.floor_divide, np.floor_divide, np.float32([1, -1]), np.float32([0.1]))
case("floor_mod-sign", op.floor_mod, lambda *_: 1, np.array(-5), np.array(3))
case("mod-sign", op.mod, lambda *_: -2.5, np.array(-5.5), np.array(3.0))
case("power-bool", op.power, np.power, bools(5, 1), bools(4))
for name in ["left_shift", "right_shift"]:
    operands = np.int8([[-128], [1], [127]]), np.int8([7, 8, 100])
    case(f"{name}-far", getattr(op, name), getattr(np, name), *operands)
sweep("exp", op.exp, np.exp, lambda n: [(n, 3)])
sweep("subtract", op.subtract, np.subtract, lambda n: [(3, n), (n,)])
sweep("where", op.where, np.where, lambda n: [bools(n), (3, n), ()])

MARKS = op.grad.no_grad, op.grad.start_checkpoint, op.grad.end_checkpoint
for mark in *MARKS, op.builtin.stop_lift_params:
    case(mark.__name__, lambda x, mark=mark: mark(x + x), lambda x: x + x, (2, 3), batched=1)
