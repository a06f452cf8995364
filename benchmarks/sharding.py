"""Compares a model on several one-thread ranks with the same model on one.

    python benchmarks/sharding.py [distilbert | smollm2] [--ranks 2] [--tokens 128]

It starts the ranks itself, unless `mpiexec` has. The two versions take turns, so both meet the same
load on the machine. It also checks the outputs, and counts collectives and weights.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from models import WORKLOADS, Workload, tokens

import treadle
from treadle.driver.sharding import account_of
from treadle.runtime.distributed import launch
from treadle.runtime.distributed.mpi import world

MODELS = {
    "distilbert": WORKLOADS["distilbert"],
    "smollm2": Workload(
        "smollm2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        partial(tokens, "input_ids", "attention_mask"),
        options={"use_cache": False, "dtype": "float32"},
    ),
}
TOLERANCE = 1e-4


def describe(path: Path, ranks: int) -> None:
    """The layers' weights are all but the embedding tables."""
    account = account_of(path, {}, "cpu", ranks, "auto")
    layers = [weight for weight in account["weights"] if "embed" not in weight["name"]]
    whole = sum(np.prod(w["shape"]) * np.dtype(w["dtype"]).itemsize for w in layers)
    print("collectives:", dict(Counter(record["kind"] for record in account["collectives"])))
    share = sum(weight["bytes_per_rank"] for weight in layers) / whole
    print(f"largest share of the layers' weights: {share:.1%}")


def seconds(model: treadle.Model, feed: dict[str, np.ndarray]) -> float:
    start = time.perf_counter()
    model.run(feed)
    return time.perf_counter() - start


def compare(path: Path, feed: dict[str, np.ndarray], ranks: int, rounds: int) -> None:
    treadle.set_num_threads(1)
    sharded = treadle.compile(path, mesh=ranks, shard="auto")
    whole = treadle.compile(path) if world().rank == 0 else None
    [result] = sharded.run(feed).values()
    alone, together = [], []
    for _ in range(rounds):
        if whole:
            alone.append(min(seconds(whole, feed) for _ in range(2)))
        together.append(min(seconds(sharded, feed) for _ in range(3)))
    if not whole:
        return
    [expected] = whole.run(feed).values()
    difference = np.abs(result - expected).max() / np.abs(expected).max()
    print(f"largest difference, over the largest magnitude: {difference:.1e}")
    if rounds:
        one, several = (1e3 * statistics.median(times) for times in (alone, together))
        print(f"1 rank: {one:.1f} ms; {ranks} ranks: {several:.1f} ms; {one / several:.2f}×")
    if not difference <= TOLERANCE:
        sys.exit("the sharded model gives other values")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=MODELS, default="distilbert")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15, help="0 only checks the outputs")
    options = parser.parse_args()
    workload = MODELS[options.model]
    if launch.is_rank():
        feed = workload.inputs(length=options.tokens)
        compare(workload.path(), feed, options.ranks, options.rounds)
    else:
        describe(workload.path(), options.ranks)
        sys.exit(launch.run_ranks(options.ranks, sys.argv))


if __name__ == "__main__":
    main()
