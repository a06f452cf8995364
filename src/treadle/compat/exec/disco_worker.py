"""`tvm.exec.disco_worker`, which the workers of a `ProcessSession` import."""

from treadle.testing import disco
