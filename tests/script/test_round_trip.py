"""Generated programs print as text that parses back to equal IR."""

import itertools
import math
import random

import numpy as np
import pytest

from treadle import relax, tir
from treadle.ir.module import IRModule, VDevice
from treadle.ir.structural import assert_structural_equal, structural_hash
from treadle.ir.type import PointerType, PrimType
from treadle.relax import op
from treadle.script import from_source

NAMES = ["x", "x", "x_1", "", "T", "R", "cls", "class", "a.b", "1st", "ﬁ", "fi", "größe", "range"]
NAMES += ["float", "None", "Module", "metadata", "part", 'q"\n', "__debug__"]
FLOATS = [0.0, -0.0, 1.0, -2.5, 0.1, 1e-40, 3e38, math.inf, -math.inf, math.nan]
ARITHMETIC = [tir.Add, tir.Sub, tir.Mul, tir.Div, tir.Mod, tir.FloorDiv, tir.FloorMod, tir.Min]
COMPARISONS = [tir.EQ, tir.NE, tir.LT, tir.LE, tir.GT, tir.GE]
NUMBERS = ["int32", "int64", "uint8", "float32", "float16"]


def check(program, **options):
    text = program.script(show_meta=True, **options)
    parsed = from_source(text, check_well_formed=False)
    assert_structural_equal(program, parsed)
    assert structural_hash(program) == structural_hash(parsed)


class TensorPrograms:
    """Builds with the constructors, so nothing is folded."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def var(self, dtype):
        return tir.Var(self.pick(NAMES), dtype)

    def constant(self, dtype):
        if dtype.startswith("float"):
            return tir.FloatImm(dtype, self.pick(FLOATS))
        negative = [-1, -(2**31)] if dtype.startswith("int") else []
        return tir.IntImm(dtype, self.pick([0, 1] if dtype == "bool" else [0, 1, 7, *negative]))

    def indices(self, buffer, known, depth=1):
        return [self.expr(self.pick(["int32", "int64"]), known, depth) for _ in buffer.shape]

    def expr(self, dtype, known, depth=3):
        def part(kind=dtype):
            return self.expr(kind, known, depth - 1)

        alike = [x for x in known if x.dtype == dtype]
        if depth <= 0 or self.random.random() < 0.2:
            return self.pick([self.constant(dtype), *(x for x in alike if isinstance(x, tir.Var))])
        other = self.pick(NUMBERS)
        forms = [
            lambda: tir.Cast(dtype, part(other)),
            lambda: tir.Select(part("bool"), part(), part()),
            lambda: tir.Call(dtype, "tir.if_then_else", [part("bool"), part(), part()]),
            lambda: tir.Call(dtype, "tir.call_extern", [self.pick(NAMES), part(other)]),
            lambda: tir.Call(dtype, self.pick(["tir.exp", "tir.floor", "tir.fabs"]), [part()]),
            lambda: tir.Call(dtype, "tir.shift_left", [part(), part()]),
            lambda: tir.Let(v := self.var(other), part(other), self.expr(dtype, [*known, v], 1)),
        ]
        if buffers := [x for x in alike if isinstance(x, tir.Buffer)]:
            forms.append(lambda: tir.BufferLoad(b := self.pick(buffers), self.indices(b, known, 0)))
        if dtype == "bool":
            forms += 3 * [
                lambda: self.pick(COMPARISONS)(part(other), part(other)),
                lambda: self.pick([tir.And, tir.Or])(part(), part()),
                lambda: tir.Not(part()),
            ]
        else:
            forms += 9 * [lambda: self.pick(ARITHMETIC)(part(), part())]
        return self.pick(forms)()

    def buffer(self, known, **given):
        sizes = [x for x in known if isinstance(x, tir.Var) and x.dtype in ("int32", "int64")]
        shape = [
            self.pick([8, tir.IntImm("int64", 4), *sizes]) for _ in range(self.pick([0, 1, 2]))
        ]
        unusual = self.pick(
            3 * [{}]
            + [{"offset_factor": 4}, {"elem_offset": 2}, {"data_alignment": 8}, {"scope": "shared"}]
            + [{"strides": [2] * len(shape)}, {"elem_offset": 0, "offset_factor": 8}]
        )
        dtype = self.pick([*NUMBERS, "bool"])
        return tir.decl_buffer(shape, dtype, self.pick(NAMES), **unusual, **given)

    def span(self, known, dtype=None):
        kinds = [dtype or self.pick(["int32", "int64"]) for _ in range(2)]
        start, extent = (self.expr(kind, known, 1) for kind in kinds)
        return tir.Range.from_min_extent(start, self.pick([extent, tir.IntImm(kinds[1], 1)]))

    def region(self, known):
        buffer = self.pick([x for x in known if isinstance(x, tir.Buffer)])
        return tir.BufferRegion(buffer, [self.span(known) for _ in buffer.shape])

    def annotations(self):
        values = [1, True, -0.5, math.inf, "a\\b", None, [1, [2]], {"k": tir.IntImm("int32", 1)}]
        return self.pick([{}, {}, {self.pick(NAMES): self.pick([*values, tir.StringImm("s")])}])

    def store(self, known):
        buffer = self.pick([x for x in known if isinstance(x, tir.Buffer)])
        value, indices = self.expr(buffer.dtype, known), self.indices(buffer, known)
        if not indices or self.random.random() < 0.7:
            return tir.BufferStore(buffer, value, indices)
        indices[-1] = tir.Ramp(indices[-1], self.pick([1, 1, 2]), 4)
        mask = self.pick([None, tir.Broadcast(self.expr("bool", known, 1), 4)])
        lanes = self.pick([tir.Broadcast(value, 4), tir.BufferLoad(buffer, indices, mask)])
        return tir.BufferStore(buffer, lanes, indices, mask)

    def loop(self, known, body):
        var = self.var(self.pick(["int32", "int64"]))
        span = self.pick([self.span(known, var.dtype), tir.Range(tir.IntImm(var.dtype, 4))])
        kind = self.pick([0, 0, 0, 1, 2, 3])
        step = self.pick([None, None, None, tir.IntImm(var.dtype, 1)])
        return tir.For(var, span.min, span.extent, kind, body(var), None, self.annotations(), step)

    def block(self, known, body):
        domains = [self.span(known, "int32") for _ in range(self.pick([0, 1, 2]))]
        axes = [tir.IterVar(d, self.var("int32"), self.pick([0, 2, 3, 4])) for d in domains]
        values = [self.expr("int32", known, 1) for _ in axes]
        allocated = [self.buffer(known) for _ in range(self.pick([0, 1]))]
        own = [*allocated, *(axis.var for axis in axes)]
        reads, writes = ([self.region(known + own)] * self.pick([0, 1]) for _ in range(2))
        init = self.pick([None, self.store(known)])
        parts = self.pick(NAMES), body(*own), init, allocated, [], self.annotations()
        predicate = self.pick([True, self.expr("bool", known, 1)])
        return tir.BlockRealize(values, predicate, tir.Block(axes, reads, writes, *parts))

    def stmt(self, known, depth=4):
        def body(*defined):
            return self.stmt([*known, *defined], depth - 1)

        if depth == 0:
            return self.pick([self.store(known), tir.Evaluate(self.expr("int32", known))])
        dtype, condition = self.pick(NUMBERS), self.expr("bool", known, 2)
        var, local = self.var(dtype), self.buffer(known)
        alias = self.buffer(known, data=self.var(PointerType(PrimType(dtype))))
        thread = tir.IterVar((0, 8), self.var("int32"), tir.IterVar.ThreadIndex, "threadIdx.x")
        forms = [
            lambda: tir.SeqStmt([body(), body()]),
            lambda: tir.SeqStmt([body(), tir.Evaluate(0)]),
            lambda: tir.LetStmt(var, self.expr(dtype, known), body(var)),
            lambda: tir.IfThenElse(condition, body(), self.pick([None, body()])),
            lambda: tir.While(condition, body()),
            lambda: tir.AssertStmt(condition, self.pick(NAMES), body()),
            lambda: tir.AttrStmt(self.pick([0, "s", *known]), "key", condition, body()),
            lambda: tir.AttrStmt(thread, "thread_extent", self.pick([8, 4]), body(thread.var)),
            lambda: tir.Allocate(
                alias.data, dtype, [8], condition, tir.DeclBuffer(alias, body(alias))
            ),
            lambda: tir.Allocate(
                local.data, local.dtype, local.shape, True, tir.DeclBuffer(local, body(local))
            ),
            *3 * [lambda: self.loop(known, body), lambda: self.block(known, body)],
        ]
        return self.pick(forms)()

    def function(self):
        scalars = [self.pick([tir.Var, tir.SizeVar])(self.pick(NAMES), t) for t in NUMBERS]
        buffers = [self.buffer([*scalars, self.var("int64")]) for _ in range(2)]
        attrs = {**self.annotations(), **self.pick([{}, {"global_symbol": self.pick(NAMES)}])}
        return tir.PrimFunc([*scalars, *buffers], self.stmt([*scalars, *buffers]), attrs=attrs)


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_tensor_programs(first):
    for seed in range(first, first + 20):
        check(TensorPrograms(seed).function(), syntax_sugar=seed % 4 != 0)


class GraphPrograms:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.builder = relax.BlockBuilder()
        self.callees = []

    def size(self):
        return self.pick([tir.Var, tir.SizeVar])(self.pick(NAMES), "int64")

    def value(self, tensors, n):
        x, y = self.pick(tensors), self.pick(tensors)
        scalar = relax.const(self.pick(FLOATS), "float32")
        extent = self.pick([n * 2, tir.Add(n, tir.IntImm("int64", 0)), tir.Div(n, n), 3])
        literals = [relax.ShapeExpr([extent]), relax.PrimValue(extent), relax.StringImm('"')]
        literals += [relax.PrimValue(tir.const(1)), relax.DataTypeImm("int8"), relax.Tuple([])]
        forms = [
            lambda: op.add(x, self.pick([y, scalar, relax.const(np.ones(4, "float32"))])),
            lambda: op.nn.softmax(x, axis=0),
            lambda: op.nn.leakyrelu(x, 0.25),
            lambda: op.multiply(x, op.sum(y, axis=self.pick([None, [1]]), keepdims=True)),
            lambda: op.reshape(op.permute_dims(x), [n, 4]),
            lambda: relax.TupleGetItem(relax.Tuple([x, relax.Tuple([y])]), 0),
            lambda: op.call_dps_packed("f", [x, self.pick(literals)], x.struct_info),
            lambda: op.call_pure_packed("g", self.pick(literals), sinfo_args=x.struct_info),
            lambda: x,
            *(lambda callee=callee: relax.Call(callee, [x]) for callee in self.callees),
        ]
        return self.pick(forms)()

    def sequence(self, tensors, n, depth):
        builder, tensors, blocks = self.builder, list(tensors), []
        builder.begin_scope(tensors)
        for is_dataflow in itertools.islice(itertools.cycle([False, True]), self.pick([1, 2, 3])):
            builder.begin_block(is_dataflow)
            local = list(tensors)
            for _ in range(self.pick([1, 3])):
                value = (
                    self.value(local, n) if is_dataflow or not depth else self.compound(local, n)
                )
                local.append(builder.emit(value, self.pick(NAMES)))
            builder.match_cast(local[-1], relax.TensorStructInfo([self.size(), 4]))
            tensors = [*tensors, builder.emit_output(local[-1])] if is_dataflow else local
            blocks.append(builder.end_block())
        builder.end_scope()
        return builder.sequence(blocks, tensors[-1])

    def compound(self, tensors, n):
        if self.random.random() < 0.5:
            branches = (self.sequence(tensors, n, depth=0) for _ in range(2))
            return relax.If(relax.PrimValue(n > 2), *branches)
        param = relax.Var(self.pick(NAMES), tensors[0].struct_info)
        inner = relax.Function([param], self.sequence([*tensors, param], n, depth=0))
        return relax.Call(self.builder.emit(inner, self.pick(NAMES)), [tensors[0]])

    def module(self):
        for name in dict.fromkeys(self.random.sample(NAMES, 2)):
            n = self.size()
            x = relax.Var(self.pick(NAMES), relax.TensorStructInfo([n, 4]))
            attrs = self.pick([{}, {"global_symbol": name}, {"note": [1.5]}])
            func = relax.Function([x], self.sequence([x], n, depth=1), attrs=attrs)
            self.callees.append(self.builder.add_func(func, name))
        return self.builder.get()


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_graph_programs(first):
    for seed in range(first, first + 10):
        check(GraphPrograms(seed).module(), show_all_struct_info=seed % 2 == 0)


def test_a_variable_keeps_struct_info_that_is_coarser_than_its_value():
    x = relax.Var("x", relax.TensorStructInfo([2]))
    y = relax.Var("y", relax.ObjectStructInfo())
    body = relax.SeqExpr([relax.BindingBlock([relax.VarBinding(y, x)])], y)
    check(relax.Function([x], body, relax.ObjectStructInfo()))


def test_a_function_keeps_a_result_that_is_coarser_than_its_body():
    x = relax.Var("x", relax.TensorStructInfo([2]))
    check(relax.Function([x], x).replace(ret_struct_info=relax.ObjectStructInfo()))


def test_an_attribute_that_is_an_operator():
    x = relax.Var("x", relax.TensorStructInfo([2]))
    check(relax.Function([x], x, attrs={"replaces": op.nn.softmax(x, axis=0).attrs}))


def test_devices_and_functions_from_outside():
    listed, unlisted = VDevice("cuda", 1), VDevice("llvm")
    params = [relax.Var("x", relax.TensorStructInfo([2], vdevice=d)) for d in (listed, unlisted)]
    outside = IRModule.from_expr(relax.Function([], relax.Tuple([]))).get_global_var("main")
    outside._set("struct_info_", relax.FuncStructInfo([], relax.TupleStructInfo([])))
    functions = {"f": relax.Function(params, outside), "a b": relax.ExternFunc("c")}
    mod = IRModule(functions, global_infos={"vdevice": [VDevice("cuda"), listed]})
    assert 'vdevice="cuda:1"' in mod.script()
    check(mod)


def test_twenty_thousand_bindings():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorStructInfo(ndim=1))
    with builder.function("main", [x]):
        for _ in range(20_000):
            x = builder.emit(x)
        builder.emit_func_output(x)
    check(builder.get())


def test_a_long_chain_of_lets():
    names = [tir.Var("x", "int32") for _ in range(3000)]
    body = tir.Evaluate(names[-1])
    for before, var in reversed(list(itertools.pairwise(names))):
        body = tir.LetStmt(var, before, body)
    check(tir.PrimFunc(names[:1], body))


@pytest.mark.parametrize("leans_left", [True, False])
def test_a_long_sum(leans_left):
    total = x = tir.Var("x", "int32")
    for _ in range(5000):
        total = tir.Add(total, x) if leans_left else tir.Add(x, total)
    let = tir.LetStmt(tir.Var("y", "int32"), total, tir.Evaluate(1))
    check(tir.PrimFunc([x], tir.SeqStmt([let, tir.Evaluate(total)])))


def test_more_nested_loops_than_python_compiles():
    body = tir.Evaluate(0)
    for _ in range(60):
        body = tir.For(tir.Var("i", "int32"), 0, 2, tir.ForKind.UNROLLED, body)
    check(tir.PrimFunc([], body))
