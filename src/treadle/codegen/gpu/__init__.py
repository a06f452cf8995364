"""Prints device functions as CUDA C or as OpenCL C."""

from treadle.codegen.gpu.kernels import print_code

__all__ = ["print_code"]
