import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def left_to_pytorch(caplog):
    """Gives the names of the nodes that PyTorch ran. A test fails if it took over anything more."""
    caplog.set_level(logging.INFO, "treadle.torch")

    def records(when="call"):
        return [record for record in caplog.get_records(when) if record.name == "treadle.torch"]

    yield lambda: [x.args[0] for x in records() if x.msg == "PyTorch runs %s: %s"]
    assert not [x.getMessage() for x in records() if x.levelno > logging.INFO]
