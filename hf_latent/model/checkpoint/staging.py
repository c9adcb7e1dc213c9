"""Replacing a folder's files so that a failure or a kill, at any moment, leaves one model, never a mix of two.

The new files are written to a scratch folder. If they replace a model, that folder is renamed to `_saved-model`, and
stays intact while its files are linked into place. `config.json` is the first to go and the last to come back, so
nothing loads the folder in between. `readable_folder` then points to `_saved-model`, and the next save finishes.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

CONFIG, SCRATCH, SAVED = "config.json", "_saving-", "_saved-model"
# A stale shard would shadow the new weights, and an adapter config would send AutoModel to the bare base.
REPLACED_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "adapter_config.json",
]


def readable_folder(folder: Path) -> Path:
    """`folder`, or the complete model inside it that an interrupted save had not yet put in place."""
    return folder / SAVED if not (folder / CONFIG).exists() and (folder / SAVED / CONFIG).exists() else folder


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Mounted object stores have no hard links.
        shutil.copy2(source, target)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` only once all of them have been written."""
    folder.mkdir(parents=True, exist_ok=True)
    key = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    # Several ranks may save to one folder, and each clears what it finds left behind.
    with FileLock(Path(tempfile.gettempdir(), f"hf_latent-{key}.lock"), mode=0o666):
        if readable_folder(folder) != folder:
            _install(folder / SAVED, folder, keep_source=True)
        _clear_leftovers(folder)
        try:
            (scratch := folder / f"{SCRATCH}files").mkdir()
            yield scratch
            flush(scratch)
            if _holds_a_model(scratch) and (folder / CONFIG).exists():
                _replace_model(scratch.rename(folder / SAVED), folder)
            else:
                _install(scratch, folder, keep_source=False)
        finally:
            _clear_leftovers(folder)


def flush(folder: Path) -> None:
    """A network file system may report a full disk only now, and a power cut must not find the files empty."""
    for file in _files(folder):
        with (folder / file).open("r+b") as handle:
            os.fsync(handle.fileno())


def _files(folder: Path) -> list[Path]:
    """Relative paths, with the config last."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(files, key=lambda file: (file == Path(CONFIG), file))


def _holds_a_model(folder: Path) -> bool:
    return (folder / CONFIG).exists() and any(folder.glob("*.safetensors"))


def _replace_model(saved: Path, folder: Path) -> None:
    try:
        _install(saved, folder, keep_source=True)
    except BaseException as error:
        # After an interrupt or a passing fault, a second attempt leaves a folder that anything can load.
        with suppress(OSError):
            _install(saved, folder, keep_source=True)
        if isinstance(error, OSError) and readable_folder(folder) == saved:
            raise OSError(f"{error}. The new model is whole in {saved}; load it from there, or save again") from error
        raise


def _install(source: Path, folder: Path, keep_source: bool) -> None:
    if _holds_a_model(source):
        (folder / CONFIG).unlink(missing_ok=True)
        for stale in [path for pattern in REPLACED_FILES for path in folder.glob(pattern)]:
            stale.unlink()
    for file in _files(source):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        moved = folder / f"{SCRATCH}link" if keep_source else source / file
        if keep_source:
            moved.unlink(missing_ok=True)
            link_or_copy(source / file, moved)
        moved.replace(folder / file)


def _clear_leftovers(folder: Path) -> None:
    """What cannot be deleted now does no harm, and the next save tries again."""
    with suppress(OSError):
        if (folder / SAVED).exists() and (folder / CONFIG).exists():
            # Renamed first, so that no part of it can be taken for a complete model.
            (folder / SAVED).rename(tempfile.mkdtemp(prefix=SCRATCH, dir=folder) / Path(SAVED))
    for path in folder.glob(f"{SCRATCH}*"):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
