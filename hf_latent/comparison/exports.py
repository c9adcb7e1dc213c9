"""Times compare only on one engine, so if one model runs on llama.cpp, all are exported to it in one quantization."""

import json
import shutil
from collections.abc import Collection
from itertools import chain, count
from pathlib import Path
from typing import Any

from ..engines.opening import gguf_quantization, peek_kind

MADE = ".made_by_compare.json"


def plan_exports(
    given: dict[str, str], kinds: Collection[str], quantize: str | None, llama_cpp: str | Path | None, **hub: Any
) -> str | None:
    """The quantization that the models are measured in, or None for PyTorch. It refuses what could not be exported."""
    exported = {path: found for path in given.values() if (found := gguf_quantization(path, **hub))}
    if not (exported or quantize or llama_cpp):
        return None
    from ..engines.llamacpp.exporting import DEFAULT_QUANTIZATION, check_can_export

    types = {*exported.values(), *([quantize.lower()] if quantize else [])} or {DEFAULT_QUANTIZATION}
    if len(types) > 1:
        raise ValueError(f"times compare only in one quantization, but this has {' and '.join(sorted(types))}")
    if plain := [path for path in given.values() if peek_kind(path, **hub) == "plain"]:
        raise ValueError(f"{plain[0]} is a plain model, which is measured only on PyTorch; leave llama.cpp out")
    if len(exported) < len(kinds):
        check_can_export(min(types), llama_cpp)
    return min(types)


def export_all(
    checkpoints: dict[str, str], folder: Path, quantization: str, llama_cpp: str | Path | None, **hub: Any
) -> dict[str, str]:
    """Each model's export. One that an earlier call left in `folder` is made anew, as its model may have changed."""
    from ..engines.llamacpp.exporting import export_gguf

    exports = dict(checkpoints)
    for kind, checkpoint in checkpoints.items():
        if not gguf_quantization(checkpoint, **hub):
            names = chain([f"{kind}-{quantization}"], (f"{kind}-{quantization}-{number}" for number in count(2)))
            target = next(path for path in map(folder.joinpath, names) if _is_free(path, checkpoints.values()))
            if target.exists():
                shutil.rmtree(target)
            print(f"Exporting {checkpoint} to {target}", flush=True)
            export_gguf(checkpoint, target, llama_cpp, quantization, **hub)
            (target / MADE).write_text(_listing(target))
            exports[kind] = str(target)
    return exports


def _is_free(target: Path, given: Collection[str]) -> bool:
    """Whether nothing is there, or only what `export_all` has left."""
    if target.is_symlink() or any(Path(path).resolve() == target.resolve() for path in given):
        return False
    return not target.exists() or ((target / MADE).is_file() and (target / MADE).read_text() == _listing(target))


def _listing(folder: Path) -> str:
    """It changes with any file, and when the folder is copied."""
    files = {path: path.lstat() for path in sorted(folder.rglob("*")) if path != folder / MADE}
    return json.dumps([(str(path.relative_to(folder)), s.st_size, s.st_ctime_ns) for path, s in files.items()])
