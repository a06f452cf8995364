"""ONNX Runtime's functions that act on the whole process."""

from __future__ import annotations

import random

import numpy as np

from treadle.runtime.builtins import RANDOM_KEY
from treadle.runtime.registry import register_global_func
from treadle.runtime.tensor import Tensor
from treadle.runtime.threads import set_num_threads


def set_seed(seed: int) -> None:
    """From now on, random operators with no seed of their own draw one series for each `seed`."""
    keys = random.Random(int(seed))

    def next_key(purpose: str) -> Tensor:
        return Tensor(np.array(keys.getrandbits(64), np.uint64))

    register_global_func(RANDOM_KEY, next_key, override=True)


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    if intra_op_num_threads > 0:
        set_num_threads(intra_op_num_threads)


def set_default_logger_severity(severity: int) -> None:
    """Treadle logs through Python's `logging`, which has its own levels."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Treadle logs through Python's `logging`, which has its own levels."""


def disable_telemetry_events() -> None:
    """Treadle sends none."""


def enable_telemetry_events() -> None:
    """Treadle has none to send."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Treadle finds CUDA's libraries itself, when it first needs them."""
