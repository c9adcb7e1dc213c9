import ast
import re
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "model": set(),
    "data": set(),
    "evaluation": {"model", "data"},
    "tracing": {"model", "data", "evaluation"},
    "hub": {"model", "data", "evaluation", "version"},
    "training": {"model", "data", "evaluation", "hub", "option"},
    "engines": {"model", "data", "evaluation", "hub"},
    "comparison": {"model", "data", "evaluation", "hub", "training", "engines"},
}


def imported_modules(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    modules = {name for path in (ROOT / "hf_latent" / folder).rglob("*.py") for name in imported_modules(path)}
    own = {name.split(".")[1] for name in modules if name.startswith("hf_latent.")}
    assert {folder} <= own <= {folder} | MAY_IMPORT[folder]


def test_no_folder_has_more_than_16_python_files():
    files = [path for top in ("hf_latent", "tests", "benchmarks") for path in (ROOT / top).rglob("*.py")]
    assert {folder for folder, count in Counter(path.parent for path in files).items() if count > 16} == set()


def test_only_the_backbone_folder_knows_of_hooks():
    knowing = {
        path.relative_to(ROOT).parent.as_posix()
        for top in ("hf_latent", "benchmarks")
        for path in (ROOT / top).rglob("*.py")
        if any(".backbone.hooks" in name for name in imported_modules(path))
        or (top == "hf_latent" and re.search(r"StopPass|register_forward|\.forward = ", path.read_text("utf-8")))
    }
    assert knowing == {"hf_latent/model/backbone"}


def test_no_model_or_trainer_argument_is_typed_as_any():
    untyped = [
        (path.name, node.arg)
        for path in (ROOT / "hf_latent").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.arg)
        and node.arg in ("model", "trainer")
        and node.annotation
        and "Any" in ast.unparse(node.annotation)
    ]
    assert untyped == []
