"""`tvm.relax.backend`, without the vendors' libraries and their patterns."""

from treadle.passes.tvm_api.left_to_build import DispatchSampling, DispatchSortScan
