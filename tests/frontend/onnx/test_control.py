"""Branches, loops and sequences, against ONNX Runtime."""

import tracemalloc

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


# What stays inside one native call


def is_one_call(model):
    return model._executable.functions["main"].sole_stretch is not None


WHILE = """(float top, float[n, 2] x) => (float[] y, float[] z) <bool go = {1}> {
    y, z = Loop("", go, x, x) <body = step (int64 i, bool c, float[n, 2] a, float[n, 2] b)
        => (bool again, float[n, 2] p, float[n, 2] q) {
        p = Identity(b)
        q = Add(a, b)
        number = Cast<to = 1>(i)
        again = Less(number, top)
    }>
}"""


def test_a_loop_on_a_condition_is_one_call(parse, assert_matches):
    feeds = [{"top": np.array(n, np.float32), "x": x} for n in (0, 1, 6) for x in (X, X[:0])]
    assert_matches(parse(WHILE), *feeds)
    assert is_one_call(treadle.compile(parse(WHILE), cache=False))


def test_a_long_loop_takes_no_memory(parse):
    model = treadle.compile(parse(WHILE), cache=False)
    model(np.float32(1), X)
    tracemalloc.start()
    model(np.float32(1e5), X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


def test_a_signal_stops_an_endless_loop(parse, tmp_path, python):
    treadle.compile(parse(WHILE), cache=False).save(tmp_path / "model")
    script = """
import signal, sys, threading, numpy as np, treadle
signal.signal(signal.SIGINT, signal.default_int_handler)
model, x = treadle.load(sys.argv[1]), np.ones((1, 2), "float32")
threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
try:
    model(np.float32("inf"), x)
except KeyboardInterrupt:
    print(model(np.float32(1), x)[1].sum())
"""
    assert python(script, tmp_path / "model") == "6.0"


ROWS = """(int64 trips, bool go, int64 last, float[n, 2] x) => (float[] y, float[] u, float[] v) {
    y, u, v = Loop(trips, go, x) <body = step (int64 i, bool c, float[n, 2] old)
        => (bool again, float[n, 2] new, float[n, 2] one, float[n, 2] other) {
        new = Add(old, x)
        one = Identity(old)
        other = Neg(new)
        again = CONDITION
    }>
}"""


@pytest.mark.parametrize("condition", ["Identity(c)", "Less(i, last)"])
def test_rows_are_stacked_with_no_step_of_the_machine(parse, session, condition):
    graph = parse(ROWS.replace("CONDITION", condition))
    model, reference = treadle.compile(graph, cache=False), session(graph)
    assert "loop" not in model._executable.functions
    for trips, last in (1, 9), (128, 999), (129, 999), (700, 127), (900, 700):
        feed = {"trips": np.array(trips), "go": np.array(True), "last": np.array(last), "x": X}
        for pair in zip(model.run(feed).values(), reference.run(None, feed), strict=True):
            np.testing.assert_array_equal(*pair)
    for trips, go in (0, True), (-1, True), (5, False):
        y, u, v = model(np.array(trips), np.array(go), np.array(3), X)
        assert (y.tolist(), u.shape, v.shape) == (X.tolist(), (0, 3, 2), (0, 3, 2))


def test_nested_constructs_are_one_call(parse, assert_matches):
    """The inner count and a slice come from data, and the slice grows with the steps."""
    model = parse("""(float[2] first, float[t, 2] x, int64[t] counts) => (float[] y, float[] z)
        <int64[1] zero = {0}, float nought = {0}> {
        y, z = Scan(first, x, counts) <num_scan_inputs = 2,
            body = step (float[2] old, float[2] row, int64 count) => (float[2] new, float[2] out) {
            total = ReduceSum<keepdims = 0>(row)
            is_above = Greater(total, nought)
            new = If(is_above) <
                then_branch = yes () => (float[2] a) {
                    a = Loop(count, "", old) <body = inner (int64 i, bool c, float[2] before)
                        => (bool again, float[2] after) {
                        again = Identity(c)
                        end = Unsqueeze(i, zero)
                        head = Slice(x, zero, end, zero)
                        magnitudes = Abs(head)
                        squared = MatMul(magnitudes, before)
                        sum = ReduceSum<keepdims = 0>(squared)
                        after = Add(before, sum)
                    }>
                },
                else_branch = no () => (float[2] b) { b = Identity(old) }>
            out = Mul(new, row)
        }>
    }""")
    feeds = [{"first": X[0], "x": X, "counts": np.array(n)} for n in ([1, 3, 2], [2, 0, 4])]
    assert_matches(model, *feeds)
    assert is_one_call(treadle.compile(model, cache=False))


def test_rows_whose_extents_come_from_data(parse, assert_matches):
    model = parse("""(int64 trips, float[n] x) => (int64[] z) {
        z = Loop(trips, "") <body = step (int64 i, bool c) => (bool again, int64[1, ?] row) {
            again = Identity(c)
            places = NonZero(x)
            row = Add(places, i)
        }>
    }""")
    assert_matches(model, {"trips": np.array(3), "x": np.float32([0, 1, 0, 2, 3])})


def test_an_arm_is_checked_only_when_it_is_taken(parse):
    model = parse("""(bool c, float[n] x, float[m] y) => (float z) <int64[1] one = {1}> {
        z = If(c) <
            then_branch = yes () => (float a) {
                column = Unsqueeze(x, one)
                square = Mul(column, x)
                soft = Softmax(square)
                [product] p = MatMul(soft, y)
                a = ReduceSum<keepdims = 0>(p)
            },
            else_branch = no () => (float b) { b = ReduceSum<keepdims = 0>(y) }>
    }""")
    model, ones = treadle.compile(model, cache=False), np.ones(3, np.float32)
    assert is_one_call(model)
    assert model(np.array(True), ones, ones) == pytest.approx(3)
    for length in 2, 2**21:  # whose square no machine could hold
        assert model(np.array(False), np.zeros(length, np.float32), ones) == 3
    with pytest.raises(ValueError, match="product"):
        model(np.array(True), ones[:2], ones)


def test_a_step_is_checked_only_when_it_is_taken(parse):
    model = parse("""(int64 trips, float[n] x, float[m] y) => (float[] z) {
        z = Loop(trips, "", x) <body = step (int64 i, bool c, float[n] old)
            => (bool again, float[n] new) {
            again = Identity(c)
            [product] p = MatMul(old, y)
            [lookup] q = Gather(y, i)
            new = Sum(old, p, q)
        }>
    }""")
    model, ones = treadle.compile(model, cache=False), np.ones(3, np.float32)
    assert is_one_call(model)
    assert model(np.array(0), ones[:2], ones).tolist() == [1, 1]
    with pytest.raises(ValueError, match="product"):
        model(np.array(1), ones[:2], ones)
    with pytest.raises(ValueError, match="lookup"):
        model(np.array(4), ones, ones)


def test_a_gpu_stacks_rows_too(parse, session, gpu):
    graph = parse(ROWS.replace("CONDITION", "Less(i, last)"))
    feed = {"trips": np.array(9), "go": np.array(True), "last": np.array(3), "x": X}
    results = treadle.compile(graph, target=gpu.type, cache=False).run(feed).values()
    for pair in zip(results, session(graph).run(None, feed), strict=True):
        np.testing.assert_array_equal(*pair)
