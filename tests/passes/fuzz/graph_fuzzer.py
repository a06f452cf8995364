"""Compiles random graphs by the default pipeline and with no optimisation, and compares them.

python tests/passes/fuzz/graph_fuzzer.py 0 2000     # these seeds; the status is 1 if one fails
python tests/passes/fuzz/graph_fuzzer.py 17 --show  # one seed, with its program
"""

import argparse
import sys
import traceback

import numpy as np
from graph_pool import LARGEST, Pool, dtype_of, shape_of
from graph_steps import STEPS
from tvm.relax import transform as passes

from treadle import Error, tir
from treadle.arith.evaluation import evaluate
from treadle.backend import link
from treadle.driver.build import build
from treadle.driver.pipeline import get_pipeline
from treadle.ir.transform import PassContext
from treadle.relax.dpl.shorthand import make_fused_bias_activation_pattern
from treadle.relax.well_formed import problems
from treadle.target import Cpu, Target

MAX_ELEMENTS = 60_000
TOLERANCES = {"float16": 3e-2, "float32": 3e-4, "float64": 1e-9}
"""For the narrowest float in a graph, as a share of the largest value of an output."""

THEMES = {
    "image": {"convolution", "residual", "pooling", "join"},
    "sequence": {"dense", "spelled_attention", "spelled_norm", "spelled_activation", "heads"},
}
"""The steps that some graphs favour, on inputs large enough for every algorithm to be chosen."""

_PATTERNS = [
    (f"any.{name}", make_fused_bias_activation_pattern(f"relax.{name}"))
    for name in ("matmul", "add", "multiply", "nn.conv2d")
]
_EXPLICIT = "LegalizeOps RewriteDataflowReshape ToNonDataflow RemovePurityChecking CallTIRRewrite"
_REORDERINGS = (
    "AdjustMatmulOrder ExpandMatmulOfSum ReorderTakeAfterMatmul CombineParallelMatmul "
    "ReorderPermuteDimsAfterConcat"
)
STAGES = {
    "without dataflow": lambda: named("ToNonDataflow"),
    "zero": lambda: [get_pipeline("zero")],
    "default": lambda: [get_pipeline("default")],
    "grouped": lambda: named("LegalizeOps AnnotateTIROpPattern FuseOps"),
    "in place": lambda: named("DataflowUseInplaceCalls"),
    "sorted": lambda: [passes.TopologicalSort("breadth-first", "from-outputs")],
    "decomposed": lambda: named("DecomposeOpsForTraining CanonicalizeBindings"),
    "composite": lambda: [passes.FuseOpsByPattern(_PATTERNS), passes.MergeCompositeFunctions()],
    "channels last": lambda: [passes.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})],
    "blocked": lambda: [passes.ConvertLayout({"relax.nn.conv2d": ["NCHW4c", "OIHW4o"]})],
    "reordered": lambda: named(_REORDERINGS),
    "planned": lambda: named(
        f"{_EXPLICIT} StaticPlanBlockMemory LowerAllocTensor KillAfterLastUse"
    ),
}
"""What some of the graphs go through first, since a build takes a module at any stage."""


def named(names):
    return [getattr(passes, name)() for name in names.split()]


class RandomGraph:
    def __init__(self, seed):
        self.pool = pool = Pool(seed)
        self.theme = pool.pick(None, None, None, None, "image", *THEMES)
        with pool.builder.function("main"):
            with pool.builder.dataflow():
                pool.tensors.append(self._input())
                steps = pool.random.randint(2, 9)
                while len(pool.tensors) <= steps:
                    self._grow()
                others = pool.shuffled(pool.tensors[1:])[: pool.pick(0, 0, 1, 2)]
                result = pool.builder.emit_output([pool.tensors[-1], *others])
            pool.builder.emit_func_output(result, pool.params)
        self.mod = pool.builder.finalize()
        self.stage = pool.pick(*STAGES) if pool.chance(0.25) else None
        self.dtypes = {dtype_of(x) for x in pool.tensors}
        is_narrow = pool.chance(0.25) and "float16" not in self.dtypes
        self.target = "llvm -mcpu=generic" if is_narrow else "cpu"
        self.is_checked = pool.chance(0.3)

    def _input(self):
        pool = self.pool
        if self.theme:
            pool.sizes, pool.least = [tir.Var("n", "int64")][: pool.chance(0.4)], pool.pick(1, 5)
            channels = pool.pick(3, 16, 24, 40, 64, 72, 96, 104, 128)
            batch = pool.pick(1, 1, 2) if channels < 96 else 1
            free = [*pool.sizes, *(pool.pick(4, 7, 10, 13, 14, 16, 20) for _ in range(2))]
            length = pool.sizes[0] if pool.sizes else pool.pick(1, 7, 16, 25, 50, 97)
            is_image = self.theme == "image"
            shape = [batch, channels, *free[:2]] if is_image else [batch, length, channels]
            return pool.fed(shape, "float32")
        rank = pool.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4)
        names = pool.pick("", "", "n", "n", "nm")[:rank]
        pool.sizes = [pool.pick(tir.Var, tir.SizeVar)(name, "int64") for name in names]
        while True:
            shape = pool.shuffled([*pool.sizes, *(pool.extent() for _ in range(rank - len(names)))])
            if pool.elements(shape) < MAX_ELEMENTS // 3:
                return pool.fed(
                    shape, pool.pick(*["float32"] * 15, "float64", "float16", "int32", "int8")
                )

    def _grow(self):
        pool = self.pool
        x = pool.tensors[-1] if pool.chance(0.75) else pool.pick(*pool.tensors)
        shape, is_float = shape_of(x), dtype_of(x).startswith("float")
        fitting = [s for s in STEPS if len(shape) >= s[2] and (is_float or not s[3])]
        favoured = THEMES.get(self.theme, ())
        odds = [weight * (6 if step.__name__ in favoured else 1) for step, weight, *_ in fitting]
        [(step, *_)] = pool.random.choices(fitting, odds)
        try:
            result = step(pool, x, shape)
            result = result and pool.emit(result)
        except Error:
            return  # the operator refuses these operands, as it may
        known = result and result.struct_info.extents is not None
        if known and pool.elements(shape_of(result)) <= MAX_ELEMENTS:
            pool.tensors.append(result)

    def inputs(self):
        """Arguments for the least sizes, and for others."""
        pool = self.pool
        for low, high in [(pool.least, pool.least), (pool.least, LARGEST)][: 1 + bool(pool.sizes)]:
            sizes = {size: np.int64(pool.random.randint(low, high)) for size in pool.sizes}
            yield [
                pool.values([int(evaluate(n, sizes)) for n in x.struct_info.extents], dtype_of(x))
                for x in pool.params
            ]

    def plain(self):
        """One kernel for each operator, with no schedule, and with LLVM's optimisations off."""
        with PassContext(opt_level=0):
            mod = passes.LegalizeOps()(passes.DeadCodeElimination()(self.mod))
            return link(mod, Cpu.of(Target("cpu"))).function("main")

    def optimised(self):
        mod = self.mod
        for step in STAGES[self.stage]() if self.stage else ():
            with Target(self.target):
                mod = step(mod)
            assert problems(mod) == [], f"after {step.info.name}"
        with PassContext(config={"tir.instrument_bound_checkers": self.is_checked}):
            return build(mod, self.target).function("main")

    def check(self):
        tolerance = max(TOLERANCES.get(dtype, 0) for dtype in self.dtypes)
        plain, optimised = self.plain(), self.optimised()
        for inputs in self.inputs():
            kept = [array.copy() for array in inputs]
            for got, wanted in zip(optimised(inputs), plain(kept), strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                largest = np.abs(wanted[np.isfinite(wanted)].astype("float64")).max(initial=1)
                allowed = tolerance * largest if wanted.dtype.kind == "f" else 0
                np.testing.assert_allclose(got, wanted, rtol=0, atol=allowed)
            assert all(map(np.array_equal, inputs, kept)), "an input was overwritten"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--show", action="store_true", help="print each program and whole errors")
    options = parser.parse_args()
    seeds, failures = range(options.start, options.stop or options.start + 1), 0
    for seed in seeds:
        print(f"\rseed {seed} ", end="", file=sys.stderr, flush=True)  # in case it crashes
        try:
            graph = RandomGraph(seed)
            if options.show:
                print(passes.DeadCodeElimination()(graph.mod), graph.stage, graph.target, sep="\n")
            graph.check()
        except Exception as error:
            failures += 1
            summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            print(f"seed {seed}:", traceback.format_exc() if options.show else summary, flush=True)
    print(f"{len(seeds)} graphs, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
