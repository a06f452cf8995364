"""What a compiled model is compared with: another way to run the same file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.tuning.probes import Feed


@dataclass(frozen=True)
class Node:
    """A node of the model as the reference ran it. `reads` and `results` go by values' names."""

    name: str
    operator: str
    reads: Sequence[str]
    results: Mapping[str, Any]

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        return {name: x for name, x in self.results.items() if isinstance(x, np.ndarray)}


class Reference(ABC):
    title: str

    @abstractmethod
    def outputs(self, feed: Feed) -> list[Any]:
        """In the order of the compiled model's."""

    @abstractmethod
    def nodes(self, feed: Feed) -> tuple[list[Node], list[str]]:
        """The nodes in the order that they ran, and the names of the values that are outputs."""

    @abstractmethod
    def cut(self, outputs: Sequence[str]) -> Any:
        """The model with these values for its outputs, as something that Treadle compiles."""


class RoundingReference(Reference):
    """A reference that can intervene where a model quantises its activations."""

    @abstractmethod
    def rounded(self, feed: Feed) -> dict[str, np.ndarray]:
        """The integers that nodes have rounded, and the floats that a node rounds within itself."""

    @abstractmethod
    def cut(self, outputs: Sequence[str], given: Mapping[str, np.ndarray] = {}) -> Any:
        """What reads a value in `given` reads a new input instead. An output is still computed."""

    @abstractmethod
    def outputs_with(self, feed: Feed, changed: Mapping[str, np.ndarray]) -> list[Any]:
        """As `outputs`, with each element in which these differ from `rounded` put in its place."""
