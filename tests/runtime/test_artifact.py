"""The saved file: in a new process, damaged, from an earlier version, for another processor."""

import copy
import dataclasses
import json
import os
import pickle
import platform
import struct
import sys
import zlib
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
from tvm.script import tir as T

import treadle
import tvm
from treadle.runtime import artifact, host, registry
from treadle.runtime.primitives import PRIMITIVES

VERSION_1 = Path(__file__).with_name("model_v1.treadle")
"""`model_v1.py`, compiled for baseline x86-64. Every Treadle must run this very file."""
RELEASED = VERSION_1.with_name("model_v1_released.treadle")
"""The same as Treadle 0.1.0 saved it, with `-mattr=+rdseed,+aes`."""
runs_the_stored_file = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the file is for x86-64 Linux"
)


def test_a_saved_model_runs_with_no_compiler_of_any_kind(python, saved, encoder, tmp_path):
    ids, mask = encoder.inputs()
    np.savez(tmp_path / "inputs.npz", ids=ids, mask=mask)
    script = """
import sys, numpy as np, treadle
np.savez(sys.argv[3], **treadle.load(sys.argv[1]).run(dict(np.load(sys.argv[2]))))
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("treadle.")}))
"""
    imported = python(script, saved, tmp_path / "inputs.npz", tmp_path / "outputs.npz", PATH="")
    assert imported == "dtype errors loading runtime"
    encoder.check(list(np.load(tmp_path / "outputs.npz").values()), ids, mask)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_weights_are_read_only_and_aligned(saved, is_mapped):
    executable = artifact.read(saved, is_mapped)
    assert [constant.flags.writeable for constant in executable.constants] == [False, False]
    for each in executable, pickle.loads(pickle.dumps(executable)):
        assert [constant.ctypes.data % 64 for constant in each.constants] == [0, 0]


def test_a_model_is_unaffected_by_what_happens_to_its_file(saved, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    (path := tmp_path / "model").write_bytes(saved.read_bytes())
    treadle.compile(encoder.module())
    [entry] = tmp_path.glob("*.cached")
    cached, loaded = treadle.compile(encoder.module()), treadle.load(path)
    module, inputs = tvm.runtime.load_module(path), encoder.inputs()
    for size in path.stat().st_size, 0:
        for file in path, entry:
            file.write_bytes(bytes(size))  # into the file, as `cp` writes
        for model in cached, loaded, pickle.loads(pickle.dumps(loaded)):
            encoder.check(model(*inputs), *inputs)
        encoder.check([result.numpy() for result in module["main"](*inputs)], *inputs)


def test_saving_again_changes_nothing_and_spares_those_who_have_it_open(saved, encoder, tmp_path):
    path = tmp_path / "copy"
    treadle.load(saved).save(path)
    assert path.read_bytes() == saved.read_bytes()
    model, inputs = treadle.load(path), encoder.inputs()
    model.save(path)
    encoder.check(model(*inputs), *inputs)
    assert list(tmp_path.iterdir()) == [path]


def test_any_damage_is_noticed(saved, tmp_path):
    whole, path, random = saved.read_bytes(), tmp_path / "damaged", np.random.default_rng(0)
    damaged = [whole[:size] for size in (0, 7, 31, 32, 100, len(whole) - 1)] + [whole + b"\0"]
    for position in [*range(40), *random.integers(0, len(whole), 100), len(whole) - 1]:
        flipped = whole[position] ^ 1 << random.integers(8)
        damaged.append(whole[:position] + bytes([flipped]) + whole[position + 1 :])
    for content in damaged:
        path.write_bytes(content)
        for mmap in False, True:
            with pytest.raises(treadle.Error, match=r"is damaged|is not a model|has format vers"):
                treadle.load(path, mmap=mmap)


def test_a_bad_path_is_explained(model, tmp_path):
    for path, message in [
        (tmp_path / "no folder" / "file", "No such file"),
        (tmp_path, "not a regular file"),
        ("a\0b", "not a regular file"),
        (None, "expected the path of a file, not NoneType"),
    ]:
        for function in treadle.load, model.save:
            with pytest.raises(treadle.Error, match=message):
                function(path)
    assert not list(tmp_path.iterdir())


@pytest.mark.only_on("linux", "darwin")
def test_a_failed_save_leaves_the_old_file(python, saved, tmp_path):
    (tmp_path / "model").write_text("old")
    script = """
import resource, sys, treadle
model = treadle.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    model.save(sys.argv[2])
except treadle.Error as error:
    print(error)
"""
    assert python(script, saved, tmp_path / "model").endswith("File too large")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_processor_that_cannot_run_it_says_so(saved, tmp_path, monkeypatch):
    executable = artifact.read(saved)
    artifact.save(dataclasses.replace(executable, triple="riscv64-linux-gnu"), tmp_path / "model")
    with pytest.raises(treadle.Error, match="compiled for riscv64-linux-gnu, and cannot run on"):
        treadle.load(tmp_path / "model")
    triple = "x86_64-unknown-linux-gnu"
    newer = dataclasses.replace(executable, triple=triple, features=["avx2", "rdseed"])
    artifact.save(newer, tmp_path / "model")
    monkeypatch.setattr(host, "triple", lambda: triple)
    monkeypatch.setattr(host, "features", lambda: {"avx2": False, "rdseed": False})
    with pytest.raises(treadle.Error, match="a processor with avx2, which this one lacks"):
        treadle.load(tmp_path / "model")


@runs_the_stored_file
def test_an_extension_that_llvm_never_chooses_is_needed_only_by_intrinsics(
    saved, encoder, tmp_path, monkeypatch
):
    @T.prim_func
    def encrypt(A: T.Buffer((1,), "int64x2")):
        A[0] = T.call_llvm_pure_intrin("int64x2", "llvm.x86.aesni.aesenc", A[0], A[0])

    tvm.compile(encrypt, "llvm -mcpu=x86-64 -mattr=+aes").export_library(tmp_path / "aes")
    hidden = dict.fromkeys(["rdseed", "rdrnd", "aes", "adx", "sha", "xsaves", "pku"], False)
    monkeypatch.setattr(host, "features", partial(dict, host.features() | hidden))
    encoder.check(treadle.load(saved)(*encoder.inputs()), *encoder.inputs())
    assert tvm.runtime.load_module(RELEASED)["lookup"](np.int64(0)).numpy() == 5
    with pytest.raises(treadle.Error, match="a processor with aes, which this one lacks"):
        tvm.runtime.load_module(tmp_path / "aes")["encrypt"]


@runs_the_stored_file
@pytest.mark.parametrize(
    ("stored", "has_todays_pool"), [(VERSION_1, False), (VERSION_1, True), (RELEASED, False)]
)
def test_version_1_still_runs(python, saved, stored, has_todays_pool):
    script = """
import sys, numpy as np, treadle
*_, model = map(treadle.load, sys.argv[1:])
x = np.arange(40000, dtype="float32").reshape(-1, 2) % 7
result, shape = model.run({"x": x, "times": np.int64(3)}).values()
np.testing.assert_array_equal(result, x @ np.linalg.matrix_power([[1, 2], [0, -1]], 3))
try:
    model(x[:, :1], np.int64(1))
except treadle.Error as error:
    print(shape, error)
"""
    paths = [saved, stored] if has_todays_pool else [stored]
    printed = python(script, *paths, TREADLE_NUM_THREADS="2")
    assert printed == "(20000, 2) axis 1 of input 'x' must be 2, but is 1"


@runs_the_stored_file
@pytest.mark.parametrize("stored", [VERSION_1, RELEASED])
def test_version_1_still_passes_values_and_failures(monkeypatch, stored):
    registered = {"v1.add": lambda x, y: x.numpy() + y, "v1.count": lambda *a: seen.extend(a) or 4}
    for name, function in registered.items():
        monkeypatch.setitem(registry._FUNCTIONS, name, function)
    module, x, seen = tvm.runtime.load_module(stored), np.float32([1, 2]), []
    assert module["lookup"](np.int64(-1)).numpy() == 7
    with pytest.raises(treadle.Error, match=r"reading input 'position': .* and 2, but is 3$"):
        module["lookup"](np.int64(3))
    size, half, most, weight = module["words"](((2,), 0.5), x)
    assert (size, half, most.numpy().tolist(), weight.numpy()) == (3, 0.5, [np.inf] * 2, 8)
    module["kernel"](x, -5)
    assert (x.tolist(), seen[0].shape, seen[1:]) == ([4, 2], (2,), [-5, "text", 0.5])


def test_no_instruction_of_version_1_is_gone():
    names = """
        identity float dtype shape tuple field registered check check_tuple check_function
        check_shape relax.null_value relax.print relax.assert_op relax.shape_to_tensor
        relax.tensor_to_shape relax.builtin.alloc_tensor relax.memory.alloc_storage
        relax.memory.alloc_tensor relax.memory.view relax.shape_of relax.memory.ensure_zero_offset
        relax.inspect.tensor_dtype_code relax.inspect.tensor_dtype_bits
        relax.inspect.tensor_dtype_lanes relax.inspect.tensor_ndim relax.inspect.tensor_shape_i
        relax.inspect.tensor_stride_i relax.inspect.tensor_byte_offset
        relax.inspect.tensor_elem_offset relax.vm.alloc_storage relax.vm.alloc_tensor
    """
    assert set(names.split()) <= PRIMITIVES.keys()


def parts(path):
    """The manifest and the data, read as docs/artifact.md lays them out."""
    whole = path.read_bytes()
    end = 32 + int.from_bytes(whole[16:24], "little")
    return json.loads(whole[32:end], parse_constant=pytest.fail), whole[end + -end % 64 :]


def write(path, text, data):
    padded = text + bytes(-(32 + len(text)) % 64) + data
    rest = struct.pack("<QQ", len(text), 32 + len(padded)) + padded
    path.write_bytes(b"\x89TREADLE" + struct.pack("<II", 1, zlib.crc32(rest)) + rest)
    return path


def places(tree):
    """Each container in a JSON document, with each of its keys."""
    if isinstance(tree, dict | list):
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


@runs_the_stored_file
def test_a_later_release_may_add_keys_but_not_instructions(tmp_path):
    manifest, data = parts(VERSION_1)
    for record, _ in list(places(manifest)):
        if isinstance(record, dict) and record is not manifest["functions"]:
            record["remark"] = "new"
    model = treadle.load(write(tmp_path / "file", json.dumps(manifest).encode(), data))
    assert model(np.float32([[1, 1]]), np.int64(1))[0].tolist() == [[1, 1]]
    manifest["functions"]["main"]["code"][0]["op"] = "teleport"
    with pytest.raises(treadle.Error, match="has no instruction 'teleport'"):
        treadle.load(write(tmp_path / "file", json.dumps(manifest).encode(), data))


@runs_the_stored_file
def test_a_wrong_manifest_with_a_right_checksum_loads_or_raises_our_error(tmp_path):
    original, data = parts(VERSION_1)
    random, whole, refused = Random(0), json.dumps(original), 0
    odd = [None, True, -1, 0, 1, 64, 2**70, 0.5, "", "x", "\0", "\ud800", [], [0], [[]], {}]
    texts = [b"", b"\xff", b"[]", b"[" * 100_000, whole[:-1].encode()]
    for _ in range(int(os.environ.get("TREADLE_FUZZ_MANIFESTS", "300"))):
        everywhere = list(places(manifest := json.loads(whole)))
        (container, key), (other, its_key) = random.sample(everywhere, 2)
        container[key] = random.choice([*odd, *[copy.deepcopy(other[its_key])] * 4])
        if random.random() < 0.15:
            del container[key]
        texts.append(json.dumps(manifest).encode())
    for text in texts:
        try:
            repr(treadle.load(write(tmp_path / "file", text, data)))
        except treadle.Error:
            refused += 1
    assert len(texts) / 2 < refused < len(texts)


def test_a_loaded_module_describes_itself_as_the_built_one_did(encoder, tmp_path):
    built = tvm.compile(encoder.module())
    built.export_library(tmp_path / "model.so")
    loaded = tvm.runtime.load_module(tmp_path / "model.so")
    assert (loaded["stats"](), loaded["as_text"]()) == (built.stats(), built.as_text())
    assert "functions: 'main'" in built.stats()
    assert "%2, %3 = run[0](%0, %1)" in built.as_text()
