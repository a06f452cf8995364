"""`tvm.meta_schedule`: `tune_tir` and the database, on Treadle's own search."""

from . import database, relax_integration, space_generator, tir_integration
from .database import Database
from .tir_integration import tune_tir
from .tune_context import TuneContext
