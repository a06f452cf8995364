"""TVM's ways into the search, with real measurements."""

import numpy as np
import pytest

import treadle
import tvm
from tvm import meta_schedule as ms
from tvm import relax, tir


def test_tune_tir_gives_a_database_of_schedules(matmul, tmp_path):
    database = ms.tune_tir(matmul, "llvm", tmp_path, 3, num_trials_per_iter=64, cost_model="xgb")
    reopened = ms.database.JSONDatabase(work_dir=tmp_path)
    assert len(database) == len(reopened) == 3
    assert reopened.has_workload(matmul)
    times = [r.run_secs[0] for r in reopened.get_top_k(reopened.commit_workload(matmul), 2)]
    assert 0 < times[0] <= times[1]
    sch = ms.tir_integration.compile_tir(reopened, matmul, "llvm")
    assert "sch.vectorize" in str(sch.trace)
    a, b, c = np.ones((5, 24), "float32"), np.ones((24, 40), "float32"), np.ones((5, 40), "float32")
    tvm.compile(sch.mod, "llvm")(a, b, c)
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
        ("leaves out", ms.relax_integration.tune_relax),
        ("leaves out", ms.database.UnionDatabase),
        ("no `space` of your own", lambda: ms.tune_tir(mod, "llvm", tmp_path, 1, space=print)),
        ("whole number", lambda: ms.tune_tir(mod, "llvm", tmp_path, -1)),
        ("expected a PrimFunc", lambda: ms.tune_tir("matmul", "llvm", tmp_path, 1)),
        ("there is no database", lambda: relax.transform.MetaScheduleApplyDatabase()(mod)),
    ]:
        with pytest.raises(treadle.Error, match=message):
            use()
