"""`tvm.script.relax`."""

from treadle.script.relax import *
from treadle.script.relax import __getattr__

from . import entry
