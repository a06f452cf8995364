"""Weights as MLC LLM ships them: shards of raw bytes, and an index in JSON."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.dtype import DataType
from treadle.errors import BadKeyError, BadValueError
from treadle.runtime.device import Device, device
from treadle.runtime.saving import write_file
from treadle.runtime.tensor import Tensor, tensor

_INDEX, _RAW, _HALVED = "tensor-cache.json", "raw", "f32-to-bf16"
_BFLOAT16 = DataType("bfloat16")
_Folder = str | os.PathLike[str]
_Entry = tuple[dict[str, Any], bytes]

_loaded: dict[str, Tensor] = {}
"""What the registered functions have read."""


def to_bfloat16_bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(_BFLOAT16.numpy).view(np.uint16)


def from_bfloat16_bits(bits: NDArray[Any]) -> NDArray[Any]:
    return bits.view(_BFLOAT16.numpy).astype(np.float32)


def dump_tensor_cache(
    params: Mapping[str, Any] | Iterable[tuple[str, Any]],
    cache_dir: _Folder,
    encode_format: str = _HALVED,
    meta_data: Any = None,
    shard_cap_mb: float = 32,
    show_progress: bool = True,
    update_if_exists: bool = False,
) -> None:
    """The format "f32-to-bf16" rounds float32 tensors, and "raw" keeps them.

    `meta_data` may be a function, which is called after the last tensor has been taken.
    """
    if encode_format not in (_RAW, _HALVED):
        raise BadValueError(f"the formats are {_RAW!r} and {_HALVED!r}, not {encode_format!r}")
    (folder := Path(cache_dir)).mkdir(parents=True, exist_ok=True)
    is_update = update_if_exists and (folder / _INDEX).exists()
    index = _index(folder) if is_update else {"metadata": {}, "records": []}
    pairs = params.items() if isinstance(params, Mapping) else params
    entries = (_encoded(name, value, encode_format) for name, value in pairs)
    for records, data in _shards(entries, shard_cap_mb * 2**20):
        names = {record["name"] for record in records}
        for shard in index["records"]:
            shard["records"] = [old for old in shard["records"] if old["name"] not in names]
        file = f"params_shard_{len(index['records'])}.bin"
        write_file(folder / file, data)
        digest = hashlib.md5(data, usedforsecurity=False).hexdigest()
        facts = {"dataPath": file, "format": "raw-shard", "nbytes": len(data), "md5sum": digest}
        index["records"].append(facts | {"records": records})
    if meta_data is not None:
        index["metadata"] = meta_data() if callable(meta_data) else meta_data
    write_file(folder / _INDEX, json.dumps(index, indent=4).encode())


def _encoded(name: str, value: Any, form: str) -> _Entry:
    array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    record = {"name": name, "shape": array.shape, "dtype": str(array.dtype), "format": form}
    data = (to_bfloat16_bits(array) if _is_halved(record) else array).tobytes()
    return record | {"nbytes": len(data)}, data


def _is_halved(record: Mapping[str, Any]) -> bool:
    return (record["format"], record["dtype"]) == (_HALVED, "float32")


def _shards(entries: Iterable[_Entry], most: float) -> Iterator[tuple[list[dict[str, Any]], bytes]]:
    records: list[dict[str, Any]] = []
    joined = bytearray()
    for record, data in entries:
        if records and len(joined) + len(data) > most:
            yield records, bytes(joined)
            records, joined = [], bytearray()
        records.append(record | {"byteOffset": len(joined)})
        joined += data
    if records:
        yield records, bytes(joined)


def _index(folder: Path) -> Any:
    return json.loads((folder / _INDEX).read_bytes())


def load_tensor_cache(cachepath: _Folder, device: Device) -> tuple[dict[str, Tensor], Any]:
    """The tensors by name, and the metadata. The path is that of the folder, or of its index."""
    path, tensors = Path(cachepath), {}
    folder = path.parent if path.name == _INDEX else path
    for shard in (index := _index(folder))["records"]:
        data = (file := folder / shard["dataPath"]).read_bytes()
        if len(data) != shard["nbytes"]:
            raise BadValueError(f"{file} has {len(data)} bytes, but should have {shard['nbytes']}")
        for record in shard["records"]:
            raw = np.frombuffer(data, np.uint8, record["nbytes"], record["byteOffset"])
            dtype = DataType(record["dtype"]).numpy
            values = from_bfloat16_bits(raw) if _is_halved(record) else raw.view(dtype)
            tensors[record["name"]] = tensor(values.reshape(record["shape"]), device)
    return tensors, index.get("metadata", {})


def _load(path: _Folder, device_type: int, index: int) -> None:
    _loaded.update(load_tensor_cache(path, device(device_type, index))[0])


def _named(names: Iterable[str]) -> list[Tensor]:
    try:
        return [_loaded[name] for name in names]
    except KeyError as name:
        raise BadKeyError(f"no tensor cache that was loaded has {name}") from None


def _numbered(prefix: str, count: int) -> list[Tensor]:
    """`prefix_0`, `prefix_1` and so on: so many, or as many as there are if that is negative."""
    names = (f"{prefix}_{k}" for k in itertools.count())
    found = itertools.takewhile(_loaded.__contains__, names)
    return _named(found if count < 0 else itertools.islice(names, count))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tensor_cache.load": _load,
    "tensor_cache.get": _loaded.get,
    "tensor_cache.clear": _loaded.clear,
    "param_array_from_cache": _numbered,
    "param_array_from_cache_by_name": _named,
}
"""What programs call as `vm.builtin.*`."""
