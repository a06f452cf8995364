"""Small parts of TVM's API: layouts, files of weights, the ring cache and `relax.testing.nn`."""

import ml_dtypes
import numpy as np
import pytest
from tvm.contrib import tvmjs
from tvm.relax.testing import nn

import treadle
import tvm
from tvm import relax, tir


def test_layouts_convert_shapes_and_indices():
    blocked = tir.bijective_layout("NCHW", "NHWC4c")
    assert list(map(int, blocked.forward_shape([2, 10, 5, 7]))) == [2, 5, 7, 3, 4]
    assert list(map(int, blocked.backward_index([1, 2, 3, 2, 1]))) == [1, 9, 2, 3]
    assert tir.bijective_layout("NCHW", "NCW") is None


@pytest.mark.parametrize("form", ["raw", "f32-to-bf16"])
def test_weights_are_written_in_shards_and_read_back(tmp_path, form):
    fine = np.float32([[1 + 2**-20, -3], [0.5, np.inf]])
    weights = {"w_0": fine.T, "w_1": np.uint32(7), "half": fine.astype(ml_dtypes.bfloat16)}
    tvmjs.dump_tensor_cache(iter(weights.items()), tmp_path, form, lambda: {"n": 3}, 1e-5)
    tvmjs.dump_tensor_cache({"w_1": np.int8([5])}, tmp_path, update_if_exists=True)
    loaded, metadata = tvmjs.load_tensor_cache(tmp_path, tvm.cpu())
    assert (metadata, loaded["w_1"].numpy().tolist()) == ({"n": 3}, [5])
    np.testing.assert_array_equal(loaded["half"].numpy(), weights["half"], strict=True)
    expected = fine if form == "raw" else weights["half"].astype("float32")
    np.testing.assert_array_equal(loaded["w_0"].numpy(), expected.T, strict=True)
    tvm.get_global_func("vm.builtin.tensor_cache.load")(tmp_path, 1, 0)
    assert len(tvm.get_global_func("vm.builtin.param_array_from_cache")("w", -1)) == 2
    tvm.get_global_func("vm.builtin.tensor_cache.clear")()
    (tmp_path / "params_shard_0.bin").write_bytes(b"torn")
    with pytest.raises(treadle.Error, match="has 4 bytes"):
        tvmjs.load_tensor_cache(tmp_path, tvm.cpu())


def test_a_ring_keeps_its_sinks():
    create, write, view = (
        tvm.get_global_func(f"vm.builtin.attention_kv_cache_{name}")
        for name in ("create", "window_override_with_sinks", "view")
    )
    cache = create(np.zeros(0, "int64"), [2])
    for rows in np.split(np.arange(9), [3, 8]):
        write(cache, rows, 4, 1)
    assert view(cache).numpy().tolist() == [0, 7, 8, 6]


@pytest.mark.parametrize("is_outlined", [False, True])
def test_layers_are_built_into_a_function(is_outlined):
    builder = relax.BlockBuilder()
    with builder.function("main"):
        model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), nn.Placeholder((1, 2))
        model.define_subroutine, model.example = is_outlined, x
        builder.emit_func_output(model(x), [x, *model.parameters()])
    mod = builder.get()
    assert len(mod.functions) == 1 + is_outlined
    arguments = map(np.float32, ([[1, 2]], [[1, 0], [0, -1]], [3, 1]))
    result = relax.VirtualMachine(tvm.compile(mod), tvm.cpu())["main"](*arguments)
    assert result.numpy().tolist() == [[4, 0]]
