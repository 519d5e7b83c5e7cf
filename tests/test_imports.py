"""Imports run one way. Late ones count, and so do those that only a type checker follows."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

PACKAGE = "sglang_wavefill"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / PACKAGE).rglob("*.py")
}
# What each part must not reach, directly or through other modules.
FORBIDDEN = {
    "planner": "torch triton .kernels",
    "kernels": ".planner",
    "decode": "sglang vllm .engines .bench .serving",
    "engines": ".bench .serving",
    "engines.sglang": "vllm .engines.vllm",
    "engines.vllm": "sglang .engines.sglang",
    "serving": "torch triton sglang vllm",
}


def imported_by(path):
    """Ours are named as in `FILES`, and others as they are written."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names):
                homes = name, f"{name}.__init__", source, f"{source}.__init__"
                yield next((home for home in homes if home in FILES), source)


IMPORTS = {module: set(imported_by(path)) for module, path in FILES.items()}


def is_within(module, package):
    return f"{module}.".startswith(f"{resolve_name(package, PACKAGE)}.")


def reached_from(part):
    pending = [module for module in FILES if is_within(module, f".{part}")]
    importers = dict.fromkeys(pending)
    while pending:
        module = pending.pop()
        for imported in IMPORTS.get(module, set()) - importers.keys():
            importers[imported] = module
            pending.append(imported)
    return importers


@pytest.mark.parametrize("depth", range(2, max(name.count(".") for name in FILES) + 2))
def test_there_is_no_cycle_among_packages_or_modules(depth):
    def holder(module):
        return ".".join(module.split(".")[:depth])

    graph = defaultdict(set)
    for module, imports in IMPORTS.items():
        graph[holder(module)] |= set(map(holder, imports & FILES.keys())) - {holder(module)}
    TopologicalSorter(graph).prepare()  # Its error names the cycle.


@pytest.mark.parametrize("part", FORBIDDEN)
def test_a_part_reaches_nothing_that_it_must_do_without(part):
    importers = reached_from(part)
    assert importers
    assert not [
        f"{importer} imports {module}"
        for module, importer in importers.items()
        if any(is_within(module, package) for package in FORBIDDEN[part].split())
    ]
