"""Random sequences of primitives must keep a program's results, or be refused.

TREADLE_FUZZ=FIRST:LAST chooses the seeds, and `-s` shows how often each primitive was accepted.
"""

import os
import random
from collections import Counter

import pytest

from treadle import tir
from treadle.analysis import verify_well_formed
from treadle.errors import ScheduleError
from treadle.schedule import Schedule

SEEDS = range(*map(int, os.environ.get("TREADLE_FUZZ", "0:60").split(":")))
RANKS = {
    "dense": 4,
    "matmul": 3,
    "convolution": 5,
    "attention": 3,
    "softmax": 2,
    "chain": 2,
    "totals": 3,
}
tried, accepted = Counter(), Counter()


class Fuzzer:
    """Each `try_` method takes one step with random arguments on a random block."""

    def __init__(self, sch, rng):
        self.sch, self.rng = sch, rng

    def blocks(self, parent="root"):
        found = self.sch.get_child_blocks(parent)
        return found + [inner for block in found for inner in self.blocks(block)]

    def pick(self, options):
        if not options:
            raise ScheduleError("there is nothing to choose from")
        return self.rng.choice(options)

    def loop(self, block):
        return self.pick(self.sch.get_loops(block))

    def buffer(self, block, kind):
        regions = getattr(self.sch.get(block), f"{kind}s")
        index = self.pick(range(len(regions)))
        return index, regions[index].buffer

    def index_map(self, shape):
        """A permutation, which may also cut one axis in two, join two, or reverse one."""
        order = self.rng.sample(range(len(shape)), len(shape))
        change, factor = self.rng.choice(["cut", "join", "flip", None]), self.rng.choice([2, 3, 4])

        def mapped(*old):
            new, sizes = [old[k] for k in order], [shape[k] for k in order]
            if change == "cut" and new:
                return [new[0] // factor, *new[1:], new[0] % factor]
            if change == "join" and len(new) > 1:
                return [new[0] * sizes[1] + new[1], *new[2:]]
            return [sizes[0] - 1 - new[0], *new[1:]] if change == "flip" and new else new

        return mapped

    def try_split(self, block):
        factors = [self.rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(self.rng.choice([2, 2, 3]))]
        factors[self.rng.choice([0, 0, 0, 1])] = None
        self.sch.split(self.loop(block), factors, preserve_unit_iters=self.rng.random() < 0.7)

    def try_fuse(self, block):
        loops = self.sch.get_loops(block)
        first = self.pick(range(len(loops) - 1))
        self.sch.fuse(*loops[first : first + self.rng.choice([2, 2, 3])])

    def try_reorder(self, block):
        loops = self.sch.get_loops(block)
        self.sch.reorder(*self.rng.sample(loops, self.pick(range(2, len(loops) + 1))))

    def try_add_unit_loop(self, block):
        self.sch.add_unit_loop(self.pick([block, *self.sch.get_loops(block)]))

    def try_parallel(self, block):
        self.sch.parallel(self.loop(block))

    def short_loop(self, block):
        loops = [(loop, self.sch.get(loop).extent) for loop in self.sch.get_loops(block)]
        return self.pick([loop for loop, n in loops if isinstance(n, tir.IntImm) and n.value <= 8])

    def try_vectorize(self, block):
        self.sch.vectorize(self.short_loop(block))

    def try_unroll(self, block):
        self.sch.unroll(self.short_loop(block))

    def try_compute_at(self, block):
        loop = self.loop(self.pick(self.sch.get_consumers(block)))
        self.sch.compute_at(block, loop, self.rng.random() < 0.3, self.rng.choice([-1, -2]))

    def try_reverse_compute_at(self, block):
        loop = self.loop(self.pick(self.sch.get_producers(block)))
        self.sch.reverse_compute_at(block, loop, self.rng.random() < 0.3, self.rng.choice([-1, -2]))

    def try_compute_inline(self, block):
        self.sch.compute_inline(block)

    def try_reverse_compute_inline(self, block):
        self.sch.reverse_compute_inline(block)

    def some_consumers(self, block):
        return [c for c in self.sch.get_consumers(block) if self.rng.random() < 0.2]

    def try_cache_read(self, block):
        readers = self.rng.choice([None, [block]])
        self.sch.cache_read(block, self.buffer(block, "read")[0], "global", readers)

    def try_cache_write(self, block):
        index, _ = self.buffer(block, "write")
        self.sch.cache_write(block, index, "global", self.some_consumers(block))

    def try_set_scope(self, block):
        self.sch.set_scope(block, self.buffer(block, "write")[0], "local")

    def try_decompose_reduction(self, block):
        self.sch.decompose_reduction(block, self.loop(block))

    def try_rfactor(self, block):
        self.sch.rfactor(self.loop(block), self.rng.choice([0, -1]))

    def try_blockize(self, block):
        self.sch.blockize(self.loop(block), self.rng.random() < 0.5)

    def try_merge(self, block):
        other = self.pick(self.blocks())
        pairs = zip(self.sch.get_loops(block), self.sch.get_loops(other), strict=False)
        self.sch.merge(*self.pick(list(pairs)))

    def try_loop_partition(self, block):
        self.sch.loop_partition(self.loop(block), [self.rng.choice([1, 2, 3]), None])

    def try_reindex(self, block):
        kind = self.rng.choice(["read", "write"])
        self.sch.reindex(block, (kind, self.buffer(block, kind)[0]))

    def try_cache_inplace(self, block):
        self.sch.cache_inplace(block, 0, "local")

    def try_transform_layout(self, block):
        index, buffer = self.buffer(block, "write")
        if buffer in self.sch.mod["main"].buffer_map.values():
            raise ScheduleError("the layout of a parameter is part of the result")
        options = self.rng.choice([{"pad_value": 0.0}, {"assume_injective_transform": True}])
        self.sch.transform_layout(block, ("write", index), self.index_map(buffer.shape), **options)

    def try_transform_block_layout(self, block):
        shape = [axis.dom.extent for axis in self.sch.get(block).iter_vars]
        self.sch.transform_block_layout(block, self.index_map(shape))


WEIGHTS = {"split": 3, "reorder": 3, "compute_at": 8, "reverse_compute_at": 8, "parallel": 3}
WEIGHTS |= dict.fromkeys(
    ["merge", "reverse_compute_inline", "cache_inplace", "rfactor", "decompose_reduction"], 3
)
STEPS = [name.removeprefix("try_") for name in vars(Fuzzer) if name.startswith("try_")]


@pytest.mark.parametrize("seed", SEEDS)
def test_accepted_steps_keep_the_result(programs, seed):
    rng = random.Random(seed)
    kind = rng.choice(list(RANKS))
    extents = [1, 2, 3, 4, 5, 6, 7, 8, 11, 13][: 16 - 5 * RANKS[kind] // 2]
    sizes = [rng.choice([*extents, *"mn"]) for _ in range(RANKS[kind])]
    sizes = [f"{s}{k}" if isinstance(s, str) else s for k, s in enumerate(sizes)]
    program = getattr(programs, kind)(*sizes)
    sch = Schedule(program.func, error_render_level="fast")
    fuzzer, left = Fuzzer(sch, rng), rng.randint(5, 20)
    while left:
        [step] = rng.choices(STEPS, [WEIGHTS.get(step, 1) for step in STEPS])
        before = sch.mod["main"]
        tried[step] += 1
        try:
            getattr(fuzzer, f"try_{step}")(rng.choice(fuzzer.blocks()))
        except ScheduleError:
            assert sch.mod["main"] is before
        else:
            accepted[step] += 1
            left -= 1
    cases = [{name: rng.choice(extents) for name in program.sizes} for _ in range(3)]
    try:
        verify_well_formed(sch.mod)
        program.check(sch, cases[0], compiled=False)
        if seed % 3 == 0:
            program.check(sch, *cases[: 3 if program.sizes else 1])
    except Exception as error:
        error.add_note(f"{kind}{sizes} {cases}\n{sch.trace.simplified(False)}\n{sch.mod.script()}")
        raise


def test_every_primitive_was_accepted():
    print({step: f"{accepted[step]}/{tried[step]}" for step in STEPS})
    assert len(SEEDS) < 60 or not tried or set(accepted) == set(STEPS)
