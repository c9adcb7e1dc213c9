"""The trainer's pushes to the Hub. They run in a thread, so that no rank waits at a barrier for a slow upload."""

import logging
import shutil
import tempfile
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ...hub.checkpoint_folders import PUSHING
from ...model.checkpoint.staging import link_or_copy
from ...model.checkpoint.upload import upload
from .checkpoints import EXTRA_LOSSES
from .record import RECORD

logger = logging.getLogger(__name__)

RESUME_FILES = ("*.pt", "*.pth", TRAINER_STATE_NAME, EXTRA_LOSSES, RECORD)
POLL_SECONDS = 1


def default_repo_id(args: TrainingArguments) -> str:
    return args.hub_model_id or Path(args.output_dir).resolve().name


class HubPusher:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        # One thread, so that the commits keep their order. It starts at the first push.
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="hf_latent-push")
        self._last_push: Future[Any] | None = None

    @property
    def args(self) -> TrainingArguments:
        return self.trainer.args

    @property
    def repo_id(self) -> str:
        return self.trainer.hub_model_id or default_repo_id(self.args)

    def _upload(self, folder: Path, repo_id: str, **options: Any) -> Any:
        args = self.args
        defaults = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
        return upload(folder, repo_id, **defaults | {k: v for k, v in options.items() if v is not None})

    def push_output_dir(self, **options: Any) -> Future[Any] | None:
        """Upload the saved model after any push that is under way. Only the first rank gets a future."""
        if not self.trainer.is_world_process_zero():
            return None
        folder = Path(self.args.output_dir)
        self._last_push = self._uploader.submit(self._upload, folder, self.repo_id, ignore=RESUME_FILES, **options)
        return self._last_push

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Upload a snapshot, since the checkpoint may be rotated away first. A failure only warns."""
        args = self.args
        if not self.trainer.is_world_process_zero() or args.hub_strategy == "end":
            return
        self.trainer.callback_handler.on_push_begin(args, self.trainer.state, self.trainer.control)
        snapshot = Path(tempfile.mkdtemp(prefix=PUSHING, dir=checkpoint.parent), checkpoint.name)
        try:
            shutil.copytree(checkpoint, snapshot, copy_function=link_or_copy)
        except OSError as error:
            shutil.rmtree(snapshot.parent, ignore_errors=True)
            logger.warning("could not push %s: %s. Training goes on", checkpoint, error)
            return
        if self._last_push is not None and not (args.hub_always_push or args.hub_strategy == "all_checkpoints"):
            # One that is still waiting for its turn would only be overwritten by this one.
            self._last_push.cancel()
        self._last_push = self._uploader.submit(self._upload_checkpoint, snapshot, self.repo_id)
        self._last_push.add_done_callback(lambda _: shutil.rmtree(snapshot.parent, ignore_errors=True))

    def _upload_checkpoint(self, snapshot: Path, repo_id: str) -> None:
        message = f"Training in progress, step {snapshot.name.removeprefix('checkpoint-')}"
        try:
            self._upload(snapshot, repo_id, commit_message=message, ignore=RESUME_FILES)
            if self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
                subfolder = "last-checkpoint" if self.args.hub_strategy == "checkpoint" else snapshot.name
                self._upload(snapshot, repo_id, commit_message=f"{message}, checkpoint", subfolder=subfolder)
        except Exception as error:  # Nobody asks this thread for its result.
            logger.warning("%s. Training goes on", error)

    def wait(self) -> None:
        """Every rank asks again and again, because one long wait at a barrier would time out."""
        # The thread comes to this only after the last push and its clean-up.
        pending = [] if self._last_push is None else [self._uploader.submit(int)]
        while any(gather_object([bool(futures.wait(pending, POLL_SECONDS).not_done)])):
            pass
