"""The dataflow pattern language: describing, finding and replacing parts of a Relax program."""

from treadle.relax.dpl.rewriting import PatternMatchingRewriter

__all__ = ["PatternMatchingRewriter"]
