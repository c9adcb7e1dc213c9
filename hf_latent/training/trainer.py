"""`LatentTrainer`: the stock training loop around the latent objective."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments, set_seed

from ..data import as_examples
from ..data.encoding import Encoder
from ..data.summary import latent_count_for
from ..model import LatentForCausalLM
from .arguments import LatentTrainingArguments
from .configuring import ConfiguringTrainer
from .defaults import choose_settings, write_record
from .evaluating import EvaluatingTrainer
from .exit_vocab import rank_tokens
from .fast_pass.shortcuts import choose_shortcuts, training_attention
from .muon import MuonWithAdamW
from .objective import ExtraLosses
from .persistence import PersistentTrainer
from .preemption import outlive_sigterm, saving_on_sigterm
from .preparation import (
    as_latent_model,
    dropout_rates,
    fit_to_run,
    forget_calibration,
    take_open_settings,
)
from .progress import shorten_log
from .report import describe_run
from .savability import check_can_be_saved
from .sharding import gather_full_tensor, hidden_from_accelerate, mean_over_ranks, shard, wants_sharding
from .states import Update
from .teacher_forcing.choice import choose_latent_training, fit_latents_to_chains
from .teacher_forcing.objective import TeacherForcedObjective
from .teacher_forcing.scaling import fit_state_scalers
from .untrained_tokens import with_untrained_tokens
from .update_log import UpdateLog

logger = logging.getLogger(__name__)


class LatentTrainer(ConfiguringTrainer, EvaluatingTrainer, PersistentTrainer):
    """A `Trainer` that teaches a model to reason in latents and to exit early.

    Args:
        model: A `LatentForCausalLM`, a causal LM, or the name of either.
        args: `LatentTrainingArguments`.
        data_collator: Leave it out; the trainer builds its own.
        train_dataset, eval_dataset: Rows of prompt, steps and completion, in any shape that `as_examples` takes.
        processing_class: The tokenizer, if the model has none.
        peft_config: A `LoraConfig`. Without it every weight trains, or only the adapters if the model has some.
        extra_losses: Maps a name to a term and its weight. A term is a `LossTerm`, or any module that takes a
            `LatentStates` and returns a mean loss and a dict of statistics.
        **kwargs: `Trainer`'s other arguments.
    """

    loss_is_scaled_for_ga = True
    was_preempted = False

    def __init__(
        self,
        model: Any,
        args: LatentTrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        peft_config: Any = None,
        extra_losses: ExtraLosses | None = None,
        **kwargs: Any,
    ) -> None:
        args = _checked(args, kwargs)
        self._shards = wants_sharding(args)
        set_seed(args.seed)
        examples = None if train_dataset is None else as_examples(train_dataset)
        model = as_latent_model(model, processing_class, peft_config, examples)
        self._examples, self._open_settings = examples, set() if examples is None else take_open_settings(model)
        if "num_latent_steps" in self._open_settings:
            model.config.num_latent_steps = latent_count_for(examples) or model.config.num_latent_steps
        self.args, self._extra_losses = args, extra_losses or {}
        has_built_optimizer = kwargs.get("optimizers", (None,))[0] is not None
        latent_training = choose_latent_training(
            model.config, args, self._extra_losses, examples, data_collator is not None, has_built_optimizer
        )
        can_use_muon = not (self._shards or has_built_optimizer or kwargs.get("optimizer_cls_and_kwargs"))
        uses_lora = peft_config is not None or model.config.adapter_config is not None
        args.choose(choose_settings(model, args, uses_lora, can_use_muon, latent_training))
        objective = self._build_objective(model.config)
        fit_to_run(model, processing_class, objective, examples, cue_is_open="cue" in self._open_settings)
        if latent_training == "teacher_forced":
            count_is_open = "num_latent_steps" in self._open_settings
            fit_latents_to_chains(model.config, args, Encoder(model.tokenizer, model.config), examples, count_is_open)
        fitted = peft_config and with_untrained_tokens(model, peft_config)
        self._added_tokens = fitted is not peft_config and model.config.adapter_config is None
        if fitted is not None:
            model.add_adapters(fitted)
        self._dropout_rates = dropout_rates(model.backbone)
        has_new_latents = model.config.latent_training is None and examples is not None
        self._fits_scalers = has_new_latents and latent_training == "teacher_forced"
        self._apply_settings(model)
        check_can_be_saved(model)
        self.encoder = Encoder(model.tokenizer, model.config)
        self.data_summary: dict[str, Any] = {}
        if examples is not None:
            train_dataset, dropped = self._encode(examples)
            rows = len(train_dataset) if hasattr(train_dataset, "__len__") else None
            self.data_summary = {"shape": examples.info.description or None, "rows": rows, "dropped_rows": dropped}
        # Rows that cannot be evaluated must fail now, and not after hours of training.
        for held_out in eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]:
            if hasattr(held_out, "__len__"):
                self._encode(held_out)
        self._set_max_new_tokens(model, train_dataset)
        if self._shards:
            self._measure_backbone(model, train_dataset)
            shard(model, args)
        collator, self._has_own_collator = data_collator or self._collator(model), data_collator is None
        # The stock handler of SIGTERM would be installed from now on; `train` installs one while it runs.
        saves_on_sigterm, args.enable_jit_checkpoint = args.enable_jit_checkpoint, False
        try:
            super().__init__(model, args, collator, train_dataset, eval_dataset, model.tokenizer, **kwargs)
        finally:
            args.enable_jit_checkpoint = saves_on_sigterm
        if not self._shards:
            self._measure_backbone(model, train_dataset)
        shorten_log(self)
        # Trainer's own path for a model that arrives sharded: no DDP wrapper, and gradients reduced by FSDP.
        self.is_distributed_loading_by_transformers = self._shards
        if args.torch_compile and not self.objective.shortcuts.fixed_shapes:
            raise ValueError(
                f"torch_compile needs a latent step of fixed shapes, which {model.config.text_config.model_type}'s "
                "layers or attention do not give; leave it out"
            )
        if self.objective.passes & {"skip", "latent_exits"} and not self.objective.shortcuts.cache:
            raise ValueError("skip_weight and latent_exits need the cached pass, which this model cannot take")
        self.update_log = UpdateLog()
        self._check_optimizer()

    def _measure_backbone(self, model: LatentForCausalLM, encoded: Any) -> None:
        """The set-up that runs the backbone: on its device if it fits there, and else before it is sharded."""
        self.objective.shortcuts = choose_shortcuts(model, self.args.device)
        if not (self.objective.shortcuts.cache or isinstance(self.objective, TeacherForcedObjective)):
            logger.warning(
                "%s's cached pass does not give the gradients of a plain one here, so each latent step reads its whole "
                "row again. That is right, but several times slower",
                model.config.text_config.model_type,
            )
        if self._fits_scalers:
            fit_state_scalers(model, encoded)

    def create_accelerator_and_postprocess(self) -> None:
        # Only the latent step is compiled, so Accelerate must not compile the whole model.
        backend, self.args.torch_compile_backend = self.args.torch_compile_backend, None
        try:
            with hidden_from_accelerate(self.args) if self._shards else nullcontext():
                super().create_accelerator_and_postprocess()
        finally:
            self.args.torch_compile_backend = backend

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        """Train, and with held-out rows say at the end whether the latents matter.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last complete one in `output_dir`.
            **kwargs: As for `Trainer.train`.

        Returns:
            The stock `TrainOutput`.
        """
        checkpoint = self._claim_output_dir(resume_from_checkpoint or self.args.resume_from_checkpoint)
        if checkpoint is not None:
            self._adopt_choices_of(checkpoint)
        forget_calibration(self.model.config)
        self.latent_check = None
        if (
            self.model.config.exit_vocab_size
            and "exit_maps" in self.objective.trained
            and self.train_dataset is not None
        ):
            rank_tokens(self.model, self.train_dataset, self.data_collator)
        # One causal pass needs no mask, so teacher forcing keeps FlashAttention.
        is_forced = isinstance(self.objective, TeacherForcedObjective)
        try:
            with saving_on_sigterm(self) as preemption, nullcontext() if is_forced else training_attention(self.model):
                result = super().train(checkpoint, **kwargs)
        finally:
            self.model.eval()
        self.was_preempted = preemption.has_saved
        if not self.was_preempted:
            self._say_whether_latents_matter()
        return result

    def describe_run(self) -> dict[str, Any]:
        return describe_run(self)

    def _write_settings(self, checkpoint: Path) -> None:
        write_record(checkpoint, self.args)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        inner = getattr(loader, "base_dataloader", loader)
        if inner.num_workers and self.args.enable_jit_checkpoint is not False:
            inner.worker_init_fn = partial(outlive_sigterm, inner.worker_init_fn)
        return loader

    def _track_num_input_tokens(self, inputs: dict[str, Tensor]) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            mask = self.objective.fed_mask(inputs, self.state.global_step)
            super()._track_num_input_tokens({"input_ids": mask, "attention_mask": mask})

    def _defer_fsdp_gradient_reduction(self) -> Any:
        # Deferring would keep every gradient whole on every rank, which is the memory that sharding should save.
        return nullcontext()

    def create_optimizer(self, model: Any = None) -> Any:
        args = self.args
        if args.use_muon and self.optimizer is None:
            betas = (args.adam_beta1, args.adam_beta2)
            settings = args.learning_rate, args.weight_decay, betas, args.adam_epsilon
            self.optimizer = MuonWithAdamW(self.model, *settings, self.objective.adamw_modules(self.model))
        return super().create_optimizer(model)

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        if self.args.n_gpu > 1:
            raise ValueError(
                "DataParallel cannot run the layer hooks; start one process per GPU with `accelerate launch`, or "
                "pick one GPU with CUDA_VISIBLE_DEVICES"
            )
        return model

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        if not batches:
            return batches, None
        update = self._plan_update(batches)
        for term in self.objective.terms.values():
            term.before_update(update, self.optimizer)
        return batches, update

    def _plan_update(self, batches: list[Any]) -> Update:
        update = self.objective.plan_update(batches, self.state.global_step, self.state.max_steps)
        # The mean, because DDP and FSDP average the ranks' gradients.
        update.counts = mean_over_ranks(update.counts, self.args.device)
        return update

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        update = num_items_in_batch if isinstance(num_items_in_batch, Update) else self._plan_update([inputs])
        loss, logs = model(objective=partial(self.objective, update=update), **inputs)
        self.update_log.add(logs)
        return (loss, logs) if return_outputs else loss

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        norm = gather_full_tensor(super()._get_grad_norm(model, grad_norm))
        # Under fp16 the scaler overflows on purpose now and then, and skips that update.
        values = self.update_log.read_back(norm, self.state.global_step + 1, self.accelerator.scaler is not None)
        if self.collapse is not None and "loss/pmps" in values:
            self.collapse.observe(values["loss/pmps"], values["pmps/code_entropy_cot"], self.is_world_process_zero())
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.update_log.pop_means()
        super().log(logs, start_time)


def _checked(args: TrainingArguments | None, kwargs: dict[str, Any]) -> LatentTrainingArguments:
    for name, remedy in (
        ("compute_loss_func", "add a term with extra_losses"),
        ("model_init", "pass the model"),
        ("preprocess_logits_for_metrics", "compute_metrics gets the generated answers as text"),
    ):
        if kwargs.get(name) is not None:
            raise ValueError(f"{name} is not supported by LatentTrainer; {remedy}")
    if args is not None and not isinstance(args, LatentTrainingArguments):
        raise TypeError(f"args is a {type(args).__name__}, but must be a LatentTrainingArguments")
    return args or LatentTrainingArguments()
