"""`tvm.topi.tag`. Programs may tag tensors so; fusion reads a kernel's accesses, and no tag."""

ELEMWISE, BROADCAST, INJECTIVE = "elemwise", "broadcast", "injective"
COMM_REDUCE, COMM_REDUCE_IDX = "comm_reduce", "comm_reduce_idx"
