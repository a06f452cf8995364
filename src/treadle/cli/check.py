"""`treadle check`: compares a model with a reference, and says where they part."""

import math
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.cli.feeds import blaming_guesses, make_feed, parse_dims
from treadle.cli.opening import (
    locate,
    open_model,
    require_sizes,
    require_source,
)
from treadle.cli.options import (
    Cache,
    Dims,
    Inputs,
    Json,
    Quantize,
    Sizes,
    Source,
    Target,
    Threads,
    Tolerance,
    examples,
)
from treadle.cli.report import Record, described, show
from treadle.errors import BadValueError, Error
from treadle.ir.late import late
from treadle.runtime.progress import progress_bar

if TYPE_CHECKING:
    from treadle.inspection.check import Check, Comparison
    from treadle.inspection.quantization import QuantizationCheck

EXAMPLES = examples(
    "check model.onnx --size sequence_length=128",
    "check model.pt2 --input x=cat.npy --tolerance 1e-3 --json",
    "check model.onnx --quantize int8 --input inputs.npz",
)
_TOP_LAYERS = 10

_check = late("treadle.inspection.check:Check")
_quantization_check = late("treadle.inspection.quantization:QuantizationCheck")


def check(
    source: Source,
    dim: Dims = None,
    size: Sizes = None,
    inputs: Inputs = None,
    tolerance: Tolerance = None,
    quantize: Quantize = None,
    target: Target = "cpu",
    threads: Threads = None,
    cache: Cache = True,
    as_json: Json = False,
) -> None:
    """Compare with ONNX Runtime or PyTorch. Names the first node and pass that differ.

    With --quantize, compare with the unquantised build, and name the layers that cost most.
    """
    dims, sizes = parse_dims(dim or []), parse_dims(size or [], "--size")
    path = require_source(locate(source))
    model = open_model(path, dims, target, threads, cache, quantize)
    require_sizes(model, sizes)
    feed = make_feed(model.inputs, inputs or [], sizes)
    with blaming_guesses(feed, inputs or []):
        results = model.run(deepcopy(feed))  # which it may write to
    comparison = open_check(path, dims, target, feed, tolerance, quantize, cache)
    gaps = comparison.differences(results)
    report: dict[str, Any] = {
        "inputs": [described(*item) for item in feed.items()],
        "outputs": [described(name, results[name]) | {"difference": gaps[name]} for name in gaps],
        "check": verdict(comparison, gaps),
    }
    has_passed, findings = report["check"]["passed"], []
    try:
        with progress_bar():
            if quantize:
                findings = _attribute(comparison, report, None if as_json else _TOP_LAYERS)
            elif not has_passed:
                findings = _locate(comparison, report)
    except Error as error:
        findings = [f"the search for the cause stopped: {error}"]
        report["search"] = {"stopped": str(error)}
    show(report, as_json)
    if not has_passed:
        raise Error("\n".join([complaint(comparison, gaps), *findings]))


def open_check(
    path: Path,
    dims: Mapping[str, int],
    target: str,
    feed: Mapping[str, Any],
    tolerance: float | None,
    quantize: str | None,
    cache: bool,
) -> Any:
    """A `QuantizationCheck` if a format is named, and otherwise a `Check`."""
    if tolerance is not None and not tolerance >= 0:
        raise BadValueError(f"the tolerance is a number that is not negative, not {tolerance}")
    given = require_source(path), dims, target, feed, tolerance
    return _quantization_check(*given, quantize, cache) if quantize else _check(*given)


def verdict(comparison: "Comparison", gaps: Mapping[str, float]) -> Record:
    worst = max(gaps.values(), default=0.0)
    return {
        "reference": comparison.title,
        "difference": worst,
        "tolerance": comparison.tolerance,
        "passed": not comparison.is_wrong(worst),
    }


def complaint(comparison: "Comparison", gaps: Mapping[str, float]) -> str:
    wrong = ", ".join(repr(name) for name, gap in gaps.items() if comparison.is_wrong(gap))
    return f"{comparison.title} gives other values for {wrong}"


def _attribute(
    comparison: "QuantizationCheck", report: dict[str, Any], most: int | None
) -> list[str]:
    """Add to the report the layers that harm the worst output most, and give the first in words."""
    if not report["outputs"]:
        return []
    output = max(report["outputs"], key=lambda record: record["difference"])["name"]
    layers = comparison.layers(output)
    total = math.hypot(*(layer.error for layer in layers))
    report["attribution"] = {"output": output, "quantized_layers": len(layers), "combined": total}
    report["layers"] = [
        {
            "name": ", ".join(layer.nodes),
            "operator": layer.operator,
            "error_alone": layer.error,
            "share": (layer.error / (total or 1)) ** 2,
        }
        for layer in layers[:most]
    ]
    return [f"the layer that costs most is {report['layers'][0]['name']!r}"] if total else []


def _locate(comparison: "Check", report: dict[str, Any]) -> list[str]:
    """Add to the report what each search finds, and give that in words."""
    findings = []
    if near := comparison.first_node():
        name, operator = near.node.name, near.node.operator
        report["first_node"] = {"name": name, "operator": operator, "difference": near.difference}
        findings.append(f"the first node that differs is {name!r} ({operator})")
    if step := comparison.first_pass(near):
        report["first_pass"] = {"name": step.name, "difference": step.difference}
        findings.append(
            "no pass changed the answer: it differs as imported"
            if step.name == "imported"
            else f"the first pass that changed the answer is {step.name}"
        )
    return findings or ["a fresh build agrees: try --no-cache, and look for a random operator"]
