"""`treadle show`: a model's program at one stage of its compilation."""

from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli import report
from treadle.cli.feeds import parse_dims
from treadle.cli.opening import locate, progress_bar, require_source, set_threads
from treadle.cli.options import Dims, Json, Source, Target, Threads, examples
from treadle.ir.late import late

if TYPE_CHECKING:
    from treadle.driver.stages import Stages

EXAMPLES = examples(
    "show model.onnx --stage FuseOps --kernel main",
    "show model.onnx --stage trace",
    "show model.onnx --stage asm --kernel layer_norm",
)

_stages = late("treadle.driver.stages:Stages")


def show(
    source: Source,
    stage: Annotated[
        str,
        typer.Option(
            help="imported, kernels, trace, scheduled, lowered, llvm, asm, or the name of a pass."
        ),
    ] = "kernels",
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show only this function.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the stages, in order.")] = False,
    dim: Dims = None,
    target: Target = "cpu",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Print a model's program after any pass, or its kernels' schedules, LLVM IR or assembly."""
    stages: Stages = _stages(target)
    if listing:
        report.show({"stages": [{"name": name} for name in stages.names]}, as_json)
        return
    set_threads(threads)
    with progress_bar():
        texts = stages.show(require_source(locate(source)), parse_dims(dim or []), stage, kernel)
    if as_json:
        report.show({"stage": stage, "texts": texts}, as_json)
        return
    comment = ";" if stage == "llvm" else "#"
    for name, text in texts.items():
        print(f"{comment} {name!r}\n{text}\n" if len(texts) > 1 else text)
