"""`tvm.script.parser.relax.entry`: TVM's names for the annotations, left uncalled."""

from treadle.script.builder import annotations
from treadle.script.relax import *

CallableProxy, DTensorProxy = annotations.Function, annotations.DTensor
ObjectProxy, PrimProxy, ShapeProxy = annotations.Object, annotations.Prim, annotations.Shape
TensorProxy, TupleProxy = annotations.Tensor, annotations.Tuple
StructInfoProxy = annotations.Annotation
