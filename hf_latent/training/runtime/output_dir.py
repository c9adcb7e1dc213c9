"""`OutputDirectory`: whose run a folder holds, and which of its checkpoints to resume or to remove."""

import logging
from pathlib import Path

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from ...hub.checkpoint_folders import (
    checkpoints_in,
    clear_leftovers,
    discard,
    is_complete,
    last_checkpoint,
    restore_replaced,
)
from ...model.checkpoint.staging import CONFIG, readable_folder

logger = logging.getLogger(__name__)


class OutputDirectory:
    """Nothing in it is deleted until its replacement is complete."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.is_owned = trainer, False
        # Left in place, these would count towards save_total_limit, or be resumed in place of this run's.
        self.outdated: list[Path] = []

    @property
    def path(self) -> Path:
        return Path(self.trainer.args.output_dir)

    def claim(self, resume: str | Path | bool | None) -> str | None:
        """Return the checkpoint to resume from. Refuse to start a new run on top of another."""
        if self.trainer.args.should_save:
            restore_replaced(self.path)
        self.trainer.accelerator.wait_for_everyone()
        if resume is True:
            resume = self._last_to_resume()
        if resume and not is_complete(Path(str(resume))):
            raise ValueError(f"{resume} is not a whole training checkpoint; resume_from_checkpoint=True finds the last")
        continues = self.is_owned or (resume and Path(str(resume)).resolve().parent == self.path.resolve())
        if not continues:
            self._refuse_another_run()
        self.outdated = [path for path in checkpoints_in(self.path) if not continues or not is_complete(path)]
        self.is_owned = True
        if self.trainer.args.should_save:
            clear_leftovers(self.path)
        return str(resume) if resume else None

    def claim_for_saving(self) -> None:
        """For a save without any training."""
        if not self.is_owned:
            self._refuse_another_run()
            self.is_owned = not checkpoints_in(self.path)

    def discard_outdated(self, replacement: Path) -> None:
        for path in self.outdated:
            if path.exists() and path.resolve() != replacement.resolve():
                logger.warning("removing %s, which is incomplete or from the run being replaced", path)
                discard(path)
        self.outdated = []

    def _last_to_resume(self) -> Path:
        if (last := last_checkpoint(self.path)) is None:
            raise ValueError(f"{self.path} holds no whole checkpoint to resume from")
        complete = filter(is_complete, reversed(checkpoints_in(self.path)))
        if (newest := max(complete, key=lambda path: (path / TRAINER_STATE_NAME).stat().st_mtime_ns)) != last:
            logger.warning(
                "resuming %s, though %s was written later; name that one to go on from it", last, newest.name
            )
        return last

    def _refuse_another_run(self) -> None:
        holds_a_run = any((path / CONFIG).exists() for path in (readable_folder(self.path), *checkpoints_in(self.path)))
        # Every rank has looked before any rank writes.
        self.trainer.accelerator.wait_for_everyone()
        if holds_a_run and not self.trainer.args.overwrite_output_dir:
            raise FileExistsError(
                f"{self.path} already holds a run; choose another output_dir, continue it with "
                "resume_from_checkpoint, or replace it with overwrite_output_dir"
            )
