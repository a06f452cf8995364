"""`tvm.relax.frontend.torch.dynamo`."""

from treadle.integrations.torch_backend.tvm_api import dynamo_capture_subgraphs, relax_dynamo
