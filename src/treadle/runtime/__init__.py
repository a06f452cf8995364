"""What a compiled model needs to run. Nothing here imports the compiler."""

from treadle.runtime import builtins  # noqa: F401 - importing it registers them
from treadle.runtime.distributed import collectives  # noqa: F401 - likewise
