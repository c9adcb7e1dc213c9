"""`BaseTrainer`: the stock `Trainer` with the guards, saves and pushes that our trainers share.

It refuses what cannot be trained or saved, stops at a loss that is not finite, saves on SIGTERM, and never leaves half
a checkpoint. A subclass supplies the loss, and the three methods that are marked as hooks.
"""

import logging
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import TrainOutput, rotate_checkpoints

from ..hub.cards import RESULTS, render_card, render_results, write_results
from ..hub.checkpoint_folders import clear_leftovers, put_in_place
from ..model import LatentForCausalLM
from ..model.checkpoint.staging import SCRATCH, flush
from ..model.checkpoint.upload import hub_errors
from .arguments import BaseArguments
from .runtime import checkpoints
from .runtime.muon import MuonWithAdamW
from .runtime.output_dir import OutputDirectory
from .runtime.preemption import outlive_sigterm, saving_on_sigterm
from .runtime.progress import shorten_log
from .runtime.pushing import HubPusher, default_repo_id
from .runtime.sharding import gather_full_tensor, gathered, reshard
from .runtime.update_log import UpdateLog
from .setup.model import check_on_one_device
from .setup.savability import check_can_be_saved

logger = logging.getLogger(__name__)


def check_trainable(model: LatentForCausalLM, args: object, kind: type[BaseArguments]) -> None:
    """The refusals that a trainer makes before it changes the model."""
    if not isinstance(args, kind):
        raise TypeError(f"args is a {type(args).__name__}, but must be a {kind.__name__}")
    args.check()
    check_on_one_device(model)


class BaseTrainer(Trainer):
    model: LatentForCausalLM

    def __init__(self, model: LatentForCausalLM, args: BaseArguments, *others: Any, **kwargs: Any) -> None:
        check_can_be_saved(model)
        self.output_directory, self.pusher, self.update_log = OutputDirectory(self), HubPusher(self), UpdateLog()
        self.was_preempted = False
        # The stock handler of SIGTERM would be installed from now on; `train` installs one while it runs.
        saves_on_sigterm, args.enable_jit_checkpoint = args.enable_jit_checkpoint, False
        try:
            super().__init__(model, args, *others, **kwargs)
        finally:
            args.enable_jit_checkpoint = saves_on_sigterm
        shorten_log(self)

    def describe_run(self) -> dict[str, Any]:
        """Hook: what the model card and `results.json` say."""
        raise NotImplementedError

    def _training(self, checkpoint: str | None) -> AbstractContextManager[None]:
        """Hook: the context in which the loop runs, once it is known which checkpoint it resumes."""
        return nullcontext()

    def _write_settings(self, checkpoint: Path) -> None:
        """Hook: add to a checkpoint whatever a resumed run must keep."""

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint's folder, or True for the last complete one in `output_dir`."""
        checkpoint = self.output_directory.claim(resume_from_checkpoint or self.args.resume_from_checkpoint)
        with self._training(checkpoint):
            try:
                with saving_on_sigterm(self) as preemption:
                    result = super().train(checkpoint, **kwargs)
            finally:
                self.model.eval()
            self.was_preempted = preemption.has_saved
        return result

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The stock loop makes one more update after it has resumed from a run's last."""
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)
        else:
            self.control.should_training_stop = True

    def get_train_dataloader(self) -> DataLoader[Any]:
        loader = super().get_train_dataloader()
        inner = getattr(loader, "base_dataloader", loader)
        if inner.num_workers and self.args.enable_jit_checkpoint is not False:
            inner.worker_init_fn = partial(outlive_sigterm, inner.worker_init_fn)
        return loader

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: object = None) -> nn.Module:
        if self.args.n_gpu > 1:
            raise ValueError(
                "DataParallel cannot run this model; start one process per GPU with `accelerate launch`, or pick one "
                "GPU with CUDA_VISIBLE_DEVICES"
            )
        return model

    def _muon(self, adamw_weights: Iterable[Tensor] = ()) -> MuonWithAdamW:
        args, betas = self.args, (self.args.adam_beta1, self.args.adam_beta2)
        return MuonWithAdamW(self.model, args.learning_rate, args.weight_decay, betas, args.adam_epsilon, adamw_weights)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        norm = super()._get_grad_norm(model, grad_norm)
        norm = gather_full_tensor(norm) if self.model.is_sharded else norm
        # Under fp16 the scaler overflows on purpose now and then, and skips that update.
        self.update_log.read_back(norm, self.state.global_step + 1, self.accelerator.scaler is not None)
        return norm

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder, model = Path(output_dir or self.args.output_dir), self.model
        if output_dir is None:
            self.output_directory.claim_for_saving()
        reshard(model)
        checkpoints.check_finite(model)
        state = gathered(model.state_dict(), keep=self.args.should_save) if model.is_sharded else None
        if self.args.should_save:
            model.model_card = render_card(run := self.describe_run()).encode()
            model.save_pretrained(folder, state_dict=state, extra_files={RESULTS: render_results(run)})
            if folder.resolve() == self.output_directory.path.resolve():
                self.output_directory.discard_outdated(folder)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, **kwargs: Any) -> None:
        if self.args.should_save:
            write_results(self.output_directory.path, self.describe_run())

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """As the stock method, but written under another name, and renamed once every rank has finished."""
        folder = self.output_directory.path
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
            self.pusher.push_checkpoint(checkpoint)
        if self.args.should_save:
            self.output_directory.discard_outdated(checkpoint)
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
        if best == checkpoint or (best.exists() and best not in self.output_directory.outdated):
            state.best_model_checkpoint = str(best)
        if self.args.should_save:
            callbacks = (*self.callback_handler.callbacks, self.control)
            exported = [callback for callback in callbacks if isinstance(callback, ExportableState)]
            state.stateful_callbacks = TrainerState(stateful_callbacks=exported).stateful_callbacks
            self._write_settings(scratch)
            state.save_to_json(str(scratch / TRAINER_STATE_NAME))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save_extra_losses(self.model, Path(output_dir), self.args.should_save)
        if self.model.is_sharded:
            checkpoints.save_sharded_optimizer(self, Path(output_dir))
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (Path(checkpoint) / OPTIMIZER_NAME).exists():
            logger.warning("%s has no optimizer state, so the optimizer and its schedule start afresh", checkpoint)
            return
        checkpoints.load_extra_losses(self.model, Path(checkpoint))
        if self.model.is_sharded:
            checkpoints.load_sharded_optimizer(self, Path(checkpoint))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        checkpoints.load_weights(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        with hub_errors(default_repo_id(self.args)):
            super().init_hf_repo(token, private)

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
        push = self.pusher.push_output_dir(
            token=token, revision=revision, private=private, commit_message=commit_message
        )
        if not blocking:
            return push
        self.pusher.wait()
        return push and push.result()

    def _finish_current_push(self) -> None:
        self.pusher.wait()
