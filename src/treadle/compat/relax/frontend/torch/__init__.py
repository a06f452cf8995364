"""`tvm.relax.frontend.torch`."""

from treadle.frontend.torch import from_exported_program, from_fx
from treadle.integrations.torch_backend.tvm_api import dynamo_capture_subgraphs, relax_dynamo
