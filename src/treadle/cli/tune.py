"""`treadle tune`: searches for faster schedules, which later compilations then use."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from treadle.cli.feeds import blaming_guesses, make_feed, parse_dims
from treadle.cli.opening import locate, open_kernels, require_sizes
from treadle.cli.options import (
    Dims,
    Inputs,
    Json,
    Quantize,
    Sizes,
    Source,
    Target,
    Threads,
    examples,
)
from treadle.cli.report import Record, described, show, show_table
from treadle.errors import BadValueError
from treadle.ir.late import late
from treadle.runtime.program import ValueSpec
from treadle.runtime.progress import progress_bar

if TYPE_CHECKING:
    from treadle.driver.tune import Outcome
    from treadle.tuning.search import Task

EXAMPLES = examples(
    "tune model.onnx --budget 300",
    "tune model.onnx --budget 60 --size sequence_length=128 --threads 4",
)
_OTHER_SIZES: list[Callable[[int], int]] = [lambda n: math.ceil(n / 4), lambda n: 2 * n + 1]
"""From the sizes that are tuned for to those at which the model must not get slower."""

_tune, _directory = late("treadle.driver.tune:tune"), late("treadle.runtime.store:tuning_directory")


def tune(
    source: Source,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to spend, once compiled.")
    ] = 60.0,
    dim: Dims = None,
    size: Sizes = None,
    inputs: Inputs = None,
    quantize: Quantize = None,
    target: Target = "cpu",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Search for faster schedules, which compilations then use. Ctrl-C ends the search early."""
    if not 0 < budget < math.inf:
        raise BadValueError(f"the budget is a positive number of seconds, not {budget}")
    dims, sizes = parse_dims(dim or []), parse_dims(size or [], "--size")
    with progress_bar():
        kernels = open_kernels(locate(source), dims, target, threads, quantize)
        model = kernels.probed.model
        require_sizes(model, sizes)
        feed = make_feed(model.inputs, inputs or [], sizes)
        with blaming_guesses(feed, inputs or []):
            model.run(feed)
        outcome: Outcome = _tune(kernels, feed, list(_other_feeds(model.inputs, feed)), budget)
    rows = [_row(task, outcome) for task in outcome.tasks]
    report = {
        "inputs": [described(*item) for item in feed.items()],
        "tuning": {
            "trials": sum(row["trials"] for row in rows),
            "failed": sum(row["failed"] for row in rows),
            "kept": len(outcome.confirmation.kept),
            "interrupted": outcome.was_interrupted,
            "database": str(_directory()),
        },
        "latency": {
            "before_ms": 1e3 * outcome.profile.typical.seconds,
            "speedup": 1 / outcome.confirmation.ratio,
        },
    }
    show(report | {"kernels": rows if as_json else []}, as_json)
    if not as_json:
        header = "ms", "trials", "speedup", "kernel", "outcome"
        show_table(header, [_cells(row) for row in rows if row["trials"]], numbers=3)


def _other_feeds(specs: Sequence[ValueSpec], feed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    sizes: dict[str, int] = {}
    for spec in specs:
        extents = feed[spec.name] if spec.kind == "shape" else np.shape(feed[spec.name])
        sizes |= {k: n for k, n in zip(spec.shape, extents, strict=False) if isinstance(k, str)}
    for change in _OTHER_SIZES:
        if (changed := {name: change(n) for name, n in sizes.items()}) != sizes:
            with suppress(BadValueError):  # they are too large, or too little is known of them
                yield make_feed(specs, [], changed)


def _row(task: "Task", outcome: "Outcome") -> Record:
    confirmation = outcome.confirmation
    return {
        "name": task.names[0],
        "ms": 1e3 * task.seconds,
        "trials": len(task.verdicts),
        "failed": task.verdicts.count("failed"),
        "speedup": 1 / confirmation.ratios.get(task, 1.0),
        "choices": dict(task.winner.choices) if task.winner else {},
        "outcome": confirmation.refusals.get(task, "kept") if task.winner else "unbeaten",
    }


def _cells(row: Record) -> list[str]:
    choices = "; ".join(f"{decision}: {answer}" for decision, answer in row["choices"].items())
    outcome = f"kept {choices or 'the default'}" if row["outcome"] == "kept" else row["outcome"]
    return [f"{row['ms']:.3f}", str(row["trials"]), f"{row['speedup']:.2f}", row["name"], outcome]
