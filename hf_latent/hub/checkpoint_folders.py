"""The `checkpoint-N` folders of a run: finding the complete ones, and replacing or deleting one atomically."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from ..model.checkpoint.staging import SCRATCH

REPLACED, PUSHING = "_replaced-", "_pushing-"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first, complete or not."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def is_complete(checkpoint: Path) -> bool:
    """The trainer's state is written last, so a checkpoint is complete if that can be read."""
    from transformers.trainer import TRAINER_STATE_NAME  # Slow to import, and most commands meet no run's folder.

    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_text())
    except (OSError, ValueError):
        return False
    return True


def last_checkpoint(folder: str | Path) -> Path | None:
    return next(filter(is_complete, reversed(checkpoints_in(Path(folder)))), None)


def checkpoint_to_resume(output_dir: str, resume: str | Path | bool | None) -> Path | None:
    """The complete checkpoint that `resume_from_checkpoint` names, if it names one."""
    checkpoint = last_checkpoint(output_dir) if resume is True else resume and Path(resume)
    return checkpoint if checkpoint and is_complete(checkpoint) else None


def put_in_place(new: Path, checkpoint: Path) -> None:
    """Rename `new` to `checkpoint`. One that is already there is deleted only afterwards."""
    aside = checkpoint.with_name(REPLACED + checkpoint.name)
    if checkpoint.exists():
        checkpoint.rename(aside)
    try:
        new.rename(checkpoint)
    finally:
        restore_replaced(checkpoint.parent)


def restore_replaced(folder: Path) -> None:
    """Bring back a checkpoint that was moved aside for one that never came, or else delete it."""
    for aside in folder.glob(f"{REPLACED}checkpoint-*"):
        checkpoint = aside.with_name(aside.name.removeprefix(REPLACED))
        if checkpoint.exists():
            discard(aside)
        else:
            aside.rename(checkpoint)


def discard(checkpoint: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint cannot pass for a complete one."""
    with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=checkpoint.parent, ignore_cleanup_errors=True) as trash:
        checkpoint.rename(Path(trash, checkpoint.name))


def clear_leftovers(folder: Path) -> None:
    """Delete the scratch folders of a run that was killed."""
    for path in (*folder.glob(f"{SCRATCH}*"), *folder.glob(f"{PUSHING}*")):
        shutil.rmtree(path, ignore_errors=True)
