"""The source of model_v1.treadle, which is kept as it was saved and never compiled again.

Between them, the functions use each convention that the code shares with the runtime.
"""

from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tir as T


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

    @R.function
    def lookup(position: R.Tensor((), "int64")):
        return R.take(R.const([5, 6, 7], "int32"), position, axis=0)

    @R.function(pure=False)
    def words(pair: R.Tuple(R.Shape(["a"]), R.Prim("float32")), anything: R.Object):
        a = T.int64()
        x = R.match_cast(anything, R.Tensor((a,), "float32"))
        most = R.call_packed("v1.add", x, R.prim_value(T.float64("inf")), sinfo_args=R.Object)
        return R.prim_value(a + 1), pair[1], most, R.const([8], "int8")

    @T.prim_func
    def kernel(A: T.Buffer((2,), "float32"), k: T.int64):
        A[0] = T.call_packed("v1.count", A, k, "text", T.float32(0.5))
