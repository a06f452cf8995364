"""`DefaultGPUSchedule`, `tvm.dlight`, and targets as TVM's programs name them."""

import numpy as np
import pytest
from tvm.target import Target

import treadle
import tvm
from tvm import dlight, te, tir

DefaultGPUSchedule = tir.transform.DefaultGPUSchedule


def kernels():
    n, k = te.size_var("n"), te.reduce_axis((0, 24), "k")
    a, b = te.placeholder((n, 24)), te.placeholder((24, 10))
    product = te.compute((n, 10), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    total = te.compute((), lambda: te.sum(b[k, 3], k))
    doubled = te.compute((24, 10), lambda i, j: b[i, j] * 2)
    functions = {"product": [a, b, product], "total": [b, total], "doubled": [b, doubled]}
    return tvm.IRModule(
        {
            name: te.create_prim_func(x).with_attr("global_symbol", name)
            for name, x in functions.items()
        }
    )


def scheduled_names(mod):
    return {var.name_hint for var, f in mod.functions_items() if f.attrs.get("tir.is_scheduled")}


@pytest.mark.parametrize(
    "step", [DefaultGPUSchedule, lambda: dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())]
)
def test_each_schedules_every_kernel(step, gpu):
    with Target(gpu.type):
        mod = step()(kernels())
    assert scheduled_names(mod) == {"product", "total", "doubled"}
    tvm.ir.assert_structural_equal(tvm.script.from_source(mod.script()), mod)
    built, random = tvm.compile(mod, gpu.type), np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype("float32") for shape in [(37, 24), (24, 10)])
    for name, given, wanted in (
        ("product", [a, b], a @ b),
        ("total", [b], b[:, 3].sum()),
        ("doubled", [b], 2 * b),
    ):
        result = tvm.runtime.empty(wanted.shape, "float32", gpu)
        built[name](*(tvm.runtime.tensor(x, gpu) for x in given), result)
        np.testing.assert_array_equal(result.numpy(), wanted)


@pytest.mark.parametrize(
    ("rule", "taken"),
    [("Matmul", {"product"}), ("GEMV", set()), ("Reduction", {"product", "total"})],
)
def test_a_rule_takes_its_own_kind(rule, taken):
    with Target("cuda"):
        mod = dlight.ApplyDefaultSchedule(getattr(dlight.gpu, rule)())(kernels())
    assert scheduled_names(mod) == taken


def test_a_users_rule_comes_first():
    @dlight.ScheduleRule.from_callable("Mine")
    def mine(func, target, tunable):
        return tir.Schedule(func) if len(func.params) == 3 else None

    with Target("cuda"):
        mod = dlight.ApplyDefaultSchedule(mine, dlight.gpu.Fallback())(kernels())
    assert "blockIdx" not in mod["product"].script()
    assert "blockIdx" in mod["total"].script()


def test_a_kernel_for_the_cpu_is_left_to_its_own_rules():
    mod = tir.transform.BindTarget(Target("llvm"))(kernels())
    with Target("cuda"):
        assert scheduled_names(DefaultGPUSchedule()(mod)) == set()


def test_a_target_is_needed():
    with pytest.raises(treadle.Error, match="with Target"):
        DefaultGPUSchedule()(kernels())


def test_targets_by_tag_and_from_a_device(gpu):
    tagged = Target("nvidia/nvidia-a100")
    assert (tagged.kind.name, tagged.arch, tagged.max_num_threads) == ("cuda", "sm_80", 1024)
    assert tvm.target.cuda(arch="sm_90") == Target("cuda -arch=sm_90 -model=unknown")
    assert Target.from_device(gpu).max_num_threads == gpu.max_threads_per_block
