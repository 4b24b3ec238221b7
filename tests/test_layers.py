"""Imports go one way: reference, then the attention API, then conformance, then the commands."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tilewise

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python" / "tilewise"
COMMANDS = ("tilewise.cli", "tilewise.bench", "tilewise.lab", "tilewise.cost")


def imports(paths):
    """Yield (file, module) for every import, with a relative one's dots kept."""
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = "." * node.level + (f"{node.module}." if node.module else "")
                yield from ((path, base + alias.name) for alias in node.names)


def test_the_reference_imports_nothing_else_of_the_project():
    found = list(imports((ROOT / "reference").rglob("*.py")))
    assert found
    for path, module in found:
        dots = len(module) - len(module.lstrip("."))
        assert not module.startswith(("tilewise", "reference", "conformance")), path
        assert dots <= len(path.relative_to(ROOT / "reference").parts), path


def test_the_attention_api_imports_neither_the_checker_nor_the_commands():
    entries = {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}
    files = {*PACKAGE.glob("*.py"), *PACKAGE.glob("torch/*.py")} - entries
    assert len(files) > 8
    for path, module in imports(files):
        absolute = f"tilewise{module}" if module.startswith(".") else module
        assert not absolute.startswith(("tilewise.conformance", *COMMANDS)), path


def test_conformance_imports_absolutely_and_never_the_commands():
    found = list(imports((ROOT / "conformance").rglob("*.py")))
    assert found
    for path, module in found:
        assert not module.startswith((".", "reference", "conformance", *COMMANDS)), path


@pytest.mark.parametrize("name", tilewise.__all__)
def test_every_public_name_exists_and_no_module_shadows_a_function(name):
    is_module = (PACKAGE / name).exists() or (PACKAGE / f"{name}.py").exists()
    assert callable(getattr(tilewise, name)) != is_module


def test_importing_tilewise_loads_neither_torch_nor_the_checker():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, tilewise; print(*sys.modules)"], text=True)
    assert not {"torch", "rich", "tilewise.conformance"} & set(loaded.split())
