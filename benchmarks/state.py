"""The time of one step of decoding against the length of the cache, with and without `state`.

    python benchmarks/state.py

The model is the attention of one layer of SmolLM2-360M, as ONNX's `Attention` and as
`GroupQueryAttention`. Everything runs on one thread.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime

import treadle

LENGTHS, STEPS = (64, 512, 4096, 16384), 30
HEADS, GROUPS, DEPTH = 15, 5, 64
NODES = {
    "Attention": f"""Attention<q_num_heads = {HEADS}, kv_num_heads = {GROUPS}, is_causal = 1>
        (q, k, v, "", past_k, past_v)""",
    "GroupQueryAttention": f"""com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {GROUPS}>(q, k, v, past_k, past_v, last, total)""",
}


def layer(node: str) -> onnx.ModelProto:
    new, past = f"float[1, n, {GROUPS * DEPTH}]", f"float[1, {GROUPS}, p, {DEPTH}]"
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        main (float[1, n, {HEADS * DEPTH}] q, {new} k, {new} v, int32[1] last, int32 total,
              {past} past_k, {past} past_v) => (float[] y, float[] present_k, float[] present_v) {{
            y, present_k, present_v = {node}
        }}""")


def microseconds(step: Callable[[dict[str, Any]], object], held: int, grows: bool) -> float:
    random, times = np.random.default_rng(0), []
    widths = {"q": HEADS * DEPTH, "k": GROUPS * DEPTH, "v": GROUPS * DEPTH}
    feed = {name: random.standard_normal((1, 1, n), np.float32) for name, n in widths.items()}
    for done in range(STEPS):
        last = held + done * grows
        feed |= {"last": np.array([last], np.int32), "total": np.array(last + 1, np.int32)}
        start = time.thread_time()
        step(feed)
        times.append(time.thread_time() - start)
    return 1e6 * float(np.median(times))


def compare(name: str) -> None:
    source, options = layer(NODES[name]), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(source.SerializeToString(), options)
    tied, plain = treadle.compile(source, state="auto"), treadle.compile(source)
    for held in LENGTHS:
        cache = np.random.default_rng(1).standard_normal((1, GROUPS, held, DEPTH), np.float32)
        past = {"past_k": cache, "past_v": -cache}
        tied.state.update(past)
        times = (
            microseconds(tied.run, held, grows=True),
            microseconds(lambda feed, past=past: plain.run(feed | past), held, grows=False),
            microseconds(lambda feed, past=past: session.run(None, feed | past), held, grows=False),
        )
        print(f"| `{name}` | {held:,} | " + " | ".join(f"{t:,.0f}" for t in times) + " |")


if __name__ == "__main__":
    treadle.set_num_threads(1)
    print("| operator | positions | with `state` | fed by hand | ONNX Runtime, fed by hand |")
    for operator in NODES:
        compare(operator)
