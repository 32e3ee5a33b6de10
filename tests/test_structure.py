"""The shape of the package. import-linter checks the layers between its packages; these check inside them too."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "raypipe"


def parse_modules(package):
    """The syntax tree of every module, by its dotted name."""
    trees = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return trees


def imported_modules(tree, known):
    """The `known` modules that a tree imports anywhere, inside functions too."""
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in known else node.module)
    return imported & known


def check_for_import_cycles(package):
    trees = parse_modules(package)
    graph = {name: imported_modules(tree, trees.keys()) for name, tree in trees.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_modules_import_each_other():
    check_for_import_cycles(PACKAGE)


def test_a_cycle_through_a_lazy_import_is_found(tmp_path):
    (tmp_path / "sample").mkdir()
    (tmp_path / "sample/first.py").write_text("from sample.second import start")
    (tmp_path / "sample/second.py").write_text("def start():\n    from sample import first")
    with pytest.raises(graphlib.CycleError):
        check_for_import_cycles(tmp_path / "sample")


def test_no_class_name_is_defined_twice():
    modules_by_class = defaultdict(list)
    for module, tree in parse_modules(PACKAGE).items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules_by_class[node.name.lstrip("_")].append(module)
    assert "Trainer" in modules_by_class
    assert {name: modules for name, modules in modules_by_class.items() if len(modules) > 1} == {}


def test_importing_the_command_imports_neither_torch_nor_ray():
    code = "import sys, raypipe.cli; print(sorted({'raypipe', 'torch', 'ray', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['raypipe']"
