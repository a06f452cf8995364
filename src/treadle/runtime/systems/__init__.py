"""What differs between operating systems. `system` is the one that this process runs on."""

import sys

from treadle.runtime.systems.interface import System

if sys.platform == "win32":
    from treadle.runtime.systems.windows import Windows as _Current
elif sys.platform == "darwin":
    from treadle.runtime.systems.macos import MacOS as _Current
else:
    from treadle.runtime.systems.linux import Linux as _Current

system: System = _Current()
