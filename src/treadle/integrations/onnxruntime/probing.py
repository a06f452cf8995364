"""What ONNX Runtime's own session and run options change in a model's answer.

Those objects have setters and no getters. So ONNX Runtime is given them with a probe: a model that
has the real one's free dimensions and the names of its weights, and returns those weights. A weight
that does not come back as its placeholder came from the options.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import BadValueError, UnsupportedError
from treadle.integrations.onnxruntime.description import Description, External
from treadle.integrations.onnxruntime.providers import CPU
from treadle.integrations.onnxruntime.settings import Overrides, Weight

_CLASSES = "onnxruntime.capi.onnxruntime_inference_collection"
_UINT8 = 2
_MARK = b"a placeholder of Treadle's"
_OTHER_MARK = _MARK.upper()
_NO_TRACES = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
"""Under these settings, a probe writes no file and logs nothing."""

_lock = threading.Lock()


def native_session(model: Path | bytes, options: Any, providers: list[Any]) -> Any:
    """ONNX Runtime's own, even if Treadle's is in its place or under its name."""
    return sys.modules[_CLASSES].InferenceSession(model, options, providers, treadle=False)


def probe_session_options(options: Any, model: Description) -> Overrides:
    """Options seldom set a weight, and one probe with small weights shows that they do not.

    Otherwise external weights keep their places, by which ONNX Runtime finds them in other files.
    Those may be too short for a mark, so the probe runs twice, and what stays the same was set.
    """
    small = {
        name: place and External(_UINT8, [len(_MARK)], place.location, 0, len(_MARK))
        for name, place in model.weights.items()
    }
    with suppress(BadValueError):
        sizes, weights = _probe(options, model.free_dimensions, small, _MARK)
        if all(weight.content == _MARK for weight in weights.values()):
            return Overrides(sizes, {}, {}, None)
    sizes, first = _probe(options, model.free_dimensions, model.weights, _MARK)
    _, second = _probe(options, (), model.weights, _OTHER_MARK)
    return Overrides(sizes, {name: x for name, x in first.items() if x == second[name]}, {}, None)


def refuse_adapters(run_options: Any) -> None:
    """An adapter adds inputs to a run, which a model with none then refuses."""
    try:
        _constant_session().run(None, {}, run_options)
    except Exception as error:
        raise UnsupportedError(
            f"Treadle cannot obey these run options; merge an adapter into the weights: {error}"
        ) from None


def _probe(
    options: Any,
    dimensions: Sequence[Sequence[str]],
    weights: Mapping[str, External | None],
    mark: bytes,
) -> tuple[dict[tuple[str, str], int], dict[str, Weight]]:
    """The pinned sizes, and the value of each weight, whose placeholder starts with `mark`."""
    ort, unique = sys.modules[_CLASSES], os.urandom(8).hex()
    inputs = {f"{unique}{i}": (name, denotation) for i, (name, denotation) in enumerate(dimensions)}
    names = {unique: None, **weights}  # since it refuses a model with nothing in it
    places = list(filter(None, weights.values()))
    with _beside_its_files(_model(inputs, names, mark), places, mark) as model:
        try:
            with _leaving_no_traces(options):
                session = native_session(model, options, [CPU])
            extents = {each.name: each.shape[1] for each in session.get_inputs()}
            sizes = {inputs[name]: n for name, n in extents.items() if isinstance(n, int)}
            feed = {
                name: ort.OrtValue.ortvalue_from_numpy(np.empty((0, sizes.get(key, 0)), np.uint8))
                for name, key in inputs.items()
            }
            values = session.run_with_ort_values(list(names), feed)[1:]
        except Exception as error:  # its error classes have no other base
            raise BadValueError(f"ONNX Runtime refuses these session options: {error}") from None
        return sizes, dict(zip(weights, map(_weight, values), strict=True))


@contextmanager
def _leaving_no_traces(options: Any) -> Iterator[None]:
    with _lock:
        settings = {key: getattr(options, key) for key in _NO_TRACES}
        try:
            for key, value in _NO_TRACES.items():
                setattr(options, key, value)
            yield
        finally:
            for key, value in settings.items():
                setattr(options, key, value)


@contextmanager
def _beside_its_files(model: bytes, places: list[External], mark: bytes) -> Iterator[bytes | Path]:
    """Each file is a hole, but for the mark at the start of each weight."""
    if not places:
        yield model
        return
    from tempfile import TemporaryDirectory  # which is slow to load

    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        for place in places:
            (path := Path(name, place.location)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                file.truncate(max(place.offset + place.size, path.stat().st_size))
                file.seek(place.offset)
                file.write(mark[: place.size])
        (path := Path(name, f"{Path(name).name}.onnx")).write_bytes(model)
        yield path


def _weight(value: Any) -> Weight:
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return Weight(value.element_type(), value.shape(), content)


@cache
def _constant_session() -> Any:
    options = sys.modules["onnxruntime"].SessionOptions()
    options.intra_op_num_threads = 1
    return native_session(_model({}, {"weight": None}, _MARK), options, [CPU])


# A probe is written in protobuf's wire format, since `onnx` is slow to import. The numbers are
# those of the fields in onnx.proto.


def _model(
    inputs: Mapping[str, tuple[str, str]], weights: Mapping[str, External | None], mark: bytes
) -> bytes:
    graph = _message(
        (2, "probe"),
        *((5, _placeholder(name, place, mark)) for name, place in weights.items()),
        *((11, _empty_input(name, *dimension)) for name, dimension in inputs.items()),
        *((12, _message((1, name))) for name in [*weights, *inputs]),
    )
    ir_version, opset = 8, _message((2, 17))
    return _message((1, ir_version), (7, graph), (8, opset))


def _empty_input(name: str, size: str, denotation: str) -> bytes:
    """Its shape is (0, size)."""
    shape = _message((1, _message((1, 0))), (1, _message((2, size), (3, denotation))))
    return _message((1, name), (2, _message((1, _message((1, _UINT8), (2, shape))))))


def _placeholder(name: str, place: External | None, mark: bytes) -> bytes:
    if place is None:
        return _message((1, len(mark)), (2, _UINT8), (8, name), (9, mark))
    entries = {"location": place.location, "offset": str(place.offset)}
    return _message(
        *((1, extent) for extent in place.shape),
        (2, place.element_type),
        (8, name),
        *((13, _message((1, key), (2, value))) for key, value in entries.items()),
        (14, 1),
    )


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            content = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(content)), content]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
