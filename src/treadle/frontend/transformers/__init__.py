"""A decoder of the transformers library, as one step over a paged cache. It imports `torch`."""

from treadle.frontend.transformers.checkpoints import attachments_of, opened
from treadle.frontend.transformers.export import Exported, from_decoder

__all__ = ["Exported", "attachments_of", "from_decoder", "opened"]
