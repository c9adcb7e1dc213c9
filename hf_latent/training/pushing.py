"""The trainer's pushes to the Hub. They run in a thread, so that no rank waits at a barrier for a slow upload."""

import logging
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from ..model.checkpoint_staging import link_or_copy
from ..model.checkpoint_upload import hub_errors, upload
from .checkpoint_folders import PUSHING
from .defaults import RECORD
from .sharding import on_any_rank

logger = logging.getLogger(__name__)

EXTRA_LOSSES = "extra_losses.safetensors"
RESUME_FILES = ("*.pt", "*.pth", TRAINER_STATE_NAME, EXTRA_LOSSES, RECORD)
POLL_SECONDS = 1


class PushingTrainer(Trainer):
    _last_push: Future[Any] | None = None

    @cached_property
    def _uploader(self) -> ThreadPoolExecutor:
        """One thread, so that the commits keep their order."""
        return ThreadPoolExecutor(1, thread_name_prefix="hf_latent-push")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        with hub_errors(self._repo_id()):
            super().init_hf_repo(token, private)

    def _repo_id(self) -> str:
        return (
            getattr(self, "hub_model_id", None) or self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        )

    def _upload(self, folder: Path, repo_id: str, **options: Any) -> Any:
        args = self.args
        defaults = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
        return upload(folder, repo_id, **defaults | {k: v for k, v in options.items() if v is not None})

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model, and upload it after any push that is under way. Returns the commit, or its future."""
        if card:
            logger.warning("%s is not applied; edit the model card, which is then never replaced", ", ".join(card))
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        push = None
        if self.is_world_process_zero():
            options = {"token": token, "revision": revision, "private": private, "commit_message": commit_message}
            push = self._last_push = self._uploader.submit(
                self._upload, Path(self.args.output_dir), self._repo_id(), ignore=RESUME_FILES, **options
            )
        if not blocking:
            return push
        self._finish_current_push()
        return push and push.result()

    def _push_in_background(self, checkpoint: Path) -> None:
        """Upload a snapshot, since the checkpoint may be rotated away first. A failure only warns."""
        args = self.args
        if not self.is_world_process_zero() or args.hub_strategy == "end":
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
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
        self._last_push = self._uploader.submit(self._upload_checkpoint, snapshot, self._repo_id())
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

    def _finish_current_push(self) -> None:
        """Every rank asks again and again, because one long wait at a barrier would time out."""
        # The thread comes to this only after the last push and its clean-up.
        pending = [] if self._last_push is None else [self._uploader.submit(int)]
        while on_any_rank(bool(wait(pending, POLL_SECONDS).not_done), self.args.device):
            pass
