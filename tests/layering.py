"""Checks that a folder imports only from those above it, that no files import each other in a circle, and
that every package is listed for the build."""

import ast
import graphlib
import os
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYERS = (
    "errors", "validation", "dtypes", "dlpack", "files", "cache", "encoding", "figures", "qmd", "regions",
    "findings", "device", "simulator", "driver", "plan", "image", "realize", "compiler", "dsl", "runtime",
    "analysis", "kernels", "tensor", "pytorch", "triton", "cuda", "testing", "selftest", "cli",
)  # fmt: skip
# A device sees bytes only.
FORBIDDEN = {"simulator": {"regions"}, "driver": {"regions", "simulator"}}


def sources():
    for folder, _, names in os.walk(ROOT / "wholeprog", followlinks=True):
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (node.module or "")
            yield from ((node.lineno, f"{prefix}.{alias.name}") for alias in node.names)


def import_problems(layer, text):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - FORBIDDEN.get(layer, set())
    for line, module in imported_modules(ast.parse(text)):
        package, _, rest = module.partition(".")
        if not package:
            yield f"{line}: relative import"
        elif package == "wholeprog" and rest.partition(".")[0] not in allowed:
            yield f"{line}: {layer} may not import {module}"


def circles(texts):
    """Circles among modules, given each one's text by name. Imports in functions and for typing count too."""
    graph = {}
    for name, text in texts.items():
        imported = (module for _, module in imported_modules(ast.parse(text)))
        # `from a import b` names either the module a.b or something inside the module a.
        graph[name] = {each if each in texts else each.rpartition(".")[0] for each in imported} & texts.keys()
    while True:
        try:
            graphlib.TopologicalSorter({name: sorted(graph[name]) for name in sorted(graph)}).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
        yield " imports ".join(circle)
        graph[circle[0]].remove(circle[1])


def problems():
    texts = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text()
        for path in sources()
    }
    yield from (f"a circle: {circle}" for circle in circles(texts))
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    for path in sources():
        relative = path.relative_to(ROOT)
        if ".".join(relative.parent.parts) not in listed:
            yield f"{relative}: its package is missing from pyproject.toml"
        layer = relative.parts[1].removesuffix(".py")
        if not layer.startswith("__"):
            yield from (f"{relative}:{problem}" for problem in import_problems(layer, path.read_text()))


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
