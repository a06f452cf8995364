"""Branches, loops and sequences, against ONNX Runtime."""

import numpy as np
import pytest

import treadle
from treadle.frontend.onnx import from_onnx

X = np.float32([[1, -2], [3, 4], [-5, 6]])


def test_branches_of_different_shapes(parse, assert_matches):
    model = parse("""(bool c, float[n, 2] x) => (float[] y) {
        r = If(c) <
            then_branch = yes () => (float[] a) { a = Concat<axis = 0>(x, x) },
            else_branch = no () => (float[] b) { b = Relu(x) }>
        y = Neg(r)
    }""")
    assert_matches(model, *({"c": np.array(c), "x": X} for c in (True, False)))


RANKS = """(bool given, float[n, 2] x) => (float[] y) <int64[1] two = {2}> {
    width = Shape<start = 1>(x)
    known = Equal(width, two)
    [choice] y = If(CONDITION) <
        then_branch = yes () => (float[] a) { a = Relu(x) },
        else_branch = no () => (float[] b) { b = ReduceSum<keepdims = 0>(x) }>
}"""


def test_a_branch_on_a_known_size_is_taken_at_import(parse):
    mod = from_onnx(parse(RANKS.replace("CONDITION", "known")))
    assert [binding.value.op.name for binding in mod["main"].body.bindings[:1]] == ["relax.nn.relu"]
    assert len(mod.functions) == 1


def test_a_rank_cannot_depend_on_data(parse):
    with pytest.raises(NotImplementedError, match=r"choice.*a rank must be fixed"):
        from_onnx(parse(RANKS.replace("CONDITION", "given")))


def test_a_loop_that_grows_its_state_and_may_stop(parse, assert_matches):
    model = parse("""(int64 trips, bool go, float limit, float[n, 2] x) => (float[] y, float[] z) {
        y, z = Loop(trips, go, x) <body = step (int64 i, bool c, float[?, 2] old)
            => (bool again, float[?, 2] new, float total) {
            new = Concat<axis = 0>(old, x)
            total = ReduceSum<keepdims = 0>(new)
            again = Less(total, limit)
        }>
    }""")
    runs = [(5, True, 1e9), (100, True, 30), (0, True, 30), (3, False, 30)]
    assert_matches(
        model,
        *(
            {"trips": np.array(n), "go": np.array(go), "limit": np.array(top, np.float32), "x": X}
            for n, go, top in runs
        ),
    )


def test_a_long_loop_needs_no_deep_stack(parse):
    model = parse("""(int64 trips, int64 first) => (int64[] sum) {
        sum = Loop(trips, "", first) <body = step (int64 i, bool c, int64 old)
            => (bool again, int64 new) { again = Identity(c) new = Add(old, i) }>
    }""")
    assert treadle.compile(model, cache=False)(np.array(3000), np.array(0)) == 2999 * 1500


def test_scan_along_other_axes(parse, assert_matches):
    model = parse("""(float[n] first, float[n, t] x) => (float[] last, float[] sums) {
        last, sums = Scan(first, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1],
            body = step (float[n] old, float[n] column) => (float[n] new, float[n] row) {
                new = Add(old, column)
                row = Neg(new)
            }>
    }""")
    assert_matches(model, {"first": X[:, 0].copy(), "x": X})


def test_sequences_of_known_length(parse, assert_matches):
    model = parse("""(float[3, n] x) => (float[] y) <int64 last = {-1}, int64 first = {0}> {
        rows = SplitToSequence<keepdims = 0>(x)
        row = SequenceAt(rows, last)
        more = SequenceInsert(rows, row, first)
        fewer = SequenceErase(more)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(fewer)
    }""")
    assert_matches(model, {"x": X})
