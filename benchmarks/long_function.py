"""Check that the time for each step is linear in the length of a Relax function.

    python benchmarks/long_function.py

A function of 2,000 chained bindings and one of 20,000 go through each step, at Python's default
recursion limit. An edit through `DataflowBlockRewrite` should take the same time in both.
"""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

from treadle import relax, tir
from treadle.ir.structural import assert_structural_equal, structural_hash
from treadle.relax.binding_rewrite import DataflowBlockRewrite
from treadle.relax.dead_bindings import remove_all_unused
from treadle.script import from_source

EDITS = 500


def build(length: int) -> relax.Function:
    """A chain of additions, whose second half is unused."""
    x = relax.Var("x", relax.TensorStructInfo([tir.Var("n", "int64"), 16], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            chain = [x]
            for _ in range(length - 1):
                chain.append(builder.emit(chain[-1] + x))
            result = builder.emit_output(chain[length // 2])
        builder.emit_func_output(result)
    return builder.finalize()["main"]


def edit(editor: DataflowBlockRewrite, variables: list[relax.Var]) -> None:
    for var in variables:
        editor.replace_all_uses(var, editor.add(var + var, is_dfvar=True))


def measure(length: int) -> dict[str, float]:
    """The processor time of each step, in seconds."""
    seconds: dict[str, float] = {}

    def timed(name: str, step: Callable[..., Any], *args: Any) -> Any:
        gc.collect()
        start = time.process_time()
        result = step(*args)
        seconds[name] = time.process_time() - start
        return result

    func = timed("build", build, length)
    parsed = timed("parse", from_source, timed("print", func.script))
    timed("compare", assert_structural_equal, parsed, func)
    timed("hash", structural_hash, func)
    swept = timed("remove unused", remove_all_unused, func)
    assert len(swept.body.bindings) == length // 2 + 1
    seconds["all"] = sum(seconds.values())
    editor = DataflowBlockRewrite(func.body.blocks[0], func)
    timed(f"{EDITS} edits", edit, editor, [binding.var for binding in func.body.bindings[:EDITS]])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="each step counts its best round")
    rounds = [(measure(2_000), measure(20_000)) for _ in range(parser.parse_args().rounds)]
    print(f"{'':14}{'2,000':>10}{'20,000':>10}{'ratio':>8}")
    for step in rounds[0][0]:
        short, long = (min(pair[side][step] for pair in rounds) for side in (0, 1))
        print(f"{step:14}{short * 1e3:7.0f} ms{long * 1e3:7.0f} ms{long / short:7.1f}×")


if __name__ == "__main__":
    main()
