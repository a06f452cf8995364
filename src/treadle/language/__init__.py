"""Language models at run time: sequences over a paged cache, and text. It imports no compiler."""

from treadle.language.model import LanguageModel
from treadle.language.sequences import Sequence

__all__ = ["LanguageModel", "Sequence"]
