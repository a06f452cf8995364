"""Arrays on the command line: inputs that are read or generated, and outputs that are saved."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle.dtype import DataType
from treadle.errors import BadKeyError, BadValueError
from treadle.runtime.program import UNKNOWN_RANK, ValueSpec

DEFAULT_BATCH = 1
DEFAULT_SIZE = 16


def _pairs(option: str, form: str, texts: Sequence[str]) -> list[tuple[str, str]]:
    for text in texts:
        if "=" not in text:
            raise BadValueError(f"{option} takes {form}, not {text!r}")
    return [text.partition("=")[::2] for text in texts]


def parse_dims(texts: Sequence[str], option: str = "--dim") -> dict[str, int]:
    pairs = _pairs(option, "NAME=N", texts)
    for name, size in pairs:
        if not size.isdecimal():
            raise BadValueError(f"the size {name} must be a count, not {size!r}")
    return {name: int(size) for name, size in pairs}


def make_feed(
    specs: Sequence[ValueSpec], texts: Sequence[str], dims: Mapping[str, int]
) -> dict[str, Any]:
    """A value for each of a model's inputs: from its file if one is named, or else generated."""
    given = {name: _read_array(path) for name, path in _pairs("--input", "NAME=FILE.npy", texts)}
    names = [spec.name for spec in specs]
    for name in given:
        if name not in names:
            raise BadKeyError(f"the model has no input named {name!r}; it has {', '.join(names)}")
    sizes: dict[int | str, int] = {spec.shape[0]: DEFAULT_BATCH for spec in specs if spec.shape[1:]}
    for spec in specs:
        if (array := given.get(spec.name)) is not None:
            extents = array.reshape(-1).tolist() if spec.kind == "shape" else array.shape
            for size, extent in zip(spec.shape, extents, strict=False):
                if dims.get(str(size), extent) != extent:
                    raise BadValueError(
                        f"the size {size} is set to {dims[str(size)]}, but is {extent} in the "
                        f"input {spec.name!r}"
                    )
                sizes[size] = extent
    sizes.update(dims.items())
    random = np.random.default_rng(0)
    arrays = (given[s.name] if s.name in given else _generated(s, sizes, random) for s in specs)
    return dict(zip(names, map(_value, specs, arrays), strict=True))


def _generated(
    spec: ValueSpec, sizes: Mapping[int | str, int], random: np.random.Generator
) -> np.ndarray:
    if not spec.dtype or UNKNOWN_RANK in spec.shape:
        raise BadValueError(f"too little is known of {spec.name!r} to generate it: give an --input")
    shape = [sizes.get(n, DEFAULT_SIZE) if isinstance(n, str) else n for n in spec.shape]
    if spec.kind == "shape":
        return np.array(shape)
    dtype = DataType(spec.dtype)
    try:
        # 0 and 1 are valid as a mask, a token type and a token alike.
        values = random.standard_normal(shape) if dtype.is_float else random.integers(0, 2, shape)
        return values.astype(dtype.numpy)
    except (MemoryError, ValueError, TypeError):
        raise BadValueError(f"the input {spec.name!r} of shape {shape} is too large") from None


def _value(spec: ValueSpec, array: np.ndarray) -> Any:
    if spec.kind in ("shape", "scalar"):
        return array.tolist()
    # A .npy file keeps only the width of a dtype that is not NumPy's own, such as bfloat16.
    if spec.dtype and array.dtype == f"V{DataType(spec.dtype).itemsize}":
        return array.view(DataType(spec.dtype).numpy)
    return array


@contextmanager
def blaming_guesses(feed: Mapping[str, Any], texts: Sequence[str]) -> Iterator[None]:
    """If the model refuses its inputs, say which of them the user did not choose."""
    try:
        yield
    except BadValueError as error:
        given = {text.partition("=")[0] for text in texts}
        if guesses := [f"{n!r} {list(np.shape(x))}" for n, x in feed.items() if n not in given]:
            hint = f"these inputs were generated: {', '.join(guesses)}; see --dim and --input"
            raise BadValueError(f"{error}\n{hint}") from None
        raise


def _read_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise BadValueError(f"cannot read the input {path}: {error.strerror}") from None
    except Exception as error:  # NumPy lets its tokeniser's and its allocator's errors through
        raise BadValueError(f"{path} is not a .npy file of numbers: {error}") from None


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a .npz file. `numpy.savez` would take an array named `file` for its own argument."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise BadValueError(f"cannot write {path}: {error.strerror}") from None
