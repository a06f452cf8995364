"""TVM's ways into the search, with real measurements."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from tvm.target import Target

import treadle
import tvm
from tvm import meta_schedule as ms
from tvm import relax, tir

A, B = np.ones((5, 24), "float32"), np.ones((24, 40), "float32")


def test_tune_tir_gives_a_database_of_schedules(matmul, tmp_path):
    database = ms.tune_tir(matmul, "llvm", tmp_path, 3, num_trials_per_iter=64, cost_model="xgb")
    reopened = ms.database.JSONDatabase(work_dir=tmp_path)
    assert len(database) == len(reopened) == 3
    assert reopened.has_workload(matmul)
    times = [r.run_secs[0] for r in reopened.get_top_k(reopened.commit_workload(matmul), 2)]
    assert 0 < times[0] <= times[1]
    sch = ms.tir_integration.compile_tir(reopened, matmul, "llvm")
    assert "treadle.contraction" in str(sch.trace)
    tvm.compile(sch.mod, "llvm")(A, B, c := np.empty((5, 40), "float32"))
    assert (c == 24).all()


def test_the_tuning_pipeline_gives_a_module_to_build(tmp_path):
    x, weight = (
        relax.Var("x", relax.TensorStructInfo([4, 8], "float32")),
        np.eye(8, dtype="float32"),
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.relu(relax.op.matmul(x, relax.const(weight))))
    pipeline = relax.get_pipeline(
        "static_shape_tuning",
        target="llvm",
        work_dir=tmp_path,
        total_trials=9,
        max_trials_per_task=2,
    )
    mod = pipeline(builder.get())
    kernels = [f for f in mod.functions.values() if isinstance(f, tir.PrimFunc)]
    assert [bool(f.attrs["tir.is_scheduled"]) for f in kernels] == [True]
    assert len(ms.database.JSONDatabase(work_dir=tmp_path)) == 2
    data = np.arange(-16, 16, dtype="float32").reshape(4, 8)
    np.testing.assert_array_equal(treadle.compile(mod)(data), data.clip(0))


def test_a_users_own_record_applies_inside_with(matmul):
    database, sch = ms.Database.create("memory"), tir.Schedule(mod := tvm.IRModule({"f": matmul}))
    sch.parallel(sch.get_loops("C")[0])
    assert database.query_ir_module(mod, "llvm") is None
    database.commit_tuning_record(ms.database.TuningRecord(sch.trace, ms.database.Workload(mod)))
    with database:
        result = relax.transform.MetaScheduleApplyDatabase()(mod)
    tvm.ir.assert_structural_equal(result["f"], sch.mod["f"].with_attr("tir.is_scheduled", True))


def test_refusals(matmul, tmp_path):
    from tvm.meta_schedule.runner import LocalRunner

    mod = tvm.IRModule({"f": matmul})
    for message, use in [
        ("leaves out", LocalRunner),
        ("leaves out", ms.relax_integration.extract_tasks),
        ("leaves out", ms.database.UnionDatabase),
        ("no `space` of your own", lambda: ms.tune_tir(mod, "llvm", tmp_path, 1, space=[])),
        ("whole number", lambda: ms.tune_tir(mod, "llvm", tmp_path, -1)),
        ("expected a PrimFunc", lambda: ms.tune_tir("matmul", "llvm", tmp_path, 1)),
        ("there is no database", lambda: relax.transform.MetaScheduleApplyDatabase()(mod)),
    ]:
        with pytest.raises(treadle.Error, match=message):
            use()


def tiles(sch):
    i, j, k = sch.get_loops("C")
    outer, inner = sch.split(j, sch.sample_perfect_tile(j, 2, max_innermost_factor=4))
    sch.reorder(i, outer, k, inner)


def test_a_users_samples_are_searched_until_none_is_left(matmul, tmp_path):
    space = ms.space_generator.ScheduleFn(tiles)
    [example] = ms.TuneContext(matmul, space_generator=space).generate_design_space()
    assert len(example.trace.decisions) == 1
    database = ms.tune_tir(matmul, "llvm -num-cores 1", tmp_path, 64, space=space, seed=1)
    drawn = [list(r.trace.decisions.values()) for r in database.get_all_tuning_records()]
    assert sorted(drawn) == [[[10, 4]], [[20, 2]], [[40, 1]]]
    sch = ms.tir_integration.compile_tir(database, matmul, "llvm")
    assert "sample_perfect_tile" in str(sch.trace)
    tvm.compile(sch.mod)(A, B, c := np.empty((5, 40), "float32"))
    assert (c == 24).all()


def test_a_refused_draw_is_passed_over_unless_all_are(matmul, tmp_path):
    def threads(sch, axes):
        axis = int(sch.get(sch.sample_categorical(axes, [1] * len(axes))))
        sch.parallel(sch.get_loops("C")[axis])

    assert len(ms.tune_tir(matmul, "llvm", tmp_path, 9, space=partial(threads, axes=[2, 1]))) == 1
    with pytest.raises(tir.ScheduleError, match="parallel"):
        ms.tune_tir(matmul, "llvm", tmp_path, 9, space=partial(threads, axes=[2]))


def test_a_gpus_kernels_are_tuned_and_built_with_their_choices(matmul, tmp_path, gpu):
    mod = _called(matmul)
    ms.relax_integration.tune_relax(mod, {}, gpu.type, tmp_path, 2)
    default, other = (database := ms.database.JSONDatabase(work_dir=tmp_path)).records
    assert (default.machine, default.choices, len(other.choices)) == (gpu.type, {}, 1)
    assert other.verdict != "failed"
    sources = set()
    for record in default, other:
        database.add(replace(record, verdict="won"))
        built = ms.relax_integration.compile_relax(database, mod, gpu.type, {"b": B})
        assert (relax.VirtualMachine(built, gpu)["main"](A).numpy() == 24).all()
        sources.add(built.imports[0].inspect_source())
    assert len(sources) == 2


def _called(kernel):
    builder = relax.BlockBuilder()
    a, b, c = (relax.TensorStructInfo(shape, "float32") for shape in [(5, 24), (24, 40), (5, 40)])
    with builder.function("main", params := [relax.Var("a", a), relax.Var("b", b)]):
        builder.emit_func_output(relax.call_tir(builder.add_func(kernel, "f"), params, c))
    return builder.get()


@pytest.mark.parametrize("names_targets", [True, False])
def test_a_record_reaches_only_its_kind_of_device(matmul, tmp_path, names_targets):
    database, mod = ms.database.JSONDatabase(work_dir=tmp_path), tvm.IRModule({"f": matmul})

    def commit(target, step):
        sch = tir.Schedule(mod)
        step(sch, sch.get_loops("C")[0])
        named = target if names_targets else None
        record = ms.database.TuningRecord(sch.trace, ms.database.Workload(mod), [1.0], named)
        database.commit_tuning_record(record)
        return sch.mod["f"].body

    def applied(target, kernel=matmul):
        with Target(target):
            apply = relax.transform.MetaScheduleApplyDatabase(tmp_path)
            return apply(tvm.IRModule({"f": kernel}))["f"].body

    on_gpu = matmul.with_attr("target", Target("opencl"))
    parallel = commit("llvm", lambda sch, loop: sch.parallel(loop))
    assert ms.tir_integration.compile_tir(database, mod, "opencl") is None
    assert applied("opencl") is applied("llvm", on_gpu) is matmul.body
    bound = commit("opencl", lambda sch, loop: sch.bind(loop, "blockIdx.x"))
    assert "bind" in str(database.query_schedule(mod, "opencl").trace)
    assert (database.query_schedule(mod, "cuda") is None) == names_targets
    for body, expected in [
        (applied("llvm"), parallel),
        (applied("opencl"), bound),
        (applied("llvm", on_gpu), bound),
    ]:
        tvm.ir.assert_structural_equal(body, expected, map_free_vars=True)
