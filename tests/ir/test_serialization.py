"""JSON: what version 1 wrote stays readable, and whatever else comes is refused cleanly."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle import tir
from treadle.ir.serialization import load_json, save_json
from treadle.ir.structural import assert_structural_equal, structural_hash
from treadle.runtime.registry import register_global_func, remove_global_func
from treadle.runtime.tensor import tensor
from treadle.script import ir as I
from treadle.script import relax as R
from treadle.script import tir as T

VERSION_1 = Path(__file__).with_name("module_v1.json")


@I.ir_module
class Sample:
    @T.prim_func(private=True)
    def row_max(a: T.handle, b: T.handle):
        n = T.int64()
        A, B = T.match_buffer(a, (n, T.int64(4))), T.match_buffer(b, (n,))
        for i, k in T.grid(n, T.int64(4)):
            with T.block("max"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    B[vi] = T.float32("-inf")
                B[vi] = T.max(B[vi], T.exp(A[vi, vk]))

    @R.function
    def main(x: R.Tensor(("n", 4), "float32")):
        n = T.int64()
        with R.dataflow():
            y = R.nn.softmax(x + R.const([1, 2, 3, 4], "float32"), axis=1)
            z = R.call_tir(Sample.row_max, (y,), R.Tensor((n,), "float32"))
            R.output(z)
        return z


def document(nodes=(), root=None, **changes):
    header = {"format": "treadle-ir", "version": 1}
    return json.dumps({**header, "nodes": nodes, "root": root, **changes})


def test_a_file_of_version_1_still_loads():
    loaded = load_json(VERSION_1.read_bytes())
    assert_structural_equal(loaded, Sample)
    assert structural_hash(loaded) == structural_hash(Sample)


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), -0.0, 1e-45, 0.1])
def test_floats_and_text_come_back_exactly(value):
    saved = [tir.const(value, "float64"), {'é"\n': tensor(np.array([value]))}, 2**70]
    assert_structural_equal(load_json(save_json(saved)), saved)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "malformed"),
        (b"\xff\xfe\x00", "malformed"),
        ("[]", "not written by Treadle"),
        (document(version=2), "version 2.*reads version 1"),
        (document(root={"node": 0}), "malformed"),
        (document([["tir.Not", {"a": {"node": 0}}]]), "malformed"),
        (document([["tir.Add", {"a": 1}]]), "malformed"),
        (document([["tir.Evaluate", {"value": [1]}]]), "takes PrimExpr"),
        (document([["tir.Evaluate", {"value": 1, "span": 3}]]), "span"),
        (document([["ir.GlobalVar", {"name_hint": "f", "struct_info_": 3}]]), "struct info"),
        (document([["builtins.print", {}]]), "no type of node"),
        (document(root={"tensor": ["object", [1], "AAAAAAAAAAA="]}), "not a data type"),
        (document(root={"tensor": ["int8", [2**40], "AA=="]}), "malformed"),
        (document(root="x").replace('"x"', "[" * 100 + "]" * 100), "nested too deeply"),
        pytest.param("[" * 100_000, "nested too deeply", id="brackets"),
    ],
)
def test_bad_text_is_refused(text, reason):
    with pytest.raises(treadle.Error, match=reason):
        load_json(text)


def test_loading_calls_no_function_that_the_text_names():
    calls = []
    register_global_func("test.json.spy", lambda: calls.append(1))
    loaded = load_json(document([["ir.EnvFunc", {"name": "test.json.spy"}]], {"node": 0}))
    assert not calls
    loaded()
    assert calls
    remove_global_func("test.json.spy")


def test_a_damaged_file_loads_or_raises_our_error():
    rng, text, refused = random.Random(0), VERSION_1.read_text(), 0
    for _ in range(300):
        damaged = json.loads(text)
        at = rng.randrange(len(damaged["nodes"]))
        fields = damaged["nodes"][at][1]
        junk = [None, -1, 2**80, 1.5, "", "x", [], [[]], {}, {"node": rng.randrange(at + 1)}]
        fields[rng.choice([*fields, "self"])] = rng.choice(junk)
        try:
            load_json(json.dumps(damaged))
        except treadle.Error:
            refused += 1
    assert refused > 150
