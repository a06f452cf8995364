"""`tvm.tir.tensor_intrin`: the integer dot products, by whatever instruction the target has."""
