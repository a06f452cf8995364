"""The arguments and options that the subcommands share."""

from typing import Annotated

import typer

Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An ONNX, .pt2 or TVMScript .py file, hf://OWNER/REPO/FILE, or a saved .treadle file.",
    ),
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=N", help="Pin a named size.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N", help="Run at this size, but leave it symbolic."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FILE|FILE.npz",
        help="Give an input, or an archive of them. The rest are generated.",
    ),
]
Mesh = Annotated[
    str | None, typer.Option(metavar="N[xN]", help="Spread the model over this many MPI ranks.")
]
Shard = Annotated[
    list[str] | None,
    typer.Option(metavar="auto|PATTERN=PLACEMENT", help="Which weights to split over the mesh."),
]
Target = Annotated[
    str, typer.Option(help="What to compile for: cpu, cuda, opencl, or as in 'llvm -mcpu=znver3'.")
]
Quantize = Annotated[
    str | None,
    typer.Option(metavar="int8|int4", help="Quantise the weights, which costs some precision."),
]
State = Annotated[
    list[str] | None,
    typer.Option(metavar="auto|OUTPUT=INPUT", help="Keep these outputs as the next call's inputs."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="How many threads run the model.")
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        help="The most that an output may differ, over its largest magnitude. With --quantize, "
        "both are root mean squares.",
        show_default="1e-4 for float32, 0.05 for int8, 0.5 for int4",
    ),
]
Seconds = Annotated[float, typer.Option(min=0, help="How long to measure for.")]
Cache = Annotated[bool, typer.Option(help="Reuse an earlier compilation of the same model.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def examples(*lines: str) -> str:
    """An epilog for `--help`. The backspace keeps its lines from being wrapped."""
    return "\n  treadle ".join(["\b\nExamples:", *lines])
