"""The subcommands and their options. Each builds a report, which is printed as text or as JSON."""

import io
import os
import statistics
import sys
import time
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any

import typer

import treadle
from treadle.cli import check, generate, profile, stage, tune
from treadle.cli.feeds import blaming_guesses, make_feed, parse_dims, parse_state, save_arrays
from treadle.cli.opening import is_checkpoint, locate, open_language_model, open_model
from treadle.cli.options import (
    Cache,
    Dims,
    Inputs,
    Json,
    Mesh,
    Quantize,
    Seconds,
    Shard,
    Source,
    State,
    Target,
    Threads,
    Tolerance,
    examples,
)
from treadle.cli.outputs import sparing
from treadle.cli.ranks import on_ranks, parse_sharding
from treadle.cli.report import described, escaped, show, value_range
from treadle.errors import BadValueError, Error

app = typer.Typer(
    help="Compile deep-learning models to native code, and run them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.command(
    epilog=examples(
        "run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --check",
        "run model.treadle --input pixel_values=cat.npy -o outputs.npz",
        "run model.onnx --mesh 2 --shard auto",
    )
)
def run(
    context: typer.Context,
    source: Source,
    dim: Dims = None,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs as a .npz file.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--check", help="Compare with ONNX Runtime or PyTorch.")
    ] = False,
    tolerance: Tolerance = None,
    mesh: Mesh = None,
    shard: Shard = None,
    quantize: Quantize = None,
    target: Target = "cpu",
    threads: Threads = None,
    cache: Cache = True,
    as_json: Json = False,
) -> None:
    """Run a model once, and describe its outputs."""
    dims, path = parse_dims(dim or []), locate(source)
    sharding = parse_sharding(mesh, shard)
    with on_ranks(context, path, sharding["mesh"]) as reports, sparing(path, inputs or [], output):
        model = open_model(path, dims, target, threads, cache, quantize, **sharding)
        feed = make_feed(model.inputs, inputs or [], dims)
        with blaming_guesses(feed, inputs or []):
            results = model.run(deepcopy(feed) if compare else feed)  # which it may write to
    if not reports:
        return
    if output:
        save_arrays(output, results)
    report: dict[str, Any] = {
        "inputs": [described(name, array) for name, array in feed.items()],
        "outputs": [described(name, array) | value_range(array) for name, array in results.items()],
    }
    if compare:
        comparison = check.open_check(path, dims, target, feed, tolerance, quantize, cache)
        report["check"] = check.verdict(comparison, gaps := comparison.differences(results))
    show(report, as_json)
    if compare and not report["check"]["passed"]:
        raise Error(f"{check.complaint(comparison, gaps)}; `treadle check` finds the cause")


@app.command(
    "compile",
    epilog=examples(
        "compile model.onnx -o model.treadle",
        "compile model.onnx --quantize int8 -o model.treadle",
        "compile HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8 -o smol.treadle",
        "compile model.onnx --dim batch_size=1 -o model.so",
        "compile model.onnx --target 'llvm -mtriple=aarch64-linux-gnu' -o model.so",
    ),
)
def compile_model(
    context: typer.Context,
    source: Source,
    dim: Dims = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save as a .treadle file, or a .so with a C header."),
    ] = None,
    mesh: Mesh = None,
    shard: Shard = None,
    quantize: Quantize = None,
    state: State = None,
    target: Target = "cpu",
    threads: Threads = None,
    cache: Cache = True,
    as_json: Json = False,
) -> None:
    """Compile a model into the cache, or to a file. That runs without the compiler, or Python."""
    dims, path, is_language = parse_dims(dim or []), locate(source), is_checkpoint(source)
    sharding, start = parse_sharding(mesh, shard), time.perf_counter()
    header = output.with_suffix(".h") if output and output.suffix == ".so" else None
    if is_language and (dims or state or header):
        raise BadValueError("a language model takes no --dim or --state, and cannot be a C library")
    model: Any
    with on_ranks(context, path, sharding["mesh"]) as reports:
        with sparing(path, [], output, header):
            if is_language:
                model = open_language_model(source, target, threads, cache, quantize, **sharding)
            else:
                ties = parse_state(state)
                model = open_model(path, dims, target, threads, cache, quantize, ties, **sharding)
        summary: dict[str, Any] = {"seconds": time.perf_counter() - start}
        if output and header:
            summary |= {"saved": str(output), "header": str(treadle.export_library(model, output))}
        elif output:
            model.save(output)
            summary["saved"] = str(output)
    if not reports:
        return
    report: dict[str, Any]
    if is_language:
        report = {"model": {"context": model.context, "has_chat_template": model.has_chat_template}}
    else:
        sides = {"inputs": model.inputs, "outputs": model.outputs}
        report = {side: [described(x.name, x) for x in specs] for side, specs in sides.items()}
    show(report | {"compile": summary}, as_json)


@app.command(
    epilog=examples(
        "bench model.onnx --dim batch_size=1 --dim sequence_length=128 --threads 2",
        "bench model.treadle --seconds 10 --json",
    )
)
def bench(
    source: Source,
    dim: Dims = None,
    inputs: Inputs = None,
    seconds: Seconds = 2.0,
    quantize: Quantize = None,
    state: State = None,
    target: Target = "cpu",
    threads: Threads = None,
    cache: Cache = True,
    as_json: Json = False,
) -> None:
    """Measure how long a model takes to run."""
    dims = parse_dims(dim or [])
    model = open_model(locate(source), dims, target, threads, cache, quantize, parse_state(state))
    feed = make_feed(model.inputs, inputs or [], dims)
    initial, times = model.state.snapshot(), list[float]()
    with blaming_guesses(feed, inputs or []):
        model.run(feed)  # the first run pages in the weights and starts the threads
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        model.state.update(initial)  # the same inputs may not suit a later step
        start = time.perf_counter()
        model.run(feed)
        times.append(1000 * (time.perf_counter() - start))
    times.sort()
    latency = {
        "median_ms": statistics.median(times),
        "min_ms": times[0],
        "p90_ms": times[len(times) * 9 // 10],
        "runs": len(times),
    }
    show({"inputs": [described(*item) for item in feed.items()], "latency": latency}, as_json)


app.command(epilog=generate.EXAMPLES)(generate.generate)
app.command(epilog=profile.EXAMPLES)(profile.profile)
app.command(epilog=stage.EXAMPLES)(stage.show)
app.command(epilog=check.EXAMPLES)(check.check)
app.command(epilog=tune.EXAMPLES)(tune.tune)


def main(argv: list[str] | None = None) -> None:
    """Run the command and exit. An error of the user's is shown as its message alone."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may be in any alphabet, and Windows would give a pipe a code page of 256 letters.
        has_code_page = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
        encoding = "utf-8" if has_code_page else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        given = sys.argv[1:] if argv is None else argv
        app(given, prog_name="treadle", obj=given)  # else Typer expands `*` and `$X` on Windows
    except Error as error:
        print("error:", escaped(str(error)), file=sys.stderr)
        sys.exit(1)
