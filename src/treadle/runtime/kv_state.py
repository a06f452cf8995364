"""TVM's paged key-value cache, as numbered sequences of the pages of `paging.py`.

A program announces a step with `begin_forward`. A compiled function then asks once for the step's
`tables`, and its layers attend with no further call. The kernel trusts those tables, so every rule
that keeps it inside the pages is checked here.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import numpy as np

from treadle.errors import BadTypeError, BadValueError, Error, UnsupportedError
from treadle.runtime import paging
from treadle.runtime.paging import PAGE, Pages, Run, Tile
from treadle.runtime.rotary import Rotary
from treadle.runtime.tensor import Tensor, as_array

CREATE, TABLES = "treadle.paged_kv_cache_create", "treadle.paged_kv_cache_tables"
POSITIONS = "vm.builtin.attention_kv_cache_get_query_positions"
NO_WINDOW = 1 << 62
_SLIDING_WINDOW, _SLIDING_THETA = 1024, 10000
"""What TVM gives a layer of the kind "mha_sliding". They are Gemma 3's."""


class Limits(NamedTuple):
    max_batch_size: int
    max_total_seq_len: int
    prefill_chunk_size: int
    page_size: int
    """Only the unit in which free room is reported."""


class Heads(NamedTuple):
    """What a cache and the kernels that use it must agree on."""

    queries: int
    keys: int
    depth: int
    dtype: str
    layer_bytes: int
    """Of one layer in a page."""

    def __str__(self) -> str:
        return f"{self.queries} query and {self.keys} key heads of {self.depth} {self.dtype}"


class Tables(NamedTuple):
    """What the layers of a step read. One that `slides` takes the last two."""

    tiles: Any
    pages: Any
    turns: Any
    partners: Any
    slides: Any
    sliding_turns: Any
    windows: Any
    """For each tile, how many keys a query sees."""


@dataclass(frozen=True)
class _Sequence:
    pages: Pages
    window: int
    sinks: int = 0
    gaps: Mapping[int, int] = field(default_factory=dict)
    """For each layer that a step did not run, the first position that it lacks."""

    def cut(self, length: int) -> _Sequence:
        gaps = {layer: position for layer, position in self.gaps.items() if position < length}
        return replace(self, pages=self.pages.cut(length), gaps=gaps).checked()

    @property
    def first_seen(self) -> int:
        """The position at which the next token's window starts."""
        return max(self.pages.length + 1 - self.window, 0)

    def checked(self) -> _Sequence:
        if not self.pages.holds(self.first_seen):
            raise BadValueError(
                f"the sequence would need its keys from position {self.first_seen} on, which have "
                f"left its sliding window"
            )
        return self


@dataclass(frozen=True)
class _Step:
    runs: Mapping[int, Run]
    tokens: int
    pending: set[int]
    """The layers that have not been run."""


class _Addresses(Tensor):
    """Keeps the pages alive while a kernel has their addresses, whatever becomes of the cache."""

    __slots__ = ("runs",)
    runs: Sequence[Run]


class KVState:
    """One thread at a time may use it. A call that fails changes nothing."""

    def __init__(
        self, limits: Limits, layers: int, heads: Heads, rotary: Rotary, sliding: Sequence[int]
    ) -> None:
        """A window holds for the layers in `sliding`, or if there are none for all."""
        for name, limit in limits._asdict().items():
            if limit < 1:
                raise BadValueError(f"a cache's {name} must be positive, not {limit}")
        self._limits, self._layers, self._heads, self._rotary = limits, layers, heads, rotary
        self._slides = np.isin(range(layers), sliding or range(layers))
        self._window, self._sliding_rotary = NO_WINDOW, rotary
        if sliding:
            self._window = _SLIDING_WINDOW
            self._sliding_rotary = rotary.plain(_SLIDING_THETA)
        self._sequences: dict[int, _Sequence] = {}
        self._step: _Step | None = None

    # Sequences

    def clear(self) -> None:
        """Remove every sequence, and give up the step if there is one."""
        self._sequences, self._step = {}, None

    def add_sequence(self, seq_id: int) -> None:
        pages = Pages(self._layers * self._heads.layer_bytes)
        self._sequences[self._unused(seq_id)] = _Sequence(pages, self._window)

    def remove_sequence(self, seq_id: int) -> None:
        self._idle(seq_id)
        del self._sequences[seq_id]

    def fork_sequence(self, parent_seq_id: int, child_seq_id: int, fork_pos: int = -1) -> None:
        """The child shares the parent's first `fork_pos` tokens, or for -1 all of them."""
        parent, child = self._idle(parent_seq_id), self._unused(child_seq_id)
        length = parent.pages.length
        if not -1 <= _integer(fork_pos, "a position") <= length:
            raise BadValueError(f"a sequence of {length} tokens cannot be forked at {fork_pos}")
        shared = replace(parent, pages=parent.pages.forked())
        self._sequences[child] = shared.cut(length if fork_pos == -1 else int(fork_pos))
        self._sequences[parent_seq_id] = shared

    def popn(self, seq_id: int, n: int) -> None:
        """Forget a sequence's last tokens."""
        length = (sequence := self._idle(seq_id)).pages.length
        if not 0 <= _integer(n, "a count of tokens") <= length:
            raise BadValueError(f"cannot pop {n} tokens from a sequence of {length}")
        self._sequences[seq_id] = sequence.cut(length - int(n))

    def enable_sliding_window_for_seq(
        self, seq_id: int, sliding_window_size: int, attn_sink_size: int
    ) -> None:
        """From now on, each of the sequence's queries sees only so many keys, its own included."""
        window, sinks = (
            _integer(sliding_window_size, "a window"),
            _integer(attn_sink_size, "a sink"),
        )
        if not max(sinks, 0) < window:
            raise BadValueError(f"a window must be positive and above its {sinks} sinks: {window}")
        changed = replace(self._idle(seq_id), window=min(window, NO_WINDOW), sinks=sinks)
        self._sequences[seq_id] = changed.checked()

    def _unused(self, seq_id: int) -> int:
        if (number := _integer(seq_id, "the id of a sequence")) in self._sequences:
            raise BadValueError(f"the cache has a sequence {number} already")
        return number

    def _idle(self, seq_id: int) -> _Sequence:
        if _integer(seq_id, "the id of a sequence") not in self._sequences:
            raise BadValueError(f"the cache has no sequence {seq_id}")
        if self._step is not None and seq_id in self._step.runs:
            raise Error(f"the sequence {seq_id} is in a step: call kv_state_end_forward first")
        return self._sequences[seq_id]

    # Queries

    def empty(self) -> bool:
        return not self._sequences

    def get_total_sequence_length(self) -> int:
        return sum(sequence.pages.length for sequence in self._sequences.values())

    def get_num_available_pages(self) -> int:
        room = self._limits.max_total_seq_len - _held(self._sequences)
        return room // self._limits.page_size

    # Steps

    def begin_forward(
        self, seq_ids: Sequence[int], append_lengths: Sequence[int], token_tree: object = None
    ) -> None:
        """Make room for so many more tokens in each sequence. The step takes them in this order."""
        if token_tree is not None:
            raise UnsupportedError("the paged cache has no tree attention, so takes no token tree")
        if self._step is not None:
            raise Error("the last step has not ended: call kv_state_end_forward first")
        ids, counts = _integers(seq_ids, "seq_ids"), _integers(append_lengths, "append_lengths")
        if not len(set(ids)) == len(ids) == len(counts) or min(counts, default=0) < 1:
            raise BadValueError(
                f"a step takes distinct sequences and a positive count of tokens for each, not "
                f"{ids} and {counts}"
            )
        self._require("max_batch_size", len(ids), "sequences in one step")
        self._require("prefill_chunk_size", sum(counts), "tokens in one step")
        self._require("max_total_seq_len", sum(counts), "tokens in one step")
        runs, sequences = {}, dict(self._sequences)
        for seq_id, count in zip(ids, counts, strict=True):
            old = self._idle(seq_id)
            if old.sinks > 0 and old.pages.length + count > old.window:
                raise UnsupportedError(
                    f"the sequence {seq_id} would outgrow its window of {old.window}, and the "
                    f"paged cache keeps no attention sinks: give the window 0 of them"
                )
            pages = old.pages.evicted(old.first_seen if self._slides.all() else 0).grown(count)
            runs[seq_id] = Run(pages, old.pages.length, pages.length)
            sequences[seq_id] = replace(old, pages=pages)
        if self.get_total_sequence_length() + sum(counts) > self._limits.max_total_seq_len:
            self._require("max_total_seq_len", _held(sequences), "tokens in the cache")
        self._sequences, self._step = sequences, _Step(runs, sum(counts), {*range(self._layers)})

    def end_forward(self) -> None:
        step, self._step = self._open(), None
        for seq_id, run in step.runs.items():
            sequence = self._sequences[seq_id]
            gaps = {**dict.fromkeys(step.pending, run.start), **sequence.gaps}
            self._sequences[seq_id] = replace(sequence, gaps=gaps)

    def get_query_positions(self) -> Tensor:
        """Of the step's tokens, each in its own sequence."""
        ranges = [np.arange(run.start, run.end) for run in self._open().runs.values()]
        return Tensor(np.concatenate(ranges).astype(np.int32))

    def tables(self, sizes: Sequence[int], *heads: Any) -> tuple[Tensor, ...]:
        """The step's `Tables`, for a count of tokens and then some layers."""
        step, (tokens, *layers) = self._open(), sizes
        if heads != self._heads:
            raise BadValueError(f"a cache for {self._heads} cannot serve {Heads(*heads)}")
        if tokens != step.tokens:
            raise BadValueError(
                f"kv_state_begin_forward announced {step.tokens} tokens, but attention got {tokens}"
            )
        if beyond := [layer for layer in layers if not 0 <= layer < self._layers]:
            raise BadValueError(f"a cache of {self._layers} layers has no layer {beyond[0]}")
        for seq_id in step.runs:
            gaps = self._sequences[seq_id].gaps
            if lacking := [layer for layer in layers if layer in gaps]:
                raise Error(
                    f"the sequence {seq_id} has no keys in layer {lacking[0]} from position "
                    f"{gaps[lacking[0]]} on, since that step ended before the layer ran: drop "
                    f"those tokens with kv_state_popn"
                )
        runs = list(step.runs.values())
        tiles, addresses = paging.tables(runs)
        pages = _Addresses(addresses)
        pages.runs = runs
        turns = {
            rotary: Tensor(np.concatenate([rotary.turns(run.start, run.end) for run in runs]))
            for rotary in {self._rotary, self._sliding_rotary}
        }
        windows = np.array([self._sequences[seq_id].window for seq_id in step.runs], np.int64)
        of_tokens = windows.repeat([run.end - run.start for run in runs])
        step.pending.difference_update(layers)
        tables = Tables(
            tiles=Tensor(tiles),
            pages=pages,
            turns=turns[self._rotary],
            partners=Tensor(self._rotary.partners),
            slides=Tensor(self._slides),
            sliding_turns=turns[self._sliding_rotary],
            windows=Tensor(of_tokens[Tile(*tiles.T).token]),
        )
        return tuple(tables)

    def _open(self) -> _Step:
        if self._step is None:
            raise Error("the cache is in no step: call kv_state_begin_forward first")
        return self._step

    def _require(self, limit: str, count: int, what: str) -> None:
        if count > (most := getattr(self._limits, limit)):
            raise BadValueError(f"{count} {what} are beyond the cache's {limit} of {most}")


def _held(sequences: Mapping[int, _Sequence]) -> int:
    """How many tokens the pages hold. A page that sequences share counts once."""
    filled: dict[int, int] = {}
    for sequence in sequences.values():
        for number, page in enumerate(sequence.pages.pages):
            tokens = min(sequence.pages.length - number * PAGE, PAGE)
            filled[id(page)] = max(filled.get(id(page), 0), tokens)
    return sum(tokens for page, tokens in filled.items() if page != id(paging.EVICTED))


def _integer(value: object, what: str) -> int:
    if not isinstance(value, Integral):
        raise BadTypeError(f"{what} is an integer, not {value!r}")
    return int(value)


def _integers(values: object, what: str) -> list[int]:
    if not isinstance(values, Sequence):
        raise BadTypeError(f"{what} is a ShapeTuple, not {values!r}")
    return [_integer(value, f"each of {what}") for value in values]


def _create(limits: Sequence[int], description: str, factors: Any = None) -> KVState:
    """`factors` are longrope's, for each pair of features: the long ones, then any short ones."""
    layers, heads, rope, *sliding = json.loads(description)
    if factors is not None:
        given, pairs = as_array(factors).reshape(-1), rope["width"] // 2
        long, short = (given[:pairs], given[pairs:]) if len(given) == 2 * pairs else (given, given)
        rope["scaling"] |= {"long_factor": long, "short_factor": short}
    return KVState(Limits(*limits), layers, Heads(*heads), Rotary(**rope), sliding)


def _method(name: str) -> Callable[..., Any]:
    method = getattr(KVState, name)
    signature = inspect.signature(method)

    def call(cache: object = None, *args: Any) -> Any:
        if not isinstance(cache, KVState):
            raise BadTypeError(f"expected a paged key-value cache, not {type(cache).__name__}")
        try:
            signature.bind(cache, *args)
        except TypeError as error:
            raise BadTypeError(f"the cache's {name}: {error}") from None
        return method(cache, *args)

    return call


def _refusal(name: str, reason: str) -> Callable[..., NoReturn]:
    def call(*args: Any) -> NoReturn:
        raise UnsupportedError(f"Treadle leaves out {name}: {reason}")

    return call


_STEPS = "clear add_sequence remove_sequence fork_sequence popn begin_forward end_forward"
_OF_ATTENTION = """empty get_total_sequence_length get_num_available_pages get_query_positions
enable_sliding_window_for_seq"""
_NO_KERNELS = "the cache holds no kernels, so use TIRPagedKVCache and its methods in an nn.Module"
_REFUSED = {
    "paged_attention_kv_cache_create": _NO_KERNELS,
    "attention_kv_cache_attention_with_fused_qkv": _NO_KERNELS,
    "attention_kv_cache_debug_get_kv": "only the kernel knows the layout of a page",
    "attention_kv_cache_commit_accepted_token_tree_nodes": "there is no tree attention",
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    CREATE: _create,
    TABLES: _method("tables"),
    **{f"vm.builtin.kv_state_{name}": _method(name) for name in _STEPS.split()},
    **{f"vm.builtin.attention_kv_cache_{name}": _method(name) for name in _OF_ATTENTION.split()},
    **{f"vm.builtin.{name}": _refusal(name, reason) for name, reason in _REFUSED.items()},
}
