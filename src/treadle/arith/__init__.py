"""Integer reasoning: simplification, bounds, integer sets and affine maps."""

from treadle.arith.affine import AffineMap
from treadle.arith.facts import Facts
from treadle.arith.polynomial import Atom, Poly

__all__ = ["AffineMap", "Atom", "Facts", "Poly"]
