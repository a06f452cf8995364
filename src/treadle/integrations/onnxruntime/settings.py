"""What decides a session's compiled code, beside its model. It is part of the cache's key."""

from __future__ import annotations

from typing import NamedTuple

from treadle.integrations.onnxruntime.description import Shape


class Weight(NamedTuple):
    """As ONNX stores it, since NumPy lacks some of the types."""

    element_type: int
    shape: list[int]
    content: bytes


class Overrides(NamedTuple):
    """What session options change in a model."""

    sizes: dict[tuple[str, str], int]
    """By the name and the denotation of a free dimension."""
    weights: dict[str, Weight]
    files: dict[str, bytes]
    """These stand for files of external data."""
    folder: str | None
    """Where the other such files are, if not beside the model."""

    @property
    def supply_weights(self) -> bool:
        return bool(self.weights or self.files or self.folder)


NO_OVERRIDES = Overrides({}, {}, {}, None)


class Settings(NamedTuple):
    target: str
    dims: dict[str, int]
    quantize: str | None
    overrides: Overrides
    shapes: dict[str, Shape]
    """If any, these replace the inputs' shapes. An initialiser among them becomes an input."""
