"""Imports run one way. Late ones count, and so do those that only a type checker follows."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT, run_python

PACKAGE = "sglang_wavefill"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / PACKAGE).rglob("*.py")
}
OPERATIONS = [path.parent.name for path in (ROOT / PACKAGE / "ops").glob("*/spec.py")]
assert len(OPERATIONS) >= 3
ENGINES = ["sglang", "vllm"]
# Each package imports only those before it.
ORDER = ["planner", "ops", "models", "tables", "race", "engines", "deploy", "ab", "cli"]
WITHOUT_TORCH = [
    *("planner", "models", "tables", "race", "settings", "status", "engines.registry"),
    *(f"ops.{op}.{module}" for op in OPERATIONS for module in ("spec", "config", "plan")),
    *(f"engines.{e}.{m}" for e in ("common", *ENGINES) for m in ("args", "http", "predict")),
    *(f"engines.{e}.{m}" for e in ENGINES for m in ("support", "compat", "defaults")),
    # Not `deploy.check`, which asks this machine for its GPU if it is given none.
    *(f"deploy.{module}" for module in ("check_live", "client", "command", "unit", "secrets")),
    "deploy.shell",
]
# What each part must not reach, directly or through other modules.
FORBIDDEN = [
    *((part, " .".join(["", "bench", *ORDER[i + 1 :]])) for i, part in enumerate(ORDER[:-1])),
    *((part, "torch triton sglang vllm") for part in WITHOUT_TORCH),
    *(
        (f"ops.{part}", " ".join(f".ops.{op}" for op in OPERATIONS if op != part))
        for part in ("common", *OPERATIONS)
    ),
    ("ops", "sglang vllm pydantic"),
    ("bench", ".engines .deploy .ab .cli"),
    ("engines", "aiohttp"),
    ("engines.common", "sglang vllm .engines.sglang .engines.vllm"),
    ("engines.sglang", "vllm .engines.vllm"),
    ("engines.vllm", "sglang .engines.sglang"),
    ("deploy", "sglang vllm"),
]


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
        if module == f"{PACKAGE}.__init__":  # Its public names load on first use.
            continue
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


@pytest.mark.parametrize(("part", "forbidden"), FORBIDDEN)
def test_a_part_reaches_nothing_that_it_must_do_without(part, forbidden):
    importers = reached_from(part)
    assert importers
    assert not [
        f"{importer} imports {module}"
        for module, importer in importers.items()
        if any(is_within(module, package) for package in forbidden.split())
    ]


@pytest.mark.parametrize("module", ["engines.sglang.plugin", "engines.vllm.plugin", "deploy.check"])
def test_loading_a_plugin_or_the_check_imports_no_torch(module):
    code = f"import sys, {PACKAGE}.{module}; sys.exit('torch' in sys.modules)"
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr


def test_every_package_but_the_root_holds_only_a_docstring():
    for module, path in FILES.items():
        if path.name == "__init__.py" and path.parent.name != PACKAGE:
            source = path.read_text(encoding="utf-8")
            assert ast.get_docstring(ast.parse(source)) and source.count("\n") == 1, module
