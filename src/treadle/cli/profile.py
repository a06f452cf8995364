"""`treadle profile`: a table of a model's kernels, and their calls in Chrome's trace format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.feeds import blaming_guesses, make_feed, parse_dims
from treadle.cli.opening import locate, open_kernels, require_sizes
from treadle.cli.options import (
    Dims,
    Inputs,
    Json,
    Quantize,
    Seconds,
    Sizes,
    Source,
    Target,
    Threads,
    examples,
)
from treadle.cli.outputs import sparing
from treadle.cli.report import Record, described, save_text, show, show_table
from treadle.inspection.tables import (
    PLAIN_LOOPS,
    PROFILE_FIGURES,
    PROFILE_LEGEND,
    figures,
    printable,
    signature,
)
from treadle.ir.late import late
from treadle.runtime.progress import progress_bar

if TYPE_CHECKING:
    from treadle.driver.kernels import Kernels
    from treadle.tuning.probes import Run
    from treadle.tuning.profile import KernelProfile, Profile
    from treadle.tuning.roofline import Roofline

EXAMPLES = examples(
    "profile model.onnx --size sequence_length=128 --threads 2",
    "profile model.onnx --trace trace.json",
)
_NAME_WIDTH = 44
_TOP_ROWS = 15

_measure = late("treadle.tuning.profile:Profile.measure")
_roofline = late("treadle.tuning.roofline:Roofline")


def profile(
    source: Source,
    dim: Dims = None,
    size: Sizes = None,
    inputs: Inputs = None,
    seconds: Seconds = 2.0,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Save a typical run, for Perfetto or Chrome."),
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help=f"List every kernel, not only the {_TOP_ROWS} hottest.")
    ] = False,
    quantize: Quantize = None,
    target: Target = "cpu",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time each kernel, against what this machine can do."""
    dims, sizes = parse_dims(dim or []), parse_dims(size or [], "--size")
    with sparing(path := locate(source), inputs or [], trace), progress_bar():
        kernels = open_kernels(path, dims, target, threads, quantize)
        kernels.probed  # noqa: B018 - compiled now, while the bar shows
    report, typical = measure(kernels, sizes, inputs or [], seconds)
    if trace:
        save_text(trace, _trace(typical))
    show(report if as_json else report | {"kernels": []}, as_json)
    if not as_json:
        _show_kernels(report["kernels"], None if every else _TOP_ROWS)


def _show_kernels(rows: Sequence[Record], most: int | None) -> None:
    """Each row's operands get a line of their own, under the kernel's name."""
    shown, lines = rows[:most], []
    for row in shown:
        cells = [*figures(row), row["bound"], _title(row)]
        lines += [cells, [*[""] * (len(cells) - 1), f"  {signature(row)}"]]
    show_table([*PROFILE_FIGURES, "bound", "kernel (nodes)"], lines, numbers=len(PROFILE_FIGURES))
    if rest := rows[len(shown) :]:
        share = sum(row["share"] for row in rest)
        print(f"  and {len(rest)} more, with {share:.1%} of the time, which --all lists")
    print(PROFILE_LEGEND)


def measure(
    kernels: "Kernels", sizes: Mapping[str, int], inputs: Sequence[str], seconds: float
) -> tuple[dict[str, Any], "Run"]:
    """The command's report, and the run that took the median time."""
    require_sizes(kernels.probed.model, sizes)
    feed = make_feed(kernels.probed.model.inputs, inputs, sizes)
    with blaming_guesses(feed, inputs):
        measured: Profile = _measure(kernels.probed, kernels.mod, feed, seconds)
    machine: Roofline = _roofline(kernels.cpu)
    report = {
        "inputs": [described(*item) for item in feed.items()],
        "machine": {"peak_gflops": machine.peak / 1e9, "memory_gbs": machine.bandwidth() / 1e9},
        "latency": {
            "median_ms": 1e3 * measured.typical.seconds,
            "in_kernels_ms": 1e3 * measured.seconds,
            "runs": measured.runs,
        },
        "kernels": [_row(kernel, measured, machine) for kernel in measured.kernels],
    }
    return report, measured.typical


def _row(kernel: "KernelProfile", whole: "Profile", machine: "Roofline") -> Record:
    bound, least = max(whole.bounds(kernel, machine).items(), key=lambda item: item[1])
    return {
        "name": kernel.name,
        "sizes": {size.name: value for size, value in kernel.sizes.items()},
        "operands": list(map(asdict, kernel.work.operands)),
        "has_plain_loops": kernel.has_plain_loops,
        "nodes": kernel.nodes,
        "calls": len(kernel.calls),
        "ms": 1e3 * kernel.seconds,
        "share": kernel.seconds / whole.seconds,
        "gflops": kernel.operations / kernel.seconds / 1e9,
        "gbs": kernel.traffic / kernel.seconds / 1e9,
        "roofline": least / kernel.seconds,
        "bound": bound,
    }


def _title(row: Record) -> str:
    """Exporters name a node by its path, of which the end says most."""
    first, *others = row["nodes"] or [""]
    shortened = first if len(first) <= _NAME_WIDTH else f"...{first[3 - _NAME_WIDTH :]}"
    more = f" and {len(others)} more" * bool(others)
    nodes = f" ({printable(shortened)}{more})" * bool(first)
    return printable(row["name"]) + f" {PLAIN_LOOPS}" * bool(row["has_plain_loops"]) + nodes


def _trace(run: "Run") -> str:
    spans = [("run", 0.0, run.seconds, list[str]())]
    spans += [(e.site.name, e.start, e.seconds, e.nodes) for e in run.events]
    events = [
        {"name": name, "ph": "X", "ts": 1e6 * start, "dur": 1e6 * seconds, "pid": 1, "tid": 1}
        | {"args": {"nodes": nodes}}
        for name, start, seconds, nodes in spans
    ]
    return json.dumps({"traceEvents": events})
