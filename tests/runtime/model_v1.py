"""The source of model_v1.treadle, which is kept as it was saved and never compiled again."""

from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function(private=True)
    def loop(x: R.Tensor(("n", 2), "float32"), left: R.Tensor((), "int64")) -> R.Tensor(
        ("n", 2), "float32"
    ):
        if left > R.const(0, "int64"):
            y = R.matmul(x, R.const([[1, 2], [0, -1]], "float32"))
            out = Module.loop(y, left - R.const(1, "int64"))
        else:
            out = x
        return out

    @R.function
    def main(x: R.Tensor(("n", 2), "float32"), times: R.Tensor((), "int64")):
        y = Module.loop(x, times)
        return y, R.shape_of(y)
