"""The graph passes that depend on a target: layouts, algorithms, and the packing of weights."""

from treadle.algorithms.choice import ChooseAlgorithms
from treadle.algorithms.layouts import ChannelsLast
from treadle.algorithms.tables import ShareTables

__all__ = ["ChannelsLast", "ChooseAlgorithms", "ShareTables"]
