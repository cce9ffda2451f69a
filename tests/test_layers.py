"""The shape of the package, as docs/package.md describes it."""

import ast
import graphlib
import re

import pytest

from kvgpt import ROOT

SCRIPTS = {f"kvgpt.{name}": ROOT / f"{name}.py" for name in ("model", "train", "generate")}
MODULES = SCRIPTS | {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "kvgpt").rglob("*.py")
    if path.parent.name != "kvgpt" or not path.name.startswith("__")
}


def imports(name):
    """Our modules that this one imports, anywhere in it."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[name].read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            inner = {f"{node.module}.{alias.name}" for alias in node.names}
            found |= (inner & set(MODULES)) or {node.module}
    return found & set(MODULES)


def below_the_command(name):
    """A script that is run starts by calling the command, which then imports it."""
    return imports(name) - ({"kvgpt.cli.main"} if name in SCRIPTS else set())


def test_each_part_imports_only_those_listed_above_it():
    page = (ROOT / "docs" / "package.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(?:kvgpt/)?(\w+)(?:/|\.py)` \|", page, re.M)
    rank = {name: order.index(name.split(".")[1]) for name in MODULES}
    upward = [(a, b) for a in MODULES for b in below_the_command(a) if rank[b] > rank[a]]
    assert upward == []


def test_no_modules_import_each_other():
    graph = {name: below_the_command(name) for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("name", ["kvgpt.train", "kvgpt.generate"])
def test_a_script_imports_few_of_our_modules(name):
    assert 0 < len(below_the_command(name)) <= 8


def test_few_files_lie_loose_in_the_package():
    assert len([path for path in (ROOT / "kvgpt").iterdir() if path.is_file()]) <= 12
