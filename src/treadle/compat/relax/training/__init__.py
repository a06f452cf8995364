"""`tvm.relax.training`."""

from treadle.autodiff import AppendLoss, SetupTrainer, loss, optimizer, register_te_gradient
from treadle.integrations.trainer import Trainer

from ..._modules import ALIASES

ALIASES.update({f"{__name__}.{part}": f"treadle.autodiff.{part}" for part in ("loss", "optimizer")})
