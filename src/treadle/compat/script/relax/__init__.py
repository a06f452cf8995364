"""`tvm.script.relax`."""

from treadle.script.relax import *
from treadle.script.relax import __getattr__

from ...runtime import cuda, metal, opencl, rocm, vulkan
from . import entry
