"""Embed sentences with MiniLM, and compare the result and its speed with ONNX Runtime's.

python examples/embed.py ["A sentence." "Another one." ...]
"""

import sys
import time
import timeit

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import treadle

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the windowsill.",
    "A kitten naps in the sun by the window.",
    "Interest rates rose again this quarter.",
    "Borrowing money has become more expensive.",
]


def tokenize(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([e.ids for e in encodings], np.int64),
        "attention_mask": np.array([e.attention_mask for e in encodings], np.int64),
        "token_type_ids": np.array([e.type_ids for e in encodings], np.int64),
    }


def pooled(hidden, mask):
    """One unit vector for each sentence: the direction of the mean of its tokens."""
    total = (hidden * mask[..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def milliseconds(run):
    time.sleep(0.2)  # lets the other engine's threads stop spinning
    return 1000 * np.median(timeit.repeat(run, number=1, repeat=50))


def main(sentences):
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    print(f"Compiling {REPOSITORY} ...", end=" ", flush=True)
    start = time.perf_counter()
    model = treadle.compile(path)
    print(f"{time.perf_counter() - start:.1f} s\n")

    feed = tokenize(sentences)
    hidden = model.run(feed)["last_hidden_state"]
    vectors = pooled(hidden, feed["attention_mask"])
    print("Cosine similarities:")
    for sentence, row in zip(sentences, vectors @ vectors.T, strict=True):
        print(*(f"{similarity:6.2f}" for similarity in row), " ", sentence)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [expected] = session.run(None, feed)
    print(f"\nLargest difference from ONNX Runtime: {np.abs(hidden - expected).max():.1e}")
    print(f"Treadle:      {milliseconds(lambda: model.run(feed)):6.2f} ms")
    print(f"ONNX Runtime: {milliseconds(lambda: session.run(None, feed)):6.2f} ms")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
