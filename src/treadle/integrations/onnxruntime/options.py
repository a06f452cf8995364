"""`SessionOptions` and `RunOptions`. Most fields tune ONNX Runtime, and are only kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from treadle.errors import BadKeyError, BadValueError, UnsupportedError
from treadle.integrations.onnxruntime.description import Description
from treadle.integrations.onnxruntime.settings import Overrides, Weight
from treadle.integrations.onnxruntime.values import OrtValue, tensor_in

_FOLDER = "session.model_external_initializers_file_folder_path"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """The public attributes of the class are the fields' defaults, and no others can be set."""

    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def __init__(self) -> None:
        self._config: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or hasattr(self, name)):
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        self._config[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._config:
            raise BadKeyError(f"these options have no entry {key!r}")
        return self._config[key]


class RunOptions(_Options):
    terminate = False
    only_execute_path_to_fetches = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry

    def add_active_adapter(self, adapter: object) -> None:
        raise UnsupportedError("Treadle has no adapters: merge an adapter into the weights")


class SessionOptions(_Options):
    intra_op_num_threads = 0
    """The threads of this session, or 0 for those of the process."""
    inter_op_num_threads = 0
    use_per_session_threads = True
    use_deterministic_compute = False
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath = ""
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry

    def __init__(self) -> None:
        super().__init__()
        self._initializers: dict[str, OrtValue] = {}
        self._external_initializers: dict[str, OrtValue] = {}
        self._files: dict[str, memoryview] = {}
        self._by_name: dict[str, int] = {}
        self._by_denotation: dict[str, int] = {}
        self._providers: dict[str, Mapping[str, Any]] = {}

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = OrtValue(tensor_in(value))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        _require_equal_lengths(names, values)
        held = map(OrtValue, map(tensor_in, values))
        self._external_initializers.update(zip(names, held, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        _require_equal_lengths(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._by_name[name] = _checked_size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._by_denotation[denotation.lower()] = _checked_size(size)

    def add_provider(self, provider_name: str, provider_options: dict[str, Any]) -> None:
        """It serves if the session is given no `providers`."""
        self._providers[provider_name] = provider_options

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> None:
        """The library is never loaded, so a model that needs one of its operators is refused."""

    def _overrides(self, model: Description) -> Overrides:
        sizes: dict[tuple[str, str], int] = {}
        for name, denotation in model.free_dimensions:
            given = {self._by_name.get(name), self._by_denotation.get(denotation.lower())}
            for size in (size for size in given if size is not None):
                if sizes.setdefault((name, denotation), size) != size:
                    raise BadValueError(f"the session options give {name!r} two sizes")
        for name in self._external_initializers:
            if not model.weights.get(name):
                raise BadValueError(f"the model has no weight {name!r} with external data")
        weights = {
            name: Weight(value.element_type(), value.shape(), value.numpy().tobytes())
            for name, value in (self._external_initializers | self._initializers).items()
            if name in model.weights
        }
        files = {name: bytes(content) for name, content in self._files.items()}
        return Overrides(sizes, weights, files, self._config.get(_FOLDER))


def _require_equal_lengths(*lists: Sequence[Any]) -> None:
    if len(lengths := set(map(len, lists))) > 1:
        raise BadValueError(f"these lists must have one length, not {sorted(lengths)}")


def _checked_size(size: int) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise BadValueError(f"a size is a whole number, not {size!r}")
    return int(size)
