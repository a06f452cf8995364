"""One HTML page about a model. It runs no script and fetches nothing."""

from __future__ import annotations

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element, tostring

from treadle.driver.kernels import Kernels
from treadle.driver.pipeline import by_name, legalize_passes
from treadle.driver.stages import schedule_trace
from treadle.inspection.diagram import ROW_HEIGHT, Step, drawing, steps_of
from treadle.inspection.markup import tag
from treadle.inspection.tables import (
    PLAIN_LOOPS,
    PROFILE_FIGURES,
    PROFILE_LEGEND,
    figures,
    printable,
    signature,
)
from treadle.ir.module import IRModule
from treadle.relax.expr import Function
from treadle.runtime.progress import report
from treadle.tuning.records import kernels_of

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_WEIGHT = re.compile(r'metadata\["relax\.Constant"\]\[\d+\]')
"""As the printer refers to one. Any pass that drops one would renumber all the rest."""
_CHANGES = {"+": "ins", "-": "del", "@": "span.place", " ": "span"}

Row = Mapping[str, Any]


class Page:
    def __init__(
        self, source: Any, target: Any, dims: Mapping[str, int], quantize: str | None
    ) -> None:
        modules: list[IRModule] = []
        self.kernels = kernels = Kernels(source, target, dims, quantize, modules.append)
        stages = "imported", *by_name(legalize_passes(kernels.target)), "scheduled"
        self._history = dict(zip(stages, [*modules, kernels.scheduled], strict=True))
        self._anchors = {name: f"kernel{i}" for i, name in enumerate(kernels_of(kernels.mod))}

    def html(self, title: str, notes: Sequence[str], profile: Sequence[Row]) -> str:
        """The `notes` say how the profile was measured, or why it was not."""
        report("Drawing", 0, 1)
        fused = _functions(self.kernels.mod)
        calls = [step for steps in fused.values() for step in steps if step.kernel]
        sections = {
            "Profile": [*(tag("p", printable(note)) for note in notes), *self._profile(profile)],
            "Graph": self._graph(calls),
            "Fusion groups": self._groups(fused),
            "Passes": self._passes(),
            "Kernels": self._sources(calls),
        }
        ids = {name: name.split()[0].lower() for name in sections}
        style = files(__package__).joinpath("page.css").read_text("utf-8")
        head = [
            tag("meta", charset="utf-8"),
            tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"{printable(title)} - Treadle"),
            tag("style", f":root {{ --row: {ROW_HEIGHT}px }}\n{style}"),
        ]
        links = tag("nav", (tag("a", name, href=f"#{ids[name]}") for name in sections))
        body = (tag("section", tag("h2", name), sections[name], id=ids[name]) for name in sections)
        header = tag("header", tag("h1", printable(title)), links)
        root = tag("html", tag("head", head), tag("body", header, tag("main", body)), lang="en")
        return f"<!DOCTYPE html>\n{tostring(root, 'unicode', method='html')}\n"

    def _link(self, name: str) -> Element:
        if name not in self._anchors:
            return tag("span", printable(name))
        return tag("a", printable(name), href=f"#{self._anchors[name]}")

    def _profile(self, profile: Sequence[Row]) -> Iterator[Element]:
        def cells(row: Row) -> Iterator[Element]:
            yield tag("td", tag("meter", value=f"{row['share']:.4f}", max=profile[0]["share"]))
            yield from (tag("td.number", figure) for figure in figures(row))
            yield tag("td", row["bound"])
            yield tag("td", self._link(row["name"]), f" {PLAIN_LOOPS}" * row["has_plain_loops"])
            yield tag("td", signature(row))
            yield _names("td", row["nodes"])

        if profile:
            numbers = (tag("th.number", name) for name in PROFILE_FIGURES)
            words = (tag("th", name) for name in ("bound", "kernel", "operands", "nodes"))
            rows = (tag("tr", cells(row)) for row in profile)
            yield tag("table", tag("tr", tag("th"), numbers, words), rows)
            yield tag("p", PROFILE_LEGEND)

    def _graph(self, calls: Sequence[Step]) -> Iterator[Element]:
        homes = {node: call.kernel for call in calls for node in call.nodes}

        def home(step: Step) -> Element:
            name = next((homes[node] for node in step.nodes if node in homes), None)
            return self._link(name if name and not step.is_terminal else "")

        yield tag("p", "As imported, without its weights: each operator, the node that it came "
                  "from, and the kernel that computes that node.")  # fmt: skip
        for name, steps in _functions(self._history["imported"]).items():
            rows = ([tag("b", printable(s.operation)), *_details(s), home(s)] for s in steps)
            yield from _diagram(name, steps, rows)

    def _groups(self, fused: Mapping[str, Sequence[Step]]) -> Iterator[Element]:
        yield tag("p", "After the graph passes: each kernel call, and the nodes fused into it.")
        for name, steps in fused.items():
            rows = ([tag("b", self._link(step.operation)), *_details(step)] for step in steps)
            yield from _diagram(name, steps, rows)

    def _passes(self) -> Iterator[Element]:
        yield tag("p", "What each pass changed, function by function.")
        printed: dict[int, list[str]] = {}

        def lines(mod: IRModule, name: str) -> list[str]:
            if name not in mod:
                return []
            if id(mod[name]) not in printed:
                printed[id(mod[name])] = _WEIGHT.sub("weight", mod[name].script()).splitlines()
            return printed[id(mod[name])]

        pairs = itertools.pairwise(self._history.items())
        for done, ((_, before), (title, after)) in enumerate(pairs):
            report("Drawing", done, len(self._history))
            changes = {
                name: list(difflib.unified_diff(lines(before, name), lines(after, name), n=2))[2:]
                for name in {**after.global_var_map, **before.global_var_map}
            }
            yield _pass(title, {name: diff for name, diff in changes.items() if diff})

    def _sources(self, calls: Sequence[Step]) -> Iterator[Element]:
        groups = defaultdict(list)
        for call in calls:
            groups[call.kernel].append(call.nodes)
        for name, kernel in kernels_of(self.kernels.mod).items():
            listed = tag("ol", (_names("li", nodes) for nodes in groups[name]))
            trace = schedule_trace(kernel, self.kernels.cpu)
            yield tag(
                "article",
                tag("h3", printable(name)),
                tag("details", tag("summary", "The nodes of each call"), listed, open=""),
                tag("details", tag("summary", "TensorIR"), tag("pre", kernel.script())),
                tag("details", tag("summary", "Schedule"), tag("pre", trace)),
                id=self._anchors[name],
            )


def _functions(mod: IRModule) -> dict[str, list[Step]]:
    return {v.name_hint: steps_of(f) for v, f in mod.functions_items() if isinstance(f, Function)}


def _names(kind: str, names: Iterable[str]) -> Element:
    text = ", ".join(map(printable, names))
    return tag(f"{kind}.names", text, title=text)


def _details(step: Step) -> list[Element]:
    return [tag("span.type", step.result, title=step.result), _names("span", step.nodes)]


def _diagram(name: str, steps: Sequence[Step], rows: Iterable[list[Element]]) -> list[Element]:
    labels = tag("div.rows", (tag("div", cells) for cells in rows))
    return [tag("h3", printable(name)), tag("div.diagram", drawing(steps), labels)]


def _pass(title: str, changes: Mapping[str, Sequence[str]]) -> Element:
    if not changes:
        return tag("div.idle", title, tag("small", "no change"))
    functions = (
        tag(
            "details",
            tag("summary", printable(name), _counts(diff)),
            tag("pre.diff", (tag(_CHANGES[line[0]], line.rstrip()) for line in diff)),
            **({"open": ""} if name == "main" or len(changes) == 1 else {}),
        )
        for name, diff in changes.items()
    )
    total = _counts([line for diff in changes.values() for line in diff])
    return tag("details.pass", tag("summary", title, total), functions)


def _counts(diff: Sequence[str]) -> Element:
    added, removed = (sum(line[0] == sign for line in diff) for sign in "+-")
    return tag("small", tag("ins", f"+{added}"), tag("del", f"-{removed}"))
