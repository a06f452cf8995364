"""`tvm.relax.distributed.transform`."""

from treadle.distributed import *
