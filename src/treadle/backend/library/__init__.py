"""An executable as a shared library with a C header, for programs that have no Python.

The kernels' object files are linked as they are. The virtual machine's part is played by the C
files here, which read the routines from generated tables.
"""

from treadle.backend.library.linking import export_library

__all__ = ["export_library"]
