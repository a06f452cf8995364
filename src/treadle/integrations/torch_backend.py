"""The back end of `torch.compile(model, backend="treadle")`.

PyTorch hands over graphs whose weights are inputs, and may change a weight between two calls. So
weights are read on every call, unless `options={"freeze": True}` lets them be packed as constants.
`quantize` needs them as constants too, and compiles again when one changes.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from treadle.driver.model import compile
from treadle.errors import BadKeyError, UnsupportedError
from treadle.frontend.torch.aliases import EagerAliases
from treadle.frontend.torch.function import as_module
from treadle.frontend.torch.signature import SYMBOLIC_NUMBERS, Signature, symbolic_axes
from treadle.frontend.torch.survey import decompositions, refuse_unsupported
from treadle.frontend.torch.tensors import as_array, as_tensor
from treadle.frontend.torch.traced import from_fx
from treadle.frontend.torch.walk import Graph
from treadle.integrations.checksum import checksum
from treadle.ir.module import IRModule
from treadle.ir.transform import Pass
from treadle.passes.quantize_weights import require_format
from treadle.runtime.model import ENTRY, Model

_DEFAULTS: dict[str, Any] = {"freeze": False, "quantize": None, "target": None, "cache": True}
"""With no target, a graph runs where its tensors are."""
_Build = Callable[[Sequence[Any], Sequence[int]], "_Variant"]
_Choice = Callable[[Sequence[Any]], "_Variant"]


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Gradients, if they are asked for, are PyTorch's own. It computes the graph again for them."""
    if unknown := (options or {}).keys() - _DEFAULTS.keys():
        raise BadKeyError(f"there is no option {min(unknown)!r}; there are {list(_DEFAULTS)}")
    require_format((options or {}).get("quantize"))
    return _traced(module, examples, _DEFAULTS | dict(options or {}))


def relax_dynamo(pipeline: Pass | None = None) -> Callable[..., Any]:
    """TVM's way to ask for the back end. `pipeline` is applied to each graph before its build."""
    return lambda module, examples: _traced(module, examples, _DEFAULTS | {"pipeline": pipeline})


def dynamo_capture_subgraphs(model: Callable[..., Any], *params: Any, **kwargs: Any) -> IRModule:
    """Call a model, and give each graph that PyTorch finds in it as a function `subgraph_N`.

    Weights are among the parameters, whatever `keep_params_as_input` says.
    """
    kwargs.pop("keep_params_as_input", None)
    captured = []

    def capture(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        captured.append((module, [(x.shape, x.dtype) for x in examples]))
        return module.forward

    torch.compiler.reset()  # or a graph that was compiled before would be missed
    with torch.no_grad():
        torch.compile(model, backend=capture, dynamic=False)(*params, **kwargs)
    whole = IRModule()
    for number, graph in enumerate(captured):
        mod = from_fx(*graph, unwrap_unit_return_tuple=True)
        names = {var.name_hint: f"{var.name_hint}_{number}" for var in mod.functions}
        whole.update(mod.replace_global_vars(names | {ENTRY: f"subgraph_{number}"}))
    return whole


def _traced(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    trace = aot_autograd(
        fw_compiler=lambda graph, _: _Compiled(graph, **options),
        bw_compiler=lambda graph, _: torch._functorch.aot_autograd.make_boxed_func(graph.forward),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )
    # With no budget for memory, no step has to be kept for the gradients.
    with functorch_config.patch(activation_memory_budget=0), EagerAliases():
        return trace(module, examples)  # type: ignore[no-any-return]


class _Compiled:
    """A graph of ATen operators, called as PyTorch calls it: with a list that it may empty."""

    _boxed_call = True

    def __init__(self, module: fx.GraphModule, freeze: bool, **options: Any) -> None:
        self._lock = threading.Lock()
        self._results = module.graph.output_node().args[0]
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._views, self._computed = _split(module.graph)
        self._attributes = {
            node: operator.attrgetter(node.target)(module)
            for node in self._views
            if node.op == "get_attr"
        }
        refuse_unsupported(graph := Graph(_with_outputs(module, self._computed)))
        build = partial(_Variant, graph, **options)
        traced = torch._guards.TracingContext.get().fw_metadata
        weights = [
            n
            for n in (traced.static_input_indices if freeze or options["quantize"] else ())
            if not symbolic_axes(self._placeholders[n].meta["val"])
        ]
        if options["quantize"] is None:
            self._variant_for: _Choice = _Frozen(build, weights)
        else:
            steady = [n for n in weights if not traced.input_info[n].mutates_data]
            self._variant_for = _Quantized(build, steady, is_trusted=freeze)

    def __call__(self, args: list[Any]) -> Any:
        values = dict(zip(self._placeholders, args, strict=True)) | self._attributes
        if self._computed:
            with self._lock:
                variant = self._variant_for(args)
            for node, result in zip(self._computed, variant(args), strict=True):
                values[node] = _as_traced(result, node.meta["val"])
        for node in self._views:
            if node.op == "call_function":
                given, named = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*given, **named)
        return fx.node.map_arg(self._results, values.__getitem__)


class _Frozen:
    """A frozen weight that is seen to change is an ordinary input from then on."""

    def __init__(self, build: _Build, weights: Sequence[int]) -> None:
        self._build, self._weights = build, weights
        self._stamps: dict[int, _Stamp] = {}
        self._variant: _Variant | None = None

    def __call__(self, args: Sequence[Any]) -> _Variant:
        if self._variant is None:
            stamps = {n: _Stamp.of(args[n]) for n in self._weights if not args[n].is_inference()}
        else:
            stamps = {n: old for n, old in self._stamps.items() if old == _Stamp.of(args[n])}
        if self._variant is None or len(stamps) < len(self._stamps):
            self._variant, self._stamps = self._build(args, list(stamps)), stamps
        return self._variant


class _Quantized:
    """Instances of a class share a graph, so each set of weights has a variant while it lives.

    PyTorch reports no write through `.data` or NumPy, so every call reads the weights for a
    checksum, unless the user `is_trusted` to make none. An inference tensor is always read.
    """

    def __init__(self, build: _Build, weights: Sequence[int], is_trusted: bool) -> None:
        self._build, self._weights, self._is_trusted = build, weights, is_trusted
        self._variants: dict[tuple[int, ...], tuple[list[_Stamp], _Variant]] = {}

    def __call__(self, args: Sequence[Any]) -> _Variant:
        weights = (args[n] for n in self._weights)
        stamps = [_Stamp.of(x, x.is_inference() or not self._is_trusted) for x in weights]
        key = tuple(stamp.address for stamp in stamps)
        if key not in self._variants or self._variants[key][0] != stamps:
            self._variants = {
                other: entry
                for other, entry in self._variants.items()
                if other != key and not any(stamp.storage.expired() for stamp in entry[0])
            }
            self._variants[key] = stamps, self._build(args, self._weights)
        return self._variants[key][1]


class _Stamp(NamedTuple):
    """It differs once a weight has changed."""

    storage: StorageWeakRef
    """This tells the weight from a later one at the same address."""
    address: int
    version: int
    checksum: bytes

    @classmethod
    def of(cls, weight: torch.Tensor, reads: bool = False) -> _Stamp:
        version = -1 if weight.is_inference() else weight._version
        contents = checksum(as_array(weight)) if reads else b""
        return cls(StorageWeakRef(weight.untyped_storage()), weight.data_ptr(), version, contents)


class _Variant:
    """A graph compiled with the arguments at the positions `frozen` as constants."""

    def __init__(
        self,
        graph: Graph,
        args: Sequence[Any],
        frozen: Sequence[int],
        pipeline: Pass | None = None,
        target: Any = None,
        **options: Any,
    ) -> None:
        target = _target(target, graph)
        nodes = graph.module.graph.find_nodes(op="placeholder")
        tensors = [n for n, x in enumerate(args) if isinstance(x, torch.Tensor) and n not in frozen]
        extents = {e for n in tensors for e in symbolic_axes(nodes[n].meta["val"]).values()}
        self._fed = tensors + [
            n
            for n, node in enumerate(nodes)
            if isinstance(traced := node.meta.get("val"), SYMBOLIC_NUMBERS)
            and traced.node.expr not in extents
            and traced.node.expr.free_symbols
            and node.users
        ]
        signature = Signature([nodes[n] for n in self._fed], {}, {})
        count = len(graph.module.graph.output_node().args[0])
        weights, outputs = (
            {nodes[n]: args[n] for n in frozen},
            dict.fromkeys(range(count), "output"),
        )
        mod = as_module(graph, signature, weights, outputs)
        mod = mod if pipeline is None else pipeline(mod)
        self._model: Model = compile(mod, target=target, **options)

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        results = self._model(*(_as_input(args[n]) for n in self._fed))
        return results if isinstance(results, tuple) else [results]


def _target(asked: Any, graph: Graph) -> Any:
    traced = tree_leaves([node.meta.get("val") for node in graph.module.graph.nodes])
    kinds = {x.device.type for x in traced if isinstance(x, torch.Tensor)}
    for kind in kinds - {"cpu", "cuda"}:
        raise UnsupportedError(f"the tensors must be on the CPU or on CUDA, not on {kind}")
    return asked or ("cuda" if "cuda" in kinds else "cpu")


def _as_input(value: Any) -> Any:
    if not torch.is_tensor(value):
        return np.array(value)
    return value if value.is_cuda else as_array(value)


def _split(graph: fx.Graph) -> tuple[list[fx.Node], list[fx.Node]]:
    """The views and the arithmetic on sizes that end a graph, and the results that they start from.

    PyTorch makes those views itself, so that outputs share memory just as they would without us.
    """
    needed, views, computed = set(graph.output_node().all_input_nodes), [], []
    for node in reversed(graph.nodes):
        if node in needed and node.op != "placeholder":
            if node.op == "get_attr" or _is_free(node):
                views.append(node)
                needed.update(node.all_input_nodes)
            else:
                computed.append(node)
    return views[::-1], computed[::-1]


def _is_free(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target.is_view) or node.target is torch.ops.aten.sym_size.int
    return not isinstance(node.target, torch._ops.HigherOrderOperator)


def _with_outputs(module: fx.GraphModule, outputs: Sequence[fx.Node]) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in outputs])
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)


def _as_traced(result: Any, traced: Any) -> Any:
    """A result with its axes in the order in memory that the code after it was traced for."""
    if not isinstance(traced, torch.Tensor):
        return np.asarray(result).item()
    made = as_tensor(result) if isinstance(result, np.ndarray) else torch.from_dlpack(result)
    order = _memory_order(traced)
    restored = sorted(range(len(order)), key=order.__getitem__)
    return made.to(traced.device).permute(order).contiguous().permute(restored).detach()


def _memory_order(traced: torch.Tensor) -> list[int]:
    """By the sizes of the example, since to compare symbols would add to PyTorch's guards."""
    strides = [n if isinstance(n, int) else n.node.hint or math.inf for n in traced.stride()]
    return sorted(range(traced.ndim), key=lambda axis: -strides[axis])
