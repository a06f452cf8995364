"""What a failed comparison says."""

import pytest

import treadle
from treadle import tir
from treadle.ir.structural import AccessPath, assert_structural_equal, first_mismatch

x, y = tir.Var("x", "int32"), tir.Var("y", "int32")


def message(lhs, rhs):
    with pytest.raises(treadle.Error) as caught:
        assert_structural_equal(lhs, rhs)
    assert isinstance(caught.value, ValueError)
    return str(caught.value)


def long_function(odd_one):
    steps = [tir.Evaluate(x * 3 + (odd_one if i == 500 else i + 1)) for i in range(1000)]
    return tir.PrimFunc([x], tir.SeqStmt(steps))


def test_the_message_has_the_path_and_both_sides_and_stays_short():
    text = message(long_function(77), long_function(88))
    assert "at <root>.body.seq[500].value.b.value\nleft:  77\nright: 88" in text
    assert "x * 3 + 77" in text
    assert len(text.splitlines()) < 35


def test_the_message_says_why_two_things_that_print_alike_differ():
    assert "not bound in the same place" in message(x + 1, tir.Var("x", "int32") + 1)
    assert "int on the left and IntImm on the right" in message([1], [tir.const(1)])


def test_an_item_that_one_side_lacks():
    found = first_mismatch([x], [x, y])
    assert found.lhs_path == AccessPath.root().array_item_missing(1)
    assert found.rhs_path == AccessPath.root().array_item(1)
    assert "(nothing)" in message({"a": 1, "b": 2}, {"a": 1})
