"""The language, the predicates, and what the passes decide."""

import numpy as np
import pytest
from sharded_programs import Program, attention, mlp, random_graph, reductions
from tvm.relax import distributed
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T

import treadle
import tvm
from treadle.driver.sharding import Sharding, account_of
from treadle.relax import op
from treadle.target import Target
from tvm import relax

PASSES = "PropagateSharding", "LowerGlobalViewToLocalView", "LegalizeRedistribute", "LowerDistIR"
MESH = distributed.DeviceMesh((2,), [0, 1])
PLAIN = relax.TensorStructInfo((4, 6), "float32")
SPREAD = distributed.DTensorStructInfo(PLAIN, MESH, "S[0]")


def nested(*infos):
    return relax.TupleStructInfo([relax.ObjectStructInfo(), relax.TupleStructInfo(infos)])


def function(**params):
    return relax.Function([relax.Var(*item) for item in params.items()], relax.Tuple([]))


def collectives(program, mesh=None, shard=None):
    return [x["kind"] for x in account_of(program.mod, {}, "cpu", mesh, shard)["collectives"]]


def test_the_predicates_look_through_tuples():
    for infos, expected in [
        ([], (True, True)),
        ([nested(PLAIN)], (False, True)),
        ([nested(SPREAD)], (True, False)),
        ([PLAIN, nested(SPREAD)], (False, False)),
    ]:
        assert distributed.sinfo_compatible_with_dist_ir(infos) == expected[0]
        assert distributed.sinfo_compatible_with_relax(infos) == expected[1]
    assert distributed.is_dist_ir_func(function(x=nested(SPREAD), n=relax.ShapeStructInfo()))
    assert not distributed.is_dist_ir_func(function(x=PLAIN))
    assert not distributed.is_dist_ir_func(function())
    assert distributed.is_sharding_annotated_func(mlp((2,)).mod["main"])
    assert not distributed.is_sharding_annotated_func(mlp((2,), annotated=False).mod["main"])


@pytest.mark.parametrize("name", PASSES)
def test_a_function_that_mixes_the_two_kinds_is_refused(name):
    mod = tvm.IRModule({"main": function(left=nested(SPREAD), right=PLAIN)})
    with pytest.raises(TypeError, match="a DTensor in left, and a Tensor in right"):
        getattr(distributed.transform, name)()(mod)


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ("S[2]", "no axis 2"),
        ("S[0], R", "one entry for each axis"),
        ("S[1]/4", "not known to have 4 equal blocks"),
        ("S0", "a list of `R` and `S"),
    ],
)
def test_a_placement_must_fit(placement, message):
    with pytest.raises(treadle.Error, match=message):
        relax.BlockBuilder().normalize(
            R.dist.annotate_sharding(relax.Var("x", PLAIN), MESH, placement)
        )


def test_each_stage_prints_as_a_script_that_parses_back():
    for program in attention((2,)), reductions((2, 2)):
        mod = program.mod
        for name in PASSES:
            mod = getattr(distributed.transform, name)()(mod)
            assert relax.analysis.well_formed(mod)
            tvm.ir.assert_structural_equal(tvm.script.from_source(mod.script(show_meta=True)), mod)


def test_heads_are_split_in_whole_groups():
    account = account_of(attention((2,)).mod, {}, "cpu", None, None)
    assert [x["placement"] for x in account["weights"]] == ["S[1]/3"] * 3 + ["S[0]/3"]
    assert [x["weight_bytes"] for x in account["memory"]] == [4096, 2048]
    assert [(x["kind"], x["bytes"]) for x in account["collectives"]] == [("all-reduce", "64*n2*n7")]


def test_each_move_is_the_collective_that_it_should_be():
    assert collectives(reductions((2,)))[-3:] == ["reduce-scatter", "all-to-all", "all-gather"]


@pytest.mark.parametrize(("rows", "columns", "moved"), [(64, 4, [8, 4]), (4, 64, [4, 8])])
def test_a_conflict_moves_the_smaller_operand(rows, columns, moved):
    p = Program((2,))
    p.finish(p.matmul(p.split(p.input(rows, 8), 0), p.split(p.input(8, columns), 1)))
    assert account_of(p.mod, {}, "cpu", None, None)["collectives"][0]["shape"] == moved


def test_an_operator_with_no_rule_gathers(on_threads):
    p = Program((2,))
    p.finish(p.apply(op.tril, np.tril, p.split(p.input(5, 4), 0)))
    assert collectives(p) == ["all-gather"]
    p.check(on_threads(p.mod, p.inputs)[1])


def test_branches_and_tuples_take_whole_tensors(on_threads):
    @I.ir_module
    class Module:
        I.module_global_infos({"mesh": [R.device_mesh((2,), I.Range(0, 2))]})

        @R.function
        def main(pair: R.Tuple(R.Tensor(("n", 3), "float32"), R.Tensor((), "bool"))):
            m = T.int64()
            x = R.dist.annotate_sharding(pair[0], "mesh[0]", "S[0]")
            both = (R.negative(x), x)
            if pair[1]:  # noqa: SIM108
                y = R.concat(both)
            else:
                y = x
            z = R.match_cast(y, R.Tensor((m, 3), "float32"))
            return R.sum(R.dist.annotate_sharding(z, "mesh[0]", "S[0]"), axis=1)

    x = np.float32(np.arange(9).reshape(3, 3))
    for result in on_threads(Module, [x, np.array(True)]):
        assert result.tolist() == [-3, -12, -21, 3, 12, 21]


def test_a_cache_holds_each_workers_own_heads():
    @I.ir_module
    class Module:
        I.module_global_infos({"mesh": [R.device_mesh((2,), I.Range(0, 2))]})

        @R.function(pure=False)
        def main(cache: R.Object, x: R.Tensor((1, 4), "float32")):
            row = R.dist.annotate_sharding(x, "mesh[0]", "S[1]")
            grown = R.call_packed(
                "vm.builtin.attention_kv_cache_append", cache, row, sinfo_args=R.Object
            )
            rows = R.call_packed(
                "vm.builtin.attention_kv_cache_view",
                grown,
                R.shape([2, 4]),
                sinfo_args=R.Tensor((2, 4), "float32"),
            )
            return R.sum(rows, axis=1)

    mod = distributed.transform.LowerDistIR()(distributed.transform.PropagateSharding()(Module))
    session = tvm.runtime.disco.ThreadedSession(2)
    create = session.get_global_func("vm.builtin.attention_kv_cache_create")
    cache = create(
        session.scatter(np.float32([[[1, 2]], [[3, 4]]])), tvm.runtime.ShapeTuple([4, 2])
    )
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    result = session.call_packed(main, cache, np.float32([[10, 20, 30, 40]]))
    assert result.debug_get_from_remote(1).numpy().tolist() == [10, 100]


def test_two_meshes_propagate_but_do_not_run():
    p = Program((2,))
    x = p.split(p.input(4, 4), 0)
    p.mesh = distributed.DeviceMesh((2,), [2, 3])
    mod = distributed.transform.PropagateSharding()(p.finish(p.split(x, 0)).mod)
    with pytest.raises(NotImplementedError, match="one mesh"):
        distributed.transform.LowerDistIR()(mod)


@pytest.mark.parametrize("seed", range(10, 40))
def test_random_graphs_lower_to_well_formed_programs(seed):
    sharding = Sharding.of(random_graph([(2,), (3,), (2, 2)][seed % 3], seed).mod, None, None)
    assert relax.analysis.well_formed(sharding.for_rank(1, Target("cpu")))


def test_a_plain_build_refuses_a_sharded_function():
    mod = mlp((2,)).mod
    for stage in mod, distributed.transform.PropagateSharding()(mod):
        with pytest.raises(ValueError, match="main is sharded: apply"):
            tvm.compile(stage, "llvm")


def test_placements_and_a_public_kernel_may_be_written_out(on_threads):
    @I.ir_module
    class Module:
        I.module_global_infos({"mesh": [R.device_mesh((2,), I.Range(0, 2))]})

        @T.prim_func
        def total(x: T.Buffer((5, 3), "int32"), y: T.Buffer((3,), "int32")):
            for j, k in T.grid(3, 5):
                with T.block("y"):
                    vj, vk = T.axis.remap("SR", [j, k])
                    with T.init():
                        y[vj] = 0
                    y[vj] = y[vj] + x[vk, vj]

        @R.function
        def main(x: R.DTensor((5, 3), "int32", "mesh[0]", "S[0]")):
            return R.dist.call_tir(Module.total, x, R.DTensor((3,), "int32", "mesh[0]", "S[0]"))

    kinds = [x["kind"] for x in account_of(Module, {}, "cpu", None, None)["collectives"]]
    assert kinds == ["reduce-scatter", "all-gather"]
    for result in on_threads(Module, [np.arange(15, dtype="int32").reshape(5, 3)]):
        assert result.tolist() == [30, 35, 40]
