"""For each primitive that keeps a program's meaning, a way to call it with random arguments."""

import contextlib

from steps import blocks_in
from tvm.script import tir as T

from treadle import tir
from treadle.errors import ScheduleError
from treadle.ir.traversal import find
from treadle.schedule import TensorIntrin
from treadle.schedule.intrinsics import dot_description

WEIGHTS = {}


def move(weight=1):
    """Those that are seldom legal are tried more often."""

    def register(method):
        WEIGHTS[method.__name__] = weight
        return method

    return register


def copy_intrinsic(width):
    @T.prim_func
    def desc(A: T.Buffer(width, "float32"), B: T.Buffer(width, "float32")):
        for i in range(width):
            with T.block("copy"):
                vi = T.axis.remap("S", [i])
                B[vi] = A[vi]

    @T.prim_func
    def impl(a: T.handle, b: T.handle):
        A = T.match_buffer(a, width, "float32", offset_factor=1)
        B = T.match_buffer(b, width, "float32", offset_factor=1)
        B[0:width] = A[0:width]

    TensorIntrin.register(f"copy_{width}", desc, impl, override=True)
    return f"copy_{width}"


COPIES = {width: copy_intrinsic(width) for width in (2, 3)}
DOTS = {depth: f"dot_{depth}" for depth in (2, 3)}
for depth, name in DOTS.items():
    plain = dot_description(("float32",) * 3, None, depth)
    TensorIntrin.register(name, plain, plain, override=True)


def is_window(region):
    return any(isinstance(axis.min, tir.Add) for axis in region.region)


def is_padding(block):
    return any(call.op is tir.builtin.IF_THEN_ELSE for call in find(tir.Call, block.body))


class Moves:
    """Each move works on a given block, and raises `ScheduleError` if it gets nowhere."""

    def __init__(self, sch, rng):
        self.sch, self.rng = sch, rng

    def blocks(self):
        return blocks_in(self.sch)

    def block_where(self, holds):
        return self.pick([block for block in self.blocks() if holds(self.sch.get(block))])

    def pick(self, options):
        if not options:
            raise ScheduleError("there is nothing to choose from")
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def loop(self, block):
        return self.pick(self.sch.get_loops(block))

    def short_loop(self, block):
        loops = [(loop, self.sch.get(loop).extent) for loop in self.sch.get_loops(block)]
        return self.pick([loop for loop, n in loops if isinstance(n, tir.IntImm) and n.value <= 8])

    def region(self, block, kind):
        return self.pick(list(enumerate(getattr(self.sch.get(block), f"{kind}s"))))

    def scratch(self, block):
        """A buffer that the block writes. The layout of a parameter is a part of the result."""
        index, region = self.region(block, "write")
        parameters = self.sch.mod["main"].buffer_map.values()
        return self.pick([] if region.buffer in parameters else [(index, region.buffer)])

    def scope(self):
        return self.pick(["global", "global", "local"])

    def index_map(self, shape, axes=None):
        """A permutation, which may also cut one axis in two, join two, or reverse one."""
        axes = range(len(shape)) if axes is None else axes
        order = self.rng.sample(axes, len(axes))
        change, factor = self.pick(["cut", "join", "flip", None]), self.pick([2, 3, 4])

        def mapped(*old):
            new, sizes = [old[k] for k in order], [shape[k] for k in order]
            if change == "cut" and new:
                return [new[0] // factor, *new[1:], new[0] % factor]
            if change == "join" and len(new) > 1:
                return [new[0] * sizes[1] + new[1], *new[2:]]
            return [sizes[0] - 1 - new[0], *new[1:]] if change == "flip" and new else new

        return mapped

    # Loops

    @move(4)
    def split(self, block):
        factors = [self.pick([1, 2, 3, 4, 5, 8]) for _ in range(self.pick([2, 2, 3]))]
        factors[self.pick([0, 0, 0, 1])] = None
        self.sch.split(self.loop(block), factors, preserve_unit_iters=self.chance(0.7))

    @move()
    def sampled_split(self, block):
        loop, sch = self.loop(block), self.sch
        samplers = [
            lambda: sch.sample_perfect_tile(loop, 2),
            lambda: sch.sample_partitioned_tile(loop, 3, 1, self.pick([1, 2])),
            lambda: [None, sch.sample_categorical([2, 3, 7], [0.5, 0.3, 0.2])],
        ]
        sch.split(loop, self.pick(samplers)())

    @move(2)
    def fuse(self, block):
        loops = self.sch.get_loops(block)
        first = self.pick(range(len(loops) - 1))
        self.sch.fuse(*loops[first : first + self.pick([2, 2, 3])])

    @move(4)
    def reorder(self, block):
        loops = self.sch.get_loops(block)
        self.sch.reorder(*self.rng.sample(loops, self.pick(range(2, len(loops) + 1))))

    @move(0.5)
    def add_unit_loop(self, block):
        self.sch.add_unit_loop(self.pick([block, *self.sch.get_loops(block)]))

    @move(2)
    def parallel(self, block):
        self.sch.parallel(self.loop(block))

    @move(0.5)
    def bind(self, block):
        self.sch.bind(self.loop(block), "blockIdx.x")

    @move(2)
    def vectorize(self, block):
        self.sch.vectorize(self.short_loop(block))

    @move(0.5)
    def unroll(self, block):
        self.sch.unroll(self.short_loop(block))

    @move(5)
    def merge(self, block):
        other = self.pick(self.blocks())
        pairs = zip(self.sch.get_loops(block), self.sch.get_loops(other), strict=False)
        self.sch.merge(*self.pick(list(pairs)))

    @move()
    def loop_partition(self, block):
        self.sch.loop_partition(self.loop(block), [self.pick([1, 2, 3]), None])

    # Where a block is computed

    @move(8)
    def compute_at(self, block):
        if self.chance(0.1):
            return self.sch.compute_at(block, self.sch.sample_compute_location(block))
        loop = self.loop(self.pick(self.sch.get_consumers(block)))
        return self.sch.compute_at(block, loop, self.chance(0.3), self.pick([-1, -2]))

    @move(8)
    def reverse_compute_at(self, block):
        loop = self.loop(self.pick(self.sch.get_producers(block)))
        self.sch.reverse_compute_at(block, loop, self.chance(0.3), self.pick([-1, -2]))

    @move(2)
    def compute_inline(self, block):
        self.sch.compute_inline(block)

    @move(3)
    def reverse_compute_inline(self, block):
        self.sch.reverse_compute_inline(block)

    @move(3)
    def fuse_reduction_epilogue(self, block):
        self.sch.fuse_reduction_epilogue(block, self.pick(self.sch.get_consumers(block)))

    @move(6)
    def rolling_buffer(self, block):
        if self.chance(0.8):
            consumer = self.block_where(lambda b: any(map(is_window, b.reads)))
            block = self.pick(self.sch.get_producers(consumer))
            with contextlib.suppress(ScheduleError):
                self.sch.compute_at(block, self.loop(consumer))
        self.sch.rolling_buffer(block, 0)

    # Copies

    @move()
    def cache_read(self, block):
        readers = self.pick([None, [block]])
        self.sch.cache_read(block, self.region(block, "read")[0], self.scope(), readers)

    @move()
    def cache_write(self, block):
        consumers = [c for c in self.sch.get_consumers(block) if self.chance(0.2)]
        self.sch.cache_write(block, self.region(block, "write")[0], self.scope(), consumers)

    @move(5)
    def cache_inplace(self, block):
        self.sch.cache_inplace(block, 0, "local")

    @move(2)
    def cache_index(self, block):
        self.sch.cache_index(block, "global", self.pick([0, 0, 1, 2]))

    @move()
    def read_at(self, block):
        self.sch.read_at(self.loop(block), block, self.region(block, "read")[0], self.scope())

    @move()
    def write_at(self, block):
        self.sch.write_at(self.loop(block), block, self.region(block, "write")[0], self.scope())

    @move()
    def reindex(self, block):
        kind = self.pick(["read", "write"])
        self.sch.reindex(block, (kind, self.region(block, kind)[0]))

    @move(2)
    def reindex_cache(self, block):
        kind, axes = self.pick(["read", "write"]), self.sch.get(block).iter_vars
        index, region = self.region(block, kind)
        used = [k for k, axis in enumerate(axes) if axis.var in set(tir.variables(region))]
        index_map = self.index_map([axis.dom.extent for axis in axes], used)
        getattr(self.sch, f"reindex_cache_{kind}")(block, index, self.scope(), index_map)

    # Reductions, tiles and padding

    @move(4)
    def decompose_reduction(self, block):
        self.sch.decompose_reduction(block, self.loop(block))

    @move(4)
    def rfactor(self, block):
        self.sch.rfactor(self.loop(block), self.pick([0, -1]))

    @move()
    def blockize(self, block):
        target = [block, *self.sch.get_consumers(block)[:1]] if self.chance(0.2) else None
        self.sch.blockize(target or self.loop(block), self.chance(0.5))

    @move(6)
    def tensorize(self, block):
        body = self.sch.get(block).body
        value = body.value if isinstance(body, tir.BufferStore) else None
        is_dot = isinstance(value, tir.Add) and isinstance(value.b, tir.Mul)
        kernels = DOTS if is_dot else COPIES if isinstance(value, tir.BufferLoad) else {}
        loop = self.pick(self.sch.get_loops(block)[-1:])
        extent = getattr(self.sch.get(loop).extent, "value", 1)
        width = self.pick([width for width in kernels if extent % width == 0])
        self.sch.tensorize(self.sch.split(loop, [None, width])[1], kernels[width])

    @move(3)
    def decompose_padding(self, block):
        block = self.block_where(is_padding) if self.chance(0.9) else block
        self.sch.decompose_padding(block, self.loop(block))

    @move(2)
    def pad_einsum(self, block):
        self.sch.pad_einsum(block, [self.pick([1, 1, 2, 4]) for _ in self.sch.get(block).iter_vars])

    # Layouts and attributes

    @move(2)
    def transform_layout(self, block):
        index, buffer = self.scratch(block)
        options = self.pick([{"pad_value": 0.0}, {"assume_injective_transform": True}])
        self.sch.transform_layout(block, ("write", index), self.index_map(buffer.shape), **options)

    @move(2)
    def transform_block_layout(self, block):
        shape = [axis.dom.extent for axis in self.sch.get(block).iter_vars]
        self.sch.transform_block_layout(block, self.index_map(shape))

    @move(0.5)
    def set_axis_separator(self, block):
        index, buffer = self.scratch(block)
        cut = self.pick(range(1, len(buffer.shape)))
        self.sch.set_axis_separator(block, ("write", index), [cut])

    @move(0.5)
    def set_scope(self, block):
        self.sch.set_scope(block, self.scratch(block)[0], "local")

    @move(0.5)
    def storage_align(self, block):
        index, buffer = self.scratch(block)
        self.sch.storage_align(block, index, self.pick(range(len(buffer.shape))), 8, 1)

    @move(0.3)
    def reorder_block_iter_var(self, block):
        count = len(self.sch.get(block).iter_vars)
        self.sch.reorder_block_iter_var(block, self.rng.sample(range(count), count))

    @move(0.3)
    def annotate(self, block):
        target = self.pick([block, *self.sch.get_loops(block)])
        self.sch.annotate(target, "note", 1)
        if self.chance(0.5):
            self.sch.unannotate(target, "note")
