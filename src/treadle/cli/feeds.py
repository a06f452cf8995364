"""Arrays on the command line: inputs that are read or generated, and outputs that are saved."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from treadle.dtype import DataType
from treadle.errors import BadKeyError, BadValueError
from treadle.runtime.program import ValueSpec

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
) -> dict[str, np.ndarray]:
    """An array for each of a model's inputs: from its file if one is named, or else generated."""
    given = {name: _read_array(path) for name, path in _pairs("--input", "NAME=FILE.npy", texts)}
    names = [spec.name for spec in specs]
    for name in given:
        if name not in names:
            raise BadKeyError(f"the model has no input named {name!r}; it has {', '.join(names)}")
    sizes: dict[int | str, int] = {spec.shape[0]: DEFAULT_BATCH for spec in specs if spec.shape[1:]}
    for spec in specs:
        if spec.name in given:
            sizes.update(zip(spec.shape, given[spec.name].shape, strict=False))
    sizes.update(dims.items())

    random = np.random.default_rng(0)

    def generated(spec: ValueSpec) -> np.ndarray:
        shape = [sizes.get(n, DEFAULT_SIZE) if isinstance(n, str) else n for n in spec.shape]
        dtype = DataType(spec.dtype)
        try:
            # 0 and 1 are valid as a mask, a token type and a token alike.
            values = (
                random.standard_normal(shape) if dtype.is_float else random.integers(0, 2, shape)
            )
        except (MemoryError, ValueError):
            raise BadValueError(f"the input {spec.name} of shape {shape} is too large") from None
        return values.astype(dtype.numpy)

    return {
        spec.name: given[spec.name] if spec.name in given else generated(spec) for spec in specs
    }


def _read_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise BadValueError(f"cannot read the input {path}: {error.strerror}") from None
    except ValueError as error:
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
