"""Code for other processors, run under qemu-user. `.ci/run` installs the tools."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import treadle
from treadle import relax
from treadle.passes.quantize_weights import with_quantization
from treadle.relax import const, op
from treadle.relax.op.qdq import center, dequantize_blocks

ARM, X86 = "llvm -mtriple=aarch64-linux-gnu", "llvm -mtriple=x86_64-linux-gnu"
NEGATION = "(float[n] x) => (float[n] y) { y = Neg(x) }"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def program(source, target, folder):
    """Builds filter.c. Gives a function that runs it on a named processor."""
    architecture = "aarch64" if target.startswith(ARM) else "x86_64"
    is_native = architecture == platform.machine()
    emulator = [tool(f"qemu-{architecture}")]
    emulator += [] if is_native else ["-L", f"/usr/{architecture}-linux-gnu"]
    compiler = tool("cc" if is_native else f"{architecture}-linux-gnu-gcc")
    treadle.export_library(treadle.compile(source, target=target), folder / "model.so")
    main = Path(__file__).with_name("filter.c")
    subprocess.run([compiler, "-I.", main, "./model.so", "-o", "filter"], cwd=folder, check=True)

    def run(processor, x):
        return subprocess.run(
            [*emulator, "-cpu", processor, "./filter", *map(str, x.shape)],
            input=x.tobytes(),
            capture_output=True,
            cwd=folder,
            env={"TREADLE_NUM_THREADS": "3"},
            timeout=100,
        )

    return run


@pytest.fixture(scope="module")
def network(parse):
    """A convolution, attention, a norm and half floats: each leans on the target in its own way."""
    model = parse("""(float[b, 16, 8, 8] x) => (float[b, 64, 32] y, float[b, 16, 8, 8] rounded)
        <int64[3] form = {0, 32, 64}> {
        conv = Conv<pads = [1, 1, 1, 1]>(x, kernel)  active = Relu(conv)
        flat = Reshape(active, form)  tokens = Transpose<perm = [0, 2, 1]>(flat)
        queries = MatMul(tokens, weight)  scores = MatMul(queries, flat)
        shares = Softmax(scores)  mixed = MatMul(shares, tokens)
        normal = LayerNormalization(mixed, gain)  y = Erf(normal)
        half = Cast<to = 10>(x)  whole = Floor(half)  rounded = Cast<to = 1>(whole)
    }""")
    random = np.random.default_rng(0)
    for name, shape in ("kernel", (32, 16, 3, 3)), ("weight", (32, 32)), ("gain", (32,)):
        array = random.standard_normal(shape, "float32") / (1 if name == "gain" else 10)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize(
    ("target", "processor"),
    [(ARM, "cortex-a53"), (f"{X86} -mcpu=x86-64", "qemu64")],
    ids=["aarch64", "x86-64"],
)
def test_the_oldest_processor_gives_the_right_result(network, tmp_path, target, processor):
    x = np.random.default_rng(1).standard_normal((3, 16, 8, 8), "float32")
    done = program(network, target, tmp_path)(processor, x)
    assert done.returncode == 0, done.stderr
    y, _ = onnxruntime.InferenceSession(network.SerializeToString()).run(None, {"x": x})
    expected = np.concatenate([y.ravel(), np.floor(x.astype("float16")).ravel()])
    np.testing.assert_allclose(np.frombuffer(done.stdout, "float32"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "newer", "older", "missing"),
    [
        (f"{ARM} -mattr=+dotprod,+i8mm", "max", "cortex-a76", "i8mm"),
        (f"{ARM} -mcpu=neoverse-n1", "neoverse-n1", "cortex-a72", "lse"),
        (f"{X86} -mcpu=x86-64-v3", "max", "Nehalem", "fma"),
    ],
    ids=["aarch64", "neoverse", "x86-64"],
)
def test_a_library_names_what_the_processor_lacks(parse, tmp_path, target, newer, older, missing):
    run, x = program(parse(NEGATION), target, tmp_path), np.arange(99, dtype="float32")
    assert run(newer, x).stdout == (-x).tobytes()
    refused = run(older, x)
    assert refused.returncode == 1
    assert f"with {missing}, which this one lacks" in refused.stderr.decode()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates this very Python")
def test_a_saved_model_runs_on_an_older_processor_or_says_why_not(parse, tmp_path, monkeypatch):
    for level in "x86-64", "x86-64-v3":
        treadle.compile(parse(NEGATION), target=f"llvm -mcpu={level}").save(tmp_path / level)
    script = """
import sys, numpy as np, treadle
print(treadle.load(sys.argv[1] + "/x86-64")(np.ones(99, "float32")).sum())
try:
    treadle.load(sys.argv[1] + "/x86-64-v3")
except treadle.Error as error:
    print(error)
"""
    # NumPy itself needs x86-64-v2, and its BLAS must choose kernels for the emulated processor.
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    command = [tool("qemu-x86_64"), "-cpu", "Nehalem", sys.executable, "-c", script, tmp_path]
    total, message = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert total == "-99.0"
    assert "with avx, avx2, bmi" in message


def graph(shape, body):
    x, builder = relax.Var("x", relax.TensorStructInfo(shape, "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(relax.Tuple(body(x)))
        builder.emit_func_output(result)
    return builder.finalize()


def on_arm(mod, processor, folder):
    """Gives a function of the input and the results' dtype, which gives them end to end."""
    run = program(mod, f"{ARM} -mcpu={processor}", folder)

    def results(x, dtype):
        done = run("max" if processor == "neoverse-v1" else processor, x.astype("float32"))
        assert done.returncode == 0, done.stderr
        return np.frombuffer(done.stdout, dtype)

    return results


arm_processors = pytest.mark.parametrize("processor", ["cortex-a53", "neoverse-n1", "neoverse-v1"])


@arm_processors
def test_integer_sums_are_exact_on_arm(tmp_path, processor):
    """With constant weights, and with the data as weights. The count of words is odd."""
    random = np.random.default_rng(0)
    weights = random.integers(-128, 128, (1027, 23), "int8")
    weights[:, 0], weights[:, 1] = -128, 127

    def body(x):
        data = op.astype(x, "uint8")
        first = op.astype(op.strided_slice(data, [0], [0], [1], assume_inbound=True), "int8")
        centered = center(data, const(np.uint8(7)))
        return [
            op.matmul(data, const(weights), "int32"),
            op.matmul(first, op.permute_dims(data), "int32"),
            op.matmul(centered, op.permute_dims(centered)),
        ]

    x = random.integers(0, 256, (53, 1027))
    x[0], x[1] = 128, 255
    expected = [x @ weights, x[0].astype("int8") @ x.T, (x - 7) @ (x - 7).T]
    got = on_arm(graph(x.shape, body), processor, tmp_path)(x, "int32")
    np.testing.assert_array_equal(got, np.concatenate(expected, None))


@arm_processors
def test_products_in_blocks_are_right_on_arm(tmp_path, processor):
    """Activations that are whole, with 127 in each block, need no rounding."""
    random = np.random.default_rng(0)
    steps = [random.integers(0, 2**bits, (45, 192), "uint8") for bits in (8, 4)]
    scales, zeros = random.uniform(1, 2, (45, 3)).astype("float32"), steps[1][:, :3]
    floats = random.standard_normal((192, 45), "float32")

    def body(x):
        parameters = const(scales), const(zeros), 1, "float32", 64, True
        weights = [op.permute_dims(dequantize_blocks(const(q), *parameters)) for q in steps]
        return [op.matmul(x, each) for each in (*weights, const(floats))]

    x = random.integers(-127, 128, (11, 192))
    x[:, ::64] = 127
    run = on_arm(with_quantization(graph(x.shape, body), "int8"), processor, tmp_path)
    *exact, rounded = run(x, "float32").reshape(3, len(x), -1)
    for got, q in zip(exact, steps, strict=True):
        expected = x @ ((q - zeros.repeat(64, 1).astype(float)) * scales.repeat(64, 1)).T
        np.testing.assert_allclose(got, expected, atol=1e-6 * np.abs(expected).max())
    error = np.linalg.norm(rounded - x @ floats) / np.linalg.norm(x @ floats)
    assert 0.001 < error < 0.02
