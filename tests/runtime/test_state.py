"""What a caller can do with a model's state."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import treadle
import tvm
from treadle.runtime import host
from treadle.runtime.systems.triples import platform_of

SOURCE = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    main (float[b, 1] x, int64[1] pick, float[b, 1] total, float[b, p] past)
        => (float[] y, float[] total_out, float[] present) {
        total_out = Add(total, x)
        present = Concat<axis = 1>(past, total_out)
        y = Gather<axis = 1>(present, pick)
    }""")
VERSION_3 = Path(__file__).with_name("model_v3.treadle")
"""SOURCE, saved with `state="auto"` for `llvm -mcpu=x86-64`."""


@pytest.fixture(scope="module")
def compiled():
    return treadle.compile(SOURCE, state="auto")


@pytest.fixture
def model(compiled):
    return compiled.instance()


def add(model, *numbers, pick=-1):
    return model(np.float32(numbers)[:, None], np.int64([pick]))[:, 0].tolist()


def test_each_instance_has_its_own_state(model):
    assert [spec.name for spec in model.inputs + model.outputs] == ["x", "pick", "y"]
    assert (add(model, 1), add(model, 2)) == ([1], [3])
    others = model.fork(), pickle.loads(pickle.dumps(model)), model.instance()
    assert [add(one, 10) for one in (*others, model)] == [[13], [13], [10], [13]]
    assert model.state["past"].tolist() == [[1, 3, 13]]
    model.state.reset()
    assert add(model.fork(), 1, 2) == add(model, 1, 2) == [1, 2]


def test_tensors_are_read_and_assigned_as_copies(model):
    past = np.float32([[5, 6]])
    model.state["past"] = past
    past[:] = model.state["past"][:] = 0
    assert add(model, 1, pick=1) == [6]
    wrong = {"past": past[0], "total": past, "other": past}
    for name, value in [*wrong.items(), ("past", past.astype("float64"))]:
        with pytest.raises(treadle.Error, match=name):
            model.state[name] = value
    assert model.state["past"].tolist() == [[5, 6, 1]]


def test_a_call_that_fails_changes_nothing(model):
    with pytest.raises(treadle.Error):
        add(model, 1, 2, 3, pick=9)
    for _ in range(3):
        add(model, 1)
        for numbers, pick in ([5], 9), ([5, 5], 0):
            with pytest.raises(treadle.Error):
                add(model, *numbers, pick=pick)
    assert model.state["past"].tolist() == [[1, 2, 3]]


def test_room_doubles(model):
    rooms = {(add(model, 1), model.state._arrays[1].shape[1])[1] for _ in range(20)}
    assert rooms == {1, 2, 4, 8, 16, 32}


def test_threads_take_turns(model):
    with ThreadPoolExecutor(4) as pool:
        totals = [total for [total] in pool.map(lambda _: add(model, 1), range(200))]
    assert sorted(totals) == model.state["past"][0].tolist() == list(range(1, 201))


def test_a_file_has_the_initial_state_and_a_version_of_its_own(model, tmp_path):
    add(model, 1)
    model.save(path := tmp_path / "model.treadle")
    assert path.read_bytes()[8] == 3
    is_its_own = platform_of(host.triple()) == ("x86_64", "Linux")
    for loaded in map(treadle.load, [path, VERSION_3] if is_its_own else [path]):
        assert [add(loaded, 2) for _ in range(3)] == [[2], [4], [6]]
    with pytest.raises(treadle.Error, match="keeps state"):
        tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target": "opencl"}, "only on the CPU"), ({"mesh": 1, "shard": "auto"}, "a mesh")],
)
def test_state_stays_on_one_processor(options, message):
    with pytest.raises(treadle.Error, match=message):
        treadle.compile(SOURCE, state="auto", **options)
