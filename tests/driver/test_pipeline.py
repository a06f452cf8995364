import numpy as np
import pytest
from tvm.script import ir as I
from tvm.script import relax as R

import tvm
from tvm import relax

X = np.arange(3, dtype="float32")


@I.ir_module
class Module:
    @R.function(private=True)
    def main(x: R.Tensor((3,), "float32")):
        return R.exp(x) + x


def result(**options):
    machine = relax.VirtualMachine(tvm.compile(Module, "llvm", **options), tvm.cpu())
    return machine["main"](tvm.runtime.tensor(X)).numpy()


@pytest.mark.parametrize("pipeline", ["default", "default_build", "zero", None])
def test_each_pipeline_builds_a_function_that_nothing_calls(pipeline):
    np.testing.assert_allclose(result(relax_pipeline=pipeline), np.exp(X) + X, rtol=1e-6)


def test_a_registered_pipeline_runs_under_the_target(monkeypatch):
    monkeypatch.setattr("treadle.driver.pipeline._PIPELINES", {})
    seen = []

    @relax.register_pipeline("noting")
    def noting(note="none"):
        @tvm.transform.module_pass(opt_level=0)
        def record(mod, ctx):
            seen.append((note, tvm.target.Target.current().kind.name))
            return mod

        return record

    for pipeline in ("noting", relax.get_pipeline("noting", note="given")):
        np.testing.assert_allclose(result(relax_pipeline=pipeline), np.exp(X) + X, rtol=1e-6)
    assert seen == [("none", "llvm"), ("given", "llvm")]
    with pytest.raises(tvm.TVMError, match="'noting' already"):
        relax.register_pipeline("noting")(noting)


def test_refusals():
    with pytest.raises(tvm.TVMError, match=r"no pipeline 'fast'; there are \['default'"):
        relax.get_pipeline("fast")
    with pytest.raises(tvm.TVMError, match="a pass or a name, not int"):
        result(relax_pipeline=3)
    with pytest.raises(tvm.TVMError, match="RunCodegen is a part of TVM that Treadle leaves out"):
        relax.transform.RunCodegen()
