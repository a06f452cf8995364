"""TVM 0.23's module tree, which `tvm.py` loads as the package `tvm`."""
