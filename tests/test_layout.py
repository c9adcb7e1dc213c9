import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "model": set(),
    "data": {"atomic"},
    "evaluation": {"model", "data"},
    "tracing": {"atomic", "model", "data", "evaluation"},
    "hub": {"model", "data", "evaluation", "version"},
    "training": {"atomic", "model", "data", "evaluation", "hub", "option"},
    "engines": {"model", "data", "evaluation", "hub"},
    "comparison": {"model", "data", "evaluation", "hub", "training", "engines", "version"},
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


def imports_by_file():
    """Each module's imports of our other modules, also those inside functions and those for annotations."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "hf_latent").rglob("*.py")
    }
    return {
        module: {name if name in paths else name.rpartition(".")[0] for name in imported_modules(path)} & paths.keys()
        for module, path in paths.items()
    }


@pytest.mark.parametrize("folder", ["model", "training"])
def test_no_files_import_one_another_in_a_circle(folder):
    graph = {module: names for module, names in imports_by_file().items() if module.startswith(f"hf_latent.{folder}")}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(graph) > 40


def test_no_way_of_training_imports_another_and_only_the_choice_of_one_imports_any():
    def way(module):
        return module.split(".")[3] if module.startswith("hf_latent.training.methods.") else None

    crossing = {
        (module, way(name))
        for module, names in imports_by_file().items()
        for name in names
        if way(name) not in (None, way(module))
    }
    ways = ("baselines", "readable", "teacher_forcing", "token_exits", "unrolled")
    assert crossing == {("hf_latent.training.setup.method_choice", name) for name in ways}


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
