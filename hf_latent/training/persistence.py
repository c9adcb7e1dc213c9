"""The trainer's saving, resuming and pushing. No failure here may cost a checkpoint that was already whole."""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from ..hub.cards import render_card, write_results
from ..model import LatentConfig
from ..model.publishing import hub_errors, upload
from ..model.weights import copy_weights, read_weights
from .report import describe_run
from .sharding import gathered, reshard, shaped_like, whole

logger = logging.getLogger(__name__)

EXTRA_LOSSES = "extra_losses.safetensors"
RESUME_FILES = ("*.pt", "*.pth", TRAINER_STATE_NAME, EXTRA_LOSSES)


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first, whole or not."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def is_whole(checkpoint: Path) -> bool:
    """The trainer's state is written last, so a checkpoint is whole if that can be read."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_text())
    except (OSError, ValueError):
        return False
    return True


def last_checkpoint(folder: str | Path) -> Path | None:
    return next(filter(is_whole, reversed(checkpoints_in(Path(folder)))), None)


class PersistentTrainer(Trainer):
    _owns_output_dir = False
    _outdated: Sequence[Path] = ()

    def _claim_output_dir(self, resume: str | Path | bool | None) -> str | None:
        """Return the checkpoint to resume from. Refuse to start a new run on top of another."""
        folder = Path(self.args.output_dir)
        if resume is True and (resume := last_checkpoint(folder)) is None:
            raise ValueError(f"{folder} holds no whole checkpoint to resume from")
        if resume and not is_whole(Path(str(resume))):
            raise ValueError(f"{resume} is not a whole training checkpoint; resume_from_checkpoint=True finds the last")
        continues = self._owns_output_dir or (resume and Path(str(resume)).resolve().parent == folder.resolve())
        if not continues:
            self._refuse_another_run(folder)
        # Left in place, these would count towards save_total_limit, or be resumed in place of this run's.
        self._outdated = [path for path in checkpoints_in(folder) if not continues or not is_whole(path)]
        self._owns_output_dir = True
        return str(resume) if resume else None

    def _refuse_another_run(self, folder: Path) -> None:
        holds_a_run = any((path / "config.json").exists() for path in (folder, *checkpoints_in(folder)))
        # Every rank has looked before any rank writes.
        self.accelerator.wait_for_everyone()
        if holds_a_run and not self.args.overwrite_output_dir:
            raise FileExistsError(
                f"{folder} already holds a run; choose another output_dir, continue it with resume_from_checkpoint, "
                "or replace it with overwrite_output_dir"
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder, model = Path(output_dir or self.args.output_dir), self.model
        if output_dir is None and not self._owns_output_dir:
            self._refuse_another_run(folder)
            self._owns_output_dir = not checkpoints_in(folder)
        reshard(model)
        for name, weight in model.named_parameters():
            if weight.requires_grad and not whole(weight.detach()).isfinite().all():
                raise FloatingPointError(f"{name} is not finite, so nothing was saved; lower the learning rate")
        state = gathered(model.state_dict(), keep=self.args.should_save) if model.is_sharded else None
        if self.args.should_save:
            model.model_card = render_card(run := describe_run(self))
            model.save_pretrained(folder, state_dict=state)
            write_results(folder, run)
            # Not before now: until this run has saved something, the old one is all that there is.
            for path in self._outdated:
                if path.exists() and path.resolve() != folder.resolve():
                    logger.warning("removing %s, which is incomplete or from the run being replaced", path)
                    shutil.rmtree(path)
            self._outdated = ()
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, **kwargs: Any) -> None:
        if self.args.should_save:
            write_results(Path(self.args.output_dir), describe_run(self))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        try:
            super()._save_checkpoint(model, trial)
        except Exception as error:
            if self.args.should_save and not is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, FloatingPointError | ValueError):
                raise
            raise OSError(f"could not save {folder}: {error}. Earlier checkpoints are unchanged") from error

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if extras := gathered(self.model.extra_losses.state_dict(), keep=self.args.should_save):
            save_file(extras, Path(output_dir) / EXTRA_LOSSES)
        if not self.model.is_sharded:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_optimizer_state_dict(self.model, self.optimizer.optimizer, options=options)
        if self.args.should_save:
            torch.save(state, Path(output_dir) / OPTIMIZER_NAME)
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir) / SCHEDULER_NAME)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # The trainer's state comes next, and marks the checkpoint as whole.
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (Path(checkpoint) / OPTIMIZER_NAME).exists():
            logger.warning("%s has no optimizer state, so the optimizer and its schedule start afresh", checkpoint)
            return
        if targets := self.model.extra_losses.state_dict():
            path = Path(checkpoint) / EXTRA_LOSSES
            copy_weights(str(path), shaped_like(load_file(path) if path.exists() else {}, targets), targets)
        if not self.model.is_sharded:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        state, schedule = (
            torch.load(Path(checkpoint) / name, weights_only=True) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)
        )
        set_optimizer_state_dict(
            self.model, self.optimizer.optimizer, state, options=StateDictOptions(full_state_dict=True)
        )
        self.lr_scheduler.load_state_dict(schedule)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        stored = LatentConfig.from_pretrained(resume_from_checkpoint)
        names = ["num_latent_steps", "latent_iterations", "cue_ids", "exit_vocab_size", "adapter_config"]
        for name in (
            names
            if stored.includes_backbone
            else [*names, "base_model_name_or_path", "base_revision", "base_fingerprint"]
        ):
            if getattr(stored, name) != getattr(self.model.config, name):
                raise ValueError(
                    f"{resume_from_checkpoint} has {name}={getattr(stored, name)}, but this run has "
                    f"{getattr(self.model.config, name)}; resume with the settings that it was started with"
                )
        reshard(self.model)
        base, added = self.model.stored_weights()
        targets = base | added if stored.includes_backbone else added
        copy_weights(resume_from_checkpoint, shaped_like(read_weights(resume_from_checkpoint), targets), targets)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        with hub_errors(self._repo_id()):
            super().init_hf_repo(token, private)

    def _repo_id(self) -> str:
        return (
            getattr(self, "hub_model_id", None) or self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        )

    def _upload(self, folder: str, **options: Any) -> Any:
        args = self.args
        defaults = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
        return upload(Path(folder), self._repo_id(), **defaults | {k: v for k, v in options.items() if v is not None})

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        if card:
            logger.warning("%s is not applied; edit the model card, which is then never replaced", ", ".join(card))
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        options = {"token": token, "revision": revision, "private": private, "run_as_future": not blocking}
        return self._upload(self.args.output_dir, commit_message=commit_message, ignore=RESUME_FILES, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Waits for the upload, so that the checkpoint cannot be rotated away under it. A failure only warns."""
        strategy = self.args.hub_strategy
        if not self.is_world_process_zero() or strategy == "end":
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        message = f"Training in progress, step {self.state.global_step}"
        try:
            self._upload(checkpoint_folder, commit_message=message, ignore=RESUME_FILES)
            if strategy in ("checkpoint", "all_checkpoints"):
                subfolder = "last-checkpoint" if strategy == "checkpoint" else Path(checkpoint_folder).name
                self._upload(checkpoint_folder, commit_message=f"{message}, checkpoint", subfolder=subfolder)
        except (OSError, ValueError) as error:
            logger.warning("%s. Training goes on", error)
