"""The process's thread pools. A pool's code comes with the first executable that needs it.

Executables share one pool, whose size may change. Those that have a number of threads of their own
share a pool of that size instead.
"""

from __future__ import annotations

import ctypes
import operator
import os
import threading

from treadle.errors import BadTypeError, BadValueError
from treadle.runtime import host
from treadle.runtime.native import Library
from treadle.runtime.systems import system

PARALLEL_FOR = "treadle_parallel_for_v1"
THREAD_COUNT = "treadle_threads_v1"
"""An int64 that kernels read. It is no part of the pool, which may come from an older artifact."""
_RESET, _RESIZE = "treadle_pool_reset_v1", "treadle_pool_resize_v1"
MAX_THREADS = 256

_pools: dict[int | None, tuple[Library, ctypes.c_int64]] = {}
"""Each with its `THREAD_COUNT`, by its fixed size. The one whose size may change is under None."""
_threads: int | None = None
_default_limit = MAX_THREADS
_lock = threading.RLock()


def num_threads() -> int:
    """How many threads a parallel loop may use, the caller among them."""
    if _threads is not None:
        return _threads
    for name in ("TREADLE_NUM_THREADS", "TVM_NUM_THREADS"):
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
                raise BadValueError(f"{name} must be from 1 to {MAX_THREADS}, not {text!r}")
            return int(text)
    return min(host.usable_cores(), _default_limit)


def set_num_threads(n: int) -> None:
    """Use `n` threads, the caller among them, in every model from its next call on."""
    global _threads
    if not hasattr(n, "__index__"):
        raise BadTypeError(f"the number of threads is an integer, not {type(n).__name__}")
    if not 1 <= n <= MAX_THREADS:
        raise BadValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    with _lock:
        _threads = operator.index(n)
        _resize()


def limit_default(n: int) -> None:
    """Use at most `n` threads unless the user has given a number, since others share the cores."""
    global _default_limit
    with _lock:
        _default_limit = min(n, MAX_THREADS)
        _resize()


def _resize(size: int | None = None) -> None:
    if size in _pools:
        pool, count = _pools[size]
        count.value = size or num_threads()
        pool.function(_RESIZE, None, ctypes.c_int64)(count)


def pool_symbols(pool_object: bytes, size: int | None = None) -> dict[str, int]:
    """The addresses that kernels import. `pool_object` is loaded, for good, if the pool is new."""
    with _lock:
        if size not in _pools:
            num_threads()  # which refuses a bad setting before there is a pool
            pool = Library([pool_object], [PARALLEL_FOR, _RESET, _RESIZE], {})
            _pools[size] = pool, ctypes.c_int64()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pools[size]))
            pool.function(_RESET, None)()
            _resize(size)
        pool, count = _pools[size]
        return {PARALLEL_FOR: pool.address(PARALLEL_FOR), THREAD_COUNT: ctypes.addressof(count)}


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for pool, _ in _pools.values():
        pool.function(_RESET, None)()


system.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork,
)
