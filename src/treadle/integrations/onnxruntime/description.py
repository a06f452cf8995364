"""What a session says of its model. It is plain data, which the cache keeps with the code."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

ATTACHMENT = "session.json"

Shape = Sequence[int | str | None]
"""An extent is a number, a name, or None if it has neither."""


class NodeArg(NamedTuple):
    """An input or an output."""

    name: str
    type: str
    """As in "tensor(float)" or "seq(tensor(int64))"."""
    extents: Shape | None
    """None if the rank is unknown."""

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since callers write their own sizes into it."""
        return list(self.extents or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class External(NamedTuple):
    """A weight that lies in a file beside the model."""

    element_type: int
    shape: Sequence[int]
    location: str
    offset: int
    size: int


class Description(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    """The inputs that have a default, which is an initialiser."""
    metadata: ModelMetadata
    tensors: list[str | list[str]]
    """For each output its name in the compiled model, or the names of a sequence's tensors."""
    weights: dict[str, External | None]
    """All that session options may replace."""
    free_dimensions: Sequence[Sequence[str]]
    """The name and the denotation of each size that session options may pin."""

    def encoded(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decoded(cls, content: bytes) -> Description:
        *sides, metadata, tensors, weights, free_dimensions = json.loads(content)
        inputs, outputs, overridable = ([NodeArg(*arg) for arg in side] for side in sides)
        weights = {name: place and External(*place) for name, place in weights.items()}
        metadata = ModelMetadata(*metadata)
        return cls(inputs, outputs, overridable, metadata, tensors, weights, free_dimensions)
