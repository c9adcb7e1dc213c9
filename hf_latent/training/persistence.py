"""The trainer's saving and resuming. Nothing is deleted until its replacement is whole."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import rotate_checkpoints

from ..hub.cards import RESULTS, render_card, render_results, write_results
from ..model import LatentConfig
from ..model.checkpoint_staging import CONFIG, SCRATCH, flush, readable_folder
from ..model.checkpoint_weights import copy_weights, read_weights
from .checkpoint_folders import (
    checkpoints_in,
    clear_leftovers,
    discard,
    is_complete,
    last_checkpoint,
    put_in_place,
    restore_replaced,
)
from .pushing import EXTRA_LOSSES, PushingTrainer
from .sharding import gather_full_tensor, gathered, reshard, shaped_like

logger = logging.getLogger(__name__)


def _last_to_resume(folder: Path) -> Path:
    if (last := last_checkpoint(folder)) is None:
        raise ValueError(f"{folder} holds no whole checkpoint to resume from")
    complete = filter(is_complete, reversed(checkpoints_in(folder)))
    if (newest := max(complete, key=lambda path: (path / TRAINER_STATE_NAME).stat().st_mtime_ns)) != last:
        logger.warning("resuming %s, though %s was written later; name that one to go on from it", last, newest.name)
    return last


class PersistentTrainer(PushingTrainer):
    _owns_output_dir = False
    _outdated: Sequence[Path] = ()

    def describe_run(self) -> dict[str, Any]:
        """What the model card and `results.json` say."""
        raise NotImplementedError

    def _write_settings(self, checkpoint: Path) -> None:
        """Add whatever a resumed run must keep."""

    def _claim_output_dir(self, resume: str | Path | bool | None) -> str | None:
        """Return the checkpoint to resume from. Refuse to start a new run on top of another."""
        folder = Path(self.args.output_dir)
        if self.args.should_save:
            restore_replaced(folder)
        self.accelerator.wait_for_everyone()
        if resume is True:
            resume = _last_to_resume(folder)
        if resume and not is_complete(Path(str(resume))):
            raise ValueError(f"{resume} is not a whole training checkpoint; resume_from_checkpoint=True finds the last")
        continues = self._owns_output_dir or (resume and Path(str(resume)).resolve().parent == folder.resolve())
        if not continues:
            self._refuse_another_run(folder)
        # Left in place, these would count towards save_total_limit, or be resumed in place of this run's.
        self._outdated = [path for path in checkpoints_in(folder) if not continues or not is_complete(path)]
        self._owns_output_dir = True
        if self.args.should_save:
            clear_leftovers(folder)
        return str(resume) if resume else None

    def _refuse_another_run(self, folder: Path) -> None:
        holds_a_run = any((path / CONFIG).exists() for path in (readable_folder(folder), *checkpoints_in(folder)))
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
            if weight.requires_grad and not gather_full_tensor(weight.detach()).isfinite().all():
                raise FloatingPointError(f"{name} is not finite, so nothing was saved; lower the learning rate")
        state = gathered(model.state_dict(), keep=self.args.should_save) if model.is_sharded else None
        if self.args.should_save:
            model.model_card = render_card(run := self.describe_run())
            model.save_pretrained(folder, state_dict=state, extra_files={RESULTS: render_results(run)})
            if folder.resolve() == Path(self.args.output_dir).resolve():
                self._discard_outdated(folder)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, **kwargs: Any) -> None:
        if self.args.should_save:
            write_results(Path(self.args.output_dir), self.describe_run())

    def _discard_outdated(self, replacement: Path) -> None:
        for path in self._outdated:
            if path.exists() and path.resolve() != replacement.resolve():
                logger.warning("removing %s, which is incomplete or from the run being replaced", path)
                discard(path)
        self._outdated = ()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """As the stock method, but written under another name, and renamed once every rank has finished."""
        folder = Path(self.args.output_dir)
        checkpoint = folder / f"checkpoint-{self.state.global_step}"
        scratch = folder / f"{SCRATCH}{checkpoint.name}"
        try:
            self._write_checkpoint(scratch, checkpoint)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                clear_leftovers(scratch)
                flush(scratch)
                put_in_place(scratch, checkpoint)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise OSError(f"could not save {checkpoint}: {error}. Earlier checkpoints are unchanged") from error
        finally:
            if self.args.should_save:
                shutil.rmtree(scratch, ignore_errors=True)
        if self.args.push_to_hub:
            self._push_in_background(checkpoint)
        if self.args.should_save:
            self._discard_outdated(checkpoint)
            rotate_checkpoints(str(folder), self.args.save_total_limit, self.state.best_model_checkpoint, True)
        self.accelerator.wait_for_everyone()

    def _write_checkpoint(self, scratch: Path, checkpoint: Path) -> None:
        state = self.state
        self.store_flos()
        self.save_model(str(scratch), _internal_call=True)
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(str(scratch))
            self._save_scaler(str(scratch))
            self._save_rng_state(str(scratch))
        best = checkpoint.with_name(f"checkpoint-{state.best_global_step}")
        if best == checkpoint or (best.exists() and best not in self._outdated):
            state.best_model_checkpoint = str(best)
        if self.args.should_save:
            exported = [
                one for one in (*self.callback_handler.callbacks, self.control) if isinstance(one, ExportableState)
            ]
            state.stateful_callbacks = TrainerState(stateful_callbacks=exported).stateful_callbacks
            self._write_settings(scratch)
            state.save_to_json(str(scratch / TRAINER_STATE_NAME))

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
        names = ["num_latent_steps", "latent_iterations", "step_joiner", "cue_ids", "exit_vocab_size", "adapter_config"]
        names += ["exit_map", "latent_exits"]
        if not stored.includes_backbone:
            names += ["base_model_name_or_path", "base_revision", "base_fingerprint"]
            names += ["base_digest"] if stored.base_digest else []
        for name in names:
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
