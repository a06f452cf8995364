"""List the public names of TVM that Treadle lacks: python tools/list_absent.py TVM_CHECKOUT

It reads only the names in the checkout's `python/tvm`, which must be at v0.23.0. It writes
`compat/absent.json`, by which each of them says that it is left out, and `docs/left-out.md`.
"""

from __future__ import annotations

import ast
import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[1]
TABLE, PAGE = ROOT / "src/treadle/compat/absent.json", ROOT / "docs/left-out.md"
HEADING = """# What is left out of TVM's API

These are the public modules and names of TVM 0.23 that Treadle lacks. Each one imports, and raises
an error that says so when it is used. Every other is there. A name is public if it has no leading
underscore, and a module or a class defines it, or a package exports it.
[coming-from-tvm.md](coming-from-tvm.md#what-does-not) says what matters most.
`python tools/list_absent.py TVM_CHECKOUT` writes this page.

| in | modules, with all that is under them | names | members of classes |
| --- | --- | --- | --- |
"""


class Upstream:
    """The names in a checkout's sources, which are parsed and never run."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        for file in folder.glob("tvm/**/*.py"):
            path = file.relative_to(folder)
            self.files[".".join(path.parent.parts)] = file.with_stem("__init__")
            self.files[".".join(path.with_suffix("").parts).removesuffix(".__init__")] = file
        self.methods: dict[tuple[str, str], list[str]] = {}
        self._origins: dict[str, dict[str, str]] = {}

    def is_package(self, module: str) -> bool:
        return self.files[module].stem == "__init__"

    def origins(self, module: str) -> dict[str, str]:
        """Each name that a module defines or takes from TVM, and the module that defines it."""
        if module in self.files and self.files[module].exists() and module not in self._origins:
            self._origins[module] = {}  # for an import that leads back here
            self._origins[module] = {n: m for n, m in self._bound(module) if n[0] != "_"}
        return self._origins.get(module, {})

    def _bound(self, module: str) -> Iterator[tuple[str, str]]:
        package = module if self.is_package(module) else module.rpartition(".")[0]
        for node in ast.parse(self.files[module].read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef):
                names = (x.name for x in node.body if isinstance(x, ast.FunctionDef))
                self.methods[module, node.name] = [name for name in names if name[0] != "_"]
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    yield name, module
                case (
                    ast.Assign(targets=[ast.Name(id=name)])
                    | ast.AnnAssign(target=ast.Name(id=name))
                ):
                    if name != "logger":
                        yield name, module
                case ast.ImportFrom():
                    source = resolve_name("." * node.level + (node.module or ""), package)
                    for alias in node.names if source.startswith("tvm") else ():
                        yield from self._imported(source, alias)

    def _imported(self, source: str, alias: ast.alias) -> Iterator[tuple[str, str]]:
        origins = self.origins(source)
        if alias.name == "*":
            yield from (x for x in origins.items() if x[1] == source or self.is_package(source))
        elif alias.name in origins or f"{source}.{alias.name}" not in self.files:
            yield alias.asname or alias.name, origins.get(alias.name, source)

    def public(self, module: str) -> list[str]:
        """What a module defines, or all that a package exports."""
        origins = self.origins(module)
        return [name for name in origins if origins[name] == module or self.is_package(module)]


def _imported(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        return None


def absent(upstream: Upstream) -> dict[str, dict[str, str]]:
    """Go through TVM's modules, parents first, and look for each name in Treadle's `tvm`."""
    TABLE.write_text("{}")  # so that only what Treadle really has is found
    tree = import_module("tvm._modules")
    table: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    homes: dict[ModuleType, str] = {}
    for name in sorted(name for name in upstream.files if "._" not in name):
        parent, _, last = name.rpartition(".")
        if (module := _imported(name)) is None:
            if (module := _imported(parent)) is None:
                continue
            if not _is_part(upstream, name, module, homes[module]):
                table[homes[module]]["modules"].add(last)
                continue
            table[homes[module]]["parts"].add(last)
            tree.add_part(homes[module], last)
            sys.modules[name] = module
        home = homes.setdefault(
            module, module.__name__ if module.__name__.startswith("tvm") else name
        )
        for public in upstream.public(name):
            if not hasattr(module, public):
                table[home]["names"].add(public)
            elif isinstance(cls := getattr(module, public), type):
                lacking = (x for x in upstream.methods.get((name, public), ()) if not _has(cls, x))
                table[home]["members"].update(f"{cls.__name__}.{member}" for member in lacking)
    for row in table.values():
        row["names"] -= row["modules"]
    rows = {
        m: {k: " ".join(sorted(x)) for k, x in sorted(row.items()) if x} for m, row in table.items()
    }
    return {module: row for module, row in sorted(rows.items()) if row}


def _has(cls: type, member: str) -> bool:
    """Whether the class has it, declares it or gives it to its instances."""
    family = [*cls.__mro__, *cls.__subclasses__()]
    if hasattr(cls, member) or any(member in inspect.get_annotations(x) for x in family):
        return True
    setters = (vars(base).get("__init__") for base in cls.__mro__)
    return any(
        member in setter.__code__.co_names for setter in setters if inspect.isfunction(setter)
    )


def _is_part(upstream: Upstream, name: str, module: ModuleType, home: str) -> bool:
    """Whether Treadle's `module` holds any of what TVM keeps in its sub-module `name`."""
    theirs, exported = upstream.origins(name), upstream.origins(home)
    if upstream.is_package(name):
        own = [x for x in theirs if theirs[x].startswith(name)]
    else:
        own = upstream.public(name) or list(theirs)
    return any(hasattr(module, x) and exported.get(x, theirs[x]) == theirs[x] for x in own)


def page(table: dict[str, dict[str, str]]) -> str:
    def cell(words: str) -> str:
        return ", ".join(f"`{word}`" for word in words.split())

    kinds = "modules", "names", "members"
    rows = ([module, *(row.get(kind, "") for kind in kinds)] for module, row in table.items())
    lines = (" | ".join(map(cell, row)) for row in rows if any(row[1:]))
    return HEADING + "".join(f"| {line} |\n" for line in lines)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (folder := Path(sys.argv[1], "python")).is_dir():
        sys.exit(__doc__)
    found = absent(Upstream(folder))
    TABLE.write_text(json.dumps(found, indent=1) + "\n")
    PAGE.write_text(page(found))
