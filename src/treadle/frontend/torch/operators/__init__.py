"""The converters. Importing a module registers those that it defines."""

from treadle.frontend.torch.operators import (  # noqa: F401
    activations,
    control,
    convolutions,
    creation,
    elementwise,
    images,
    indexing,
    normalizations,
    ordering,
    products,
    recurrent,
    reductions,
    shapes,
    slicing,
)
