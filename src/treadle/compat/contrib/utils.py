"""`tvm.contrib.utils`, the name that TVM gives to its temporary directories."""

import os
import tempfile
from pathlib import Path


class TempDirectory:
    """A directory that is removed with this object."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory()
        self.temp_dir = self._directory.name
        self.path = Path(self.temp_dir)
        self.remove = self._directory.cleanup

    def __enter__(self) -> "TempDirectory":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def relpath(self, name: str) -> str:
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def __truediv__(self, name: str) -> Path:
        return self.path / name


tempdir = TempDirectory
