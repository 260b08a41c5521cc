"""Data flows one way through the package."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "onnx2torch_bridge"
ORDER = [
    *("errors", "atomic", "compare", "ops", "reading", "ir_tools", "opsets", "passes", "module"),
    *("lowering", "conversion", "inspection", "optimizing", "onnx_export", "codegen"),
    *("runtime", "validation", "exporting", "recovery", "backend", "cli", "__main__", "tuning"),
]
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imports(path):
    """The dotted names that a file imports, with relative ones resolved."""
    here = path.relative_to(PACKAGE.parent).parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = (*(here[: -node.level] if node.level else ()), *(node.module or "").split("."))
            yield from ((*filter(None, base), alias.name) for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_each_part_imports_only_what_stands_above_it():
    upward = [
        (str(path), ".".join(name))
        for path in FILES
        for name in imports(path)
        if name[0] == PACKAGE.name and name[1] not in ORDER[: ORDER.index(part_of(path)) + 1]
    ]
    assert not upward


def test_operators_need_only_torch_and_numpy():
    allowed = {*sys.stdlib_module_names, "torch", "numpy", PACKAGE.name}
    foreign = {
        name[0]
        for path in FILES
        if part_of(path) == "ops"
        for name in imports(path)
        if name[0] not in allowed or (name[0] == PACKAGE.name and name[1] not in ("ops", "errors"))
    }
    assert foreign <= {"PIL"}, "only ImageDecoder needs more"


def test_no_two_operator_files_share_a_name():
    """Generated source holds its copies of them in one folder."""
    names = [path.name for path in (PACKAGE / "ops").rglob("[!_]*.py")]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("oracle", [("onnxruntime",), ("onnx", "reference")])
def test_only_validation_uses_the_oracles(oracle):
    users = {part_of(path) for path in FILES for n in imports(path) if n[: len(oracle)] == oracle}
    assert users <= {"validation"}


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, onnx2torch_bridge; print(sorted({'torch', 'onnx'} & set(sys.modules)))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert printed.strip() == "[]"
