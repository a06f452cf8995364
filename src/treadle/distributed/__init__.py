"""Sharding: from a few annotations to the program that each rank runs.

annotated -> PropagateSharding -> LowerGlobalViewToLocalView -> LegalizeRedistribute -> LowerDistIR
"""

from treadle.distributed.legalize import LegalizeRedistribute
from treadle.distributed.local_view import LowerGlobalViewToLocalView
from treadle.distributed.lower import LowerDistIR
from treadle.distributed.propagate import PropagateSharding

__all__ = ["LegalizeRedistribute", "LowerDistIR", "LowerGlobalViewToLocalView", "PropagateSharding"]
