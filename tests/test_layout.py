import ast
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
    "training": {"model", "data", "evaluation", "hub"},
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
