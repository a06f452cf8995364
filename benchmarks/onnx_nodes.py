"""Run ONNX's node tests, and say of each whether it passes, is refused, is wrong or crashes.

    python benchmarks/onnx_nodes.py                       # all of them
    python benchmarks/onnx_nodes.py 'resize|^test_lstm'   # those whose names match
    python benchmarks/onnx_nodes.py --docs docs/onnx.md   # and rewrite the table there

The tests are those whose inputs and outputs are tensors of a supported type, less the random,
training and `ai.onnx.ml` ones. Each is held to its own tolerance, as ONNX's runner would hold it.
A miss is disputed if ONNX Runtime gives Treadle's result, and not the test's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import textwrap
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import treadle
from treadle import onnx_backend
from treadle.errors import InternalError
from treadle.frontend.onnx.reading import DTYPES

VERDICTS = ("pass", "refused", "rounding", "disputed", "wrong", "crash")
ROUNDING_STEPS = 4
"""A miss is only rounding within so many steps of the type, at the output's largest magnitude."""
BEGIN, END = "<!-- begin: benchmarks/onnx_nodes.py -->", "<!-- end: benchmarks/onnx_nodes.py -->"

Outcome = tuple[str, str]
"""A verdict, and what there is to say about it."""


def selected(pattern: str = "") -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some expected values overflow on purpose
        cases = load_model_tests(kind="node")
    return [case for case in cases if re.search(pattern, case.name) and _is_in_scope(case)]


def _is_in_scope(case: TestCase) -> bool:
    graph = case.model.graph
    return (
        all(info.type.tensor_type.elem_type in DTYPES for info in (*graph.input, *graph.output))
        and not any(re.search(r"\.ml$|training", node.domain) for node in graph.node)
        and not re.search("bernoulli|training_dropout", case.name)
    )


def _array(value: object) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _runner(model: onnx.ModelProto, target: str) -> Callable[[dict], Sequence]:
    """The CPU is tested through ONNX's own interface, which has no name for OpenCL."""
    if target == "cpu":
        return onnx_backend.prepare(model, cache=False).run
    compiled = treadle.compile(model, target=target, cache=False)
    return lambda feed: list(compiled.run(feed).values())


def outcome(case: TestCase, target: str = "cpu") -> Outcome:
    try:
        run = _runner(case.model, target)
        for inputs, outputs in case.data_sets:
            names = (info.name for info in case.model.graph.input)
            feed = dict(zip(names, map(_array, inputs), strict=False))
            actual, expected = run(feed), list(map(_array, outputs))
            try:
                Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
            except AssertionError as error:
                return _miss(case, feed, actual, expected), " ".join(str(error).split())
    except Exception as error:
        is_clean = isinstance(error, treadle.Error) and not isinstance(error, InternalError)
        return "refused" if is_clean else "crash", f"{type(error).__name__}: {error}"
    return "pass", ""


def _miss(case: TestCase, feed: dict, actual: Sequence, expected: Sequence) -> str:
    if all(map(_differs_by_rounding, actual, expected)):
        return "rounding"
    with suppress(Exception):  # ONNX Runtime refuses many of the tests, with classes of its own
        second = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feed)
        if all(map(_differs_by_rounding, actual, second)):
            return "disputed"
    return "wrong"


def _differs_by_rounding(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    dtype = DTYPES[onnx.helper.np_dtype_to_tensor_dtype(expected.dtype)]
    if not dtype.is_float:
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    bound = ROUNDING_STEPS * float(dtype.finfo.eps) * largest
    return np.allclose(actual, expected, rtol=0, atol=bound, equal_nan=True)


def outcomes(cases: Sequence[TestCase], target: str = "cpu") -> Iterator[Outcome]:
    """The tests run in another process, which is replaced if one of them brings it down."""
    waiting = iter(cases)
    while True:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            try:
                for case in waiting:
                    yield worker.submit(outcome, case, target).result()
                return
            except BrokenProcessPool:
                yield "crash", "the process died"


def table(cases: Sequence[TestCase], verdicts: Sequence[str]) -> str:
    """By operator. A test of an expanded function body counts for the operator that it defines."""
    named = {case.name: case.model.graph.node[-1].op_type for case in cases}
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    for case, verdict in zip(cases, verdicts, strict=True):
        tally[named.get(case.name.partition("_expanded")[0], named[case.name])][verdict] += 1
    passed, total = verdicts.count("pass"), len(verdicts)
    whole = [f"{name} ({n['pass']})" for name, n in sorted(tally.items()) if set(n) == {"pass"}]
    rows = [
        f"| {' | '.join([name, *(str(n[verdict] or '') for verdict in VERDICTS)])} |"
        for name, n in sorted(tally.items())
        if set(n) != {"pass"}
    ]
    summary = (
        f"With onnx {onnx.__version__}, **{passed:,} of {total:,} pass ({passed / total:.1%})**. "
        f"These operators pass all their tests, whose number is in brackets:"
    )
    listed = textwrap.fill(", ".join(name.replace(" ", "~") for name in whole) + ".", 100)
    heading = f"| operator | {' | '.join(VERDICTS)} |\n|{' --- |' * (1 + len(VERDICTS))}"
    paragraphs = textwrap.fill(summary, 100), listed.replace("~", " "), "These do not:"
    return "\n\n".join([*paragraphs, "\n".join([heading, *rows])])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--docs", type=Path, help="a page whose table is to be rewritten")
    parser.add_argument("--verbose", action="store_true", help="list the tests that pass, too")
    options = parser.parse_args()
    cases, verdicts, last = selected(options.pattern), [], time.perf_counter()
    for case, (verdict, detail) in zip(cases, outcomes(cases, options.target), strict=True):
        verdicts.append(verdict)
        seconds, last = time.perf_counter() - last, time.perf_counter()
        if verdict != "pass" or options.verbose:
            reason = textwrap.shorten(detail, 400)
            print(f"{verdict:8} {seconds:5.1f} s  {case.name}  {reason}", flush=True)
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in VERDICTS))
    if options.docs:
        before, _, rest = options.docs.read_text().partition(BEGIN)
        after = rest.partition(END)[2]
        options.docs.write_text(f"{before}{BEGIN}\n\n{table(cases, verdicts)}\n\n{END}{after}")
    return int("wrong" in verdicts or "crash" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
