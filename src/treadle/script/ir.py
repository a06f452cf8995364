"""`I`: what a script says of a module."""

# ruff: noqa: F401

from treadle.ir.expr import GlobalVar, Op
from treadle.ir.module import DummyGlobalInfo as dummy_global_info
from treadle.ir.module import VDevice as vdevice
from treadle.ir.serialization import load_json
from treadle.script.builder.modules import (
    decl_function,
    def_function,
    lookup_vdevice,
    module_attrs,
    module_get_attr,
    module_global_infos,
    module_set_attr,
)
from treadle.script.parser.modules import ModuleDecorator
from treadle.tir import Range

ir_module = ModuleDecorator("I.ir_module", {"check_well_formed": True})
