"""`treadle show`: a model's program at one stage of its compilation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli import profile, report
from treadle.cli.feeds import parse_dims
from treadle.cli.opening import locate, require_source, set_threads
from treadle.cli.options import (
    Dims,
    Inputs,
    Json,
    Mesh,
    Quantize,
    Seconds,
    Shard,
    Sizes,
    Source,
    Target,
    Threads,
    examples,
)
from treadle.cli.outputs import sparing
from treadle.cli.ranks import parse_sharding
from treadle.errors import Error
from treadle.ir.late import late
from treadle.runtime.progress import progress_bar

if TYPE_CHECKING:
    from treadle.driver.stages import Stages
    from treadle.inspection.page import Page

EXAMPLES = examples(
    "show model.onnx --stage FuseOps --kernel main",
    "show model.onnx --stage trace",
    "show model.onnx --stage asm --kernel layer_norm",
    "show model.onnx --stage sharding --mesh 8 --shard auto",
    "show model.onnx --html model.html --size sequence_length=128",
)

_stages = late("treadle.driver.stages:Stages")
_account = late("treadle.driver.sharding:account_of")
_page = late("treadle.inspection.page:Page")


def show(
    source: Source,
    stage: Annotated[
        str | None,
        typer.Option(
            help="imported, sharding, kernels, trace, scheduled, lowered, llvm, asm, a pass, "
            "or for a GPU source.",
            show_default="kernels",
        ),
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show only this function.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the stages, in order.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html",
            help="Write one page instead: the graph, its fusion, each pass's changes, a profile.",
        ),
    ] = None,
    dim: Dims = None,
    size: Sizes = None,
    inputs: Inputs = None,
    seconds: Seconds = 2.0,
    mesh: Mesh = None,
    shard: Shard = None,
    quantize: Quantize = None,
    target: Target = "cpu",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Print a model at any stage, from its graph to its assembly."""
    if html and (stage or kernel or listing):
        raise typer.BadParameter("--html shows it all, and takes no --stage, --kernel or --list")
    if not html and (size or inputs):
        raise typer.BadParameter("--size and --input are for the profile of --html")
    if (mesh or shard) and stage != "sharding":
        raise typer.BadParameter("--mesh and --shard are for --stage sharding")
    if quantize is not None and stage == "sharding":
        raise typer.BadParameter("--stage sharding comes before each rank quantises its part")
    stages: Stages = _stages(target)
    if listing:
        report.show({"stages": [{"name": name} for name in stages.names]}, as_json)
        return
    set_threads(threads)
    path, dims, stage = require_source(locate(source)), parse_dims(dim or []), stage or "kernels"
    if html:
        sizes = parse_dims(size or [], "--size")
        with sparing(path, inputs or [], html), progress_bar():
            page: Page = _page(path, target, dims, quantize)
            notes, rows = _profile(page, sizes, inputs or [], seconds)
            text = page.html(path.name, notes, rows)
        report.save_text(html, text)
        report.show({"page": {"saved": str(html), "has_profile": bool(rows)}}, as_json)
        return
    if stage == "sharding":
        with progress_bar():
            account = _account(path, dims, target, **parse_sharding(mesh, shard))
        report.show(account, as_json)
        return
    with progress_bar():
        texts = stages.show(path, dims, stage, kernel, quantize)
    if as_json:
        report.show({"stage": stage, "texts": texts}, as_json)
        return
    comment = {"llvm": ";", "source": "//"}.get(stage, "#")
    for name, text in texts.items():
        print(report.escaped(f"{comment} {name!r}\n{text}\n" if len(texts) > 1 else text))


def _profile(
    page: "Page", sizes: Mapping[str, int], inputs: Sequence[str], seconds: float
) -> tuple[list[str], list[report.Record]]:
    """Notes and rows. A model that cannot run here, or on generated inputs, still has a page."""
    try:
        measured, _ = profile.measure(page.kernels, sizes, inputs, seconds)
    except Error as error:
        if sizes or inputs:
            raise
        return f"There is no profile: {error}".splitlines(), []
    fed = ", ".join(map(report.line_of, measured["inputs"])) or "none"
    notes = [
        f"Inputs: {fed}",
        "A run takes {median_ms:.4g} ms, the median of {runs}, and its kernels "
        "{in_kernels_ms:.4g} ms.".format_map(measured["latency"]),
        "This machine reaches {peak_gflops:.0f} GFLOP/s, and {memory_gbs:.0f} GB/s from "
        "memory.".format_map(measured["machine"]),
    ]
    return notes, measured["kernels"]
