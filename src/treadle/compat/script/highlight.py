"""`tvm.script.highlight`."""

from treadle.script.printer import show as cprint
