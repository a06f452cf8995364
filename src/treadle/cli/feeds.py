"""Arrays on the command line: inputs that are read or generated, and outputs that are saved."""

import io
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle.dtype import DataType
from treadle.errors import BadKeyError, BadValueError
from treadle.runtime.program import UNKNOWN_RANK, ValueSpec
from treadle.runtime.saving import write_file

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


def parse_state(texts: Sequence[str] | None) -> str | dict[str, str] | None:
    if not texts or list(texts) == ["auto"]:
        return "auto" if texts else None
    return dict(_pairs("--state", "auto alone, or OUTPUT=INPUT", texts))


def make_feed(
    specs: Sequence[ValueSpec], texts: Sequence[str], dims: Mapping[str, int]
) -> dict[str, Any]:
    """A value for each of a model's inputs: from its file if one is named, or else generated."""
    names = [spec.name for spec in specs]
    given = _read_inputs(texts, names)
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
        given = _read_inputs(texts, list(feed))
        if guesses := [f"{n!r} {list(np.shape(x))}" for n, x in feed.items() if n not in given]:
            hint = f"these inputs were generated: {', '.join(guesses)}; see --dim and --input"
            raise BadValueError(f"{error}\n{hint}") from None
        raise


def _name_and_file(text: str) -> tuple[str | None, str]:
    """An archive may be given alone, for each input that it has an array for."""
    if text.endswith(".npz") and ("=" not in text or os.path.isfile(text)):
        return None, text
    return _pairs("--input", "NAME=FILE.npy or FILE.npz", [text])[0]


def input_files(texts: Sequence[str]) -> list[str]:
    return [_name_and_file(text)[1] for text in texts]


def _read_inputs(texts: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Where an input is given twice, the later holds."""
    given: dict[str, np.ndarray] = {}
    for name, path in map(_name_and_file, texts):
        content = _read_file(path)
        if name is None and isinstance(content, dict) and content.keys() & names:
            found = {key: content[key] for key in names if key in content}
        elif name is None:
            listed = list(content) if isinstance(content, dict) else "one array, with no name"
            raise BadKeyError(
                f"{path} holds {listed}, and the model's inputs are {names}: use NAME={path}"
            )
        else:
            found = {name: _member(content, name, path) if isinstance(content, dict) else content}
        given |= found
    return given


def _member(arrays: Mapping[str, np.ndarray], name: str, path: str) -> np.ndarray:
    """The array of that name, or else the only one."""
    if name not in arrays and len(arrays) != 1:
        raise BadKeyError(f"{path} has no array named {name!r}; it has {list(arrays)}")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _read_file(path: str) -> np.ndarray | dict[str, np.ndarray]:
    """The array of a .npy file, or those of a .npz file."""
    try:
        with open(path, "rb") as file:
            if not file.peek().startswith(b"PK"):
                return np.lib.format.read_array(file)
            with zipfile.ZipFile(file) as archive:
                return {
                    member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                    for member in archive.namelist()
                }
    except OSError as error:
        raise BadValueError(f"cannot read the input {path}: {error.strerror}") from None
    except Exception as error:  # NumPy lets its tokeniser's and its allocator's errors through
        kind = ".npz" if path.endswith(".npz") else ".npy"
        raise BadValueError(f"{path} is not a {kind} file of numbers: {error}") from None


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a .npz file. `numpy.savez` would take an array named `file` for its own argument."""
    content = io.BytesIO()  # `zipfile` seeks, which a device such as /dev/null only pretends to do
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    write_file(path, content.getvalue())
