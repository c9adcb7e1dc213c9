"""`LatentTrainer`: the stock training loop around the latent objective."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed
from transformers.trainer_utils import TrainOutput

from ..data import as_examples
from ..data.encoding import Encoder
from ..data.holdout import hold_out
from ..data.summary import generated_question
from ..hub.cards import describe_model, read_results
from ..hub.checkpoint_folders import checkpoint_to_resume
from ..model import LatentConfig
from ..model.backbone.attention import attention_of, in_place_of_flash, set_attention, stock_attention, using_attention
from ..model.text.tokenizer import eos_ids
from .arguments import PLANNED, WEIGHTS, LatentTrainingArguments
from .base_trainer import check_trainable
from .measuring_trainer import MeasuringTrainer
from .runtime.progress import AccuracyReports, Forecast
from .runtime.record import write_record
from .runtime.report import COLLAPSED, run_metrics, run_settings
from .runtime.sharding import hidden_from_accelerate, shard, wants_sharding
from .runtime.update_log import CollapseMonitor
from .setup.model import (
    as_latent_model,
    check_given,
    fit_latent_modules,
    fitting_new_tokens,
    forget_calibration,
    is_trained,
    latent_modules,
    refuse_stock_hooks,
    unset_fields,
    weight_spread,
)
from .setup.run_plan import RunPlan, changes, plan_run
from .setup.untrained_tokens import drop_trainable_tokens, with_untrained_tokens
from .step.dropout import dropout_rates
from .step.fast_paths import can_cache
from .step.method import RunRequest
from .step.states import Update
from .step.terms import as_terms

logger = logging.getLogger(__name__)

# The objective and the encoded rows are built from these, so assigning one afterwards could have no effect.
BUILT_FROM = {*WEIGHTS, "latent_training", "tokens_per_latent", "drop_last_step", "disable_dropout", "torch_compile"}
BUILT_FROM |= {"max_length", "max_new_tokens", "chunk_threshold", "max_held_out_rows"}


class LatentTrainer(MeasuringTrainer):
    """A `Trainer` that teaches a model to reason in latents and to exit early.

    Args:
        model: A `LatentForCausalLM`, a causal LM, or the name of either.
        args: `LatentTrainingArguments`. The trainer's own `args` are a copy, with what was unset resolved.
        data_collator: Leave it out; the trainer builds its own.
        train_dataset, eval_dataset: Rows of prompt, steps and completion, in any shape that `as_examples` takes.
            Without an `eval_dataset`, up to `max_held_out_rows` of the training rows stand in for one.
        processing_class: The tokenizer, if the model has none.
        peft_config: A `LoraConfig`. Without it every weight trains, or only the adapters if the model has some.
        extra_losses: Maps a name to a term and its weight. A term is a `LossTerm`, or any module that takes a
            `LatentStates` and returns a mean loss and a dict of statistics.
        **kwargs: `Trainer`'s other arguments.
    """

    loss_is_scaled_for_ga = True
    args: LatentTrainingArguments

    def __init__(
        self,
        model: PreTrainedModel | str | Path,
        args: LatentTrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        peft_config: LoraConfig | None = None,
        extra_losses: dict[str, tuple[nn.Module, float]] | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_stock_hooks(kwargs)
        args = args or LatentTrainingArguments()
        examples = None if train_dataset is None else as_examples(train_dataset)
        set_seed(args.seed)
        model = self.model = as_latent_model(model, examples)
        check_trainable(model, args, LatentTrainingArguments)
        check_given(model, processing_class, peft_config)
        self._shards, optimizer = wants_sharding(args), kwargs.get("optimizers", (None,))[0]
        self.request = RunRequest(
            examples,
            unset_fields=frozenset() if examples is None else unset_fields(model),
            extra_terms=as_terms(extra_losses or {}),
            uses_lora=peft_config is not None or model.config.adapter_config is not None,
            has_own_collator=data_collator is not None,
            can_use_muon=not (self._shards or optimizer or kwargs.get("optimizer_cls_and_kwargs")),
            is_trained=is_trained(model),
            weight_spread=weight_spread(model),
            resumed=checkpoint_to_resume(args.output_dir, args.resume_from_checkpoint),
        )
        # What the run is planned from, should `train` name a checkpoint that was started with other settings.
        tokenizer = model.tokenizer if processing_class is None else processing_class
        self._initial = copy.copy(model.config), copy.copy(model.generation_config), tokenizer
        self._initial_modules = latent_modules(model)
        self._given_args, self._args_as_given, self.data_collator = args, copy.copy(args), data_collator
        self._adopt(plan_run(*self._initial, args, self.request), self._initial[0])
        if examples is not None:
            # Only a model's first run may fit these to its rows.
            model.unset_fields = {}
        for notice in self.plan.notices if args.should_log else ():
            logger.warning(notice)

        fitted = peft_config and with_untrained_tokens(model, peft_config)
        self._added_tokens = fitted is not peft_config and model.config.adapter_config is None
        if fitted is not None:
            model.add_adapters(fitted)
        self._dropout_rates, users_weights = dropout_rates(model.backbone), set(model.parameters())
        users_weights.update(*(term.parameters() for term, _ in self.request.extra_terms.values()))
        had_16_bits, self._autocast_attention = model.backbone.dtype.itemsize == 2, None
        self._prepare_objective()
        if had_16_bits and model.backbone.dtype.itemsize > 2 and "flash" in (flash := attention_of(model.backbone)):
            # FlashAttention takes only 16 bits, which weights that train in fp32 now give it only under autocast.
            set_attention(model.backbone, stock_attention(model.backbone))
            self._autocast_attention = flash if args.bf16 or args.fp16 else None
        users_names = {name for name, weight in model.named_parameters() if weight in users_weights}
        train_dataset = self._encode_given_rows(eval_dataset)
        eval_dataset = self._held_out if eval_dataset is None else eval_dataset

        if self._shards:
            # No trial can run on a sharded model, and a resumed run may yet ask for this one.
            can_cache(model, args.device)
            self.objective.start(model, train_dataset, self.data_collator)
            shard(model, self.args)
        super().__init__(model, self.args, self.data_collator, train_dataset, eval_dataset, model.tokenizer, **kwargs)
        if not self._shards:
            # After Trainer has moved the model to its device.
            self.objective.start(model, train_dataset, self.data_collator)
        if lacking := next((name for name in self._outside_optimizer() if name in users_names), None):
            raise ValueError(
                f"the given optimizer lacks {lacking}, which would never train; build it after "
                "model.add_adapters(...), or pass optimizer_cls_and_kwargs"
            )
        # Trainer's own path for a model that arrives sharded: no DDP wrapper, and gradients reduced by FSDP.
        self.is_distributed_loading_by_transformers = self._shards
        self._step_attention = self._autocast_attention
        # More entries for `results.json`.
        self.extra_results: dict[str, Any] = {}
        self.forecast, self.accuracy_reports = Forecast(), AccuracyReports()
        self.add_callback(self.forecast)
        self._reports_accuracy = args.eval_strategy is None
        self.add_callback(self.accuracy_reports)

    def _adopt(self, plan: RunPlan, config_before: LatentConfig) -> None:
        """Take the plan's arguments and objective, and make its changes to the model's configs and tokenizer."""
        model, self.plan, self.objective = self.model, plan, plan.objective
        self.args, self._args_as_planned = plan.args, copy.copy(plan.args)
        model.config.update(changes(config_before, plan.config))
        for name in ("eos_token_id", "pad_token_id"):
            setattr(model.generation_config, name, getattr(plan.generation, name))
        model.tokenizer, model.base_generation_config = plan.tokenizer, None
        # Trainer would set this too, with a warning that no user can act on.
        model.config.get_text_config().pad_token_id = plan.tokenizer.pad_token_id
        self.encoder = Encoder(plan.tokenizer, model.config)

    def _prepare_objective(self) -> None:
        """Fit the model's modules, its trainable weights, its dropout and the collator to the objective."""
        model, self.collapse = self.model, None
        fit_latent_modules(model, self._initial_modules)
        for (module, name), rate in self._dropout_rates.items():
            setattr(module, name, 0.0 if self.args.disable_dropout else rate)
        self.objective.prepare(model)
        if model.pmps is not None and "pmps" in self.objective.weights:
            self.collapse = CollapseMonitor(model.pmps.prototypes.out_features, self.args.pmps_target)
        if not self.request.has_own_collator:
            self.data_collator = self.objective.collator(self.encoder, eos_ids(model.generation_config)[0])

    def _encode_training_rows(self, has_eval_rows: bool) -> tuple[Any, int]:
        """Without rows to evaluate on, some of these are held out."""
        most = 0 if has_eval_rows else self.args.max_held_out_rows
        examples, self._held_out = hold_out(self.request.examples, most, self.args.seed)
        return self.encode(examples)

    def _encode_given_rows(self, eval_dataset: Any) -> Any:
        """Return the training rows as ids, and set the limit on new tokens from them."""
        examples, generation, encoded = self.request.examples, self.model.generation_config, None
        self.data_summary: dict[str, Any] = {}
        if examples is not None:
            encoded, dropped = self._encode_training_rows(eval_dataset is not None)
            rows = len(encoded) if hasattr(encoded, "__len__") else None
            self.data_summary = {"shape": examples.info.description or None, "rows": rows, "dropped_rows": dropped}
            self.data_summary |= {"held_out_rows": self._held_out and len(self._held_out)}
        # Rows that cannot be evaluated must fail now, and not after hours of training.
        for held_out in eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]:
            if hasattr(held_out, "__len__"):
                self.encode(held_out)
        if self.args.max_new_tokens is not None:
            generation.max_new_tokens = self.args.max_new_tokens
        elif encoded is not None or generation.max_new_tokens is None:
            writes_chains = self.model.config.is_readable or bool(self.objective.taught & {"explicit", "mixed"})
            # A trained model may still write the longer replies of its earlier rows.
            earlier = generation.max_new_tokens if self.request.is_trained else None
            generation.max_new_tokens = max(fitting_new_tokens(encoded, writes_chains), earlier or 0)
        generation.do_sample = bool(generation.do_sample)
        return encoded

    def _outside_optimizer(self) -> dict[str, nn.Parameter]:
        """The trained weights that an optimizer of the user's lacks."""
        if self.optimizer is None:
            return {}
        known = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        return {name: w for name, w in self.model.named_parameters() if w.requires_grad and w not in known}

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train, and then say whether the latents matter, if there are held-out rows.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last complete one in `output_dir`.
            **kwargs: As for `Trainer.train`.

        Returns:
            The stock `TrainOutput`.
        """
        # As with the stock trainer, a value that has been assigned to the given arguments since then counts.
        assigned = changes(self._args_as_given, self._given_args)
        if late := sorted((assigned.keys() | changes(self._args_as_planned, self.args).keys()) & BUILT_FROM):
            raise ValueError(f"{', '.join(late)} was assigned after this trainer was built from it; build a new one")
        self.args.__dict__.update(assigned)
        self._args_as_given = copy.copy(self._given_args)
        self.args.check()
        return super().train(resume_from_checkpoint, **kwargs)

    def _resume(self, checkpoint: Path) -> None:
        """What was left to the plan goes back to what it was when the resumed run started."""
        stored_adapters = LatentConfig.from_pretrained(checkpoint).adapter_config or {}
        if self._added_tokens and "trainable_token_indices" not in stored_adapters:
            drop_trainable_tokens(self.model)
            self._added_tokens = False
        if checkpoint == self.request.resumed:
            return
        before, fingerprint, asked = self.plan, self.encoder.fingerprint(), copy.copy(self.args)
        for name in PLANNED - changes(self._args_as_planned, asked).keys():
            setattr(asked, name, getattr(self._args_as_given, name))
        request = replace(self.request, resumed=checkpoint)
        self._adopt(plan_run(*self._initial, asked, request), before.config)
        self.request = request
        if (method := self.objective.method.name) != before.objective.method.name:
            logger.warning("%s was started with latent_training=%r, and so goes on", checkpoint, method)
        self._prepare_objective()
        if self.encoder.fingerprint() != fingerprint or self.args.max_held_out_rows != before.args.max_held_out_rows:
            has_eval_rows = self.eval_dataset is not self._held_out
            self.train_dataset = self._encode_training_rows(has_eval_rows)[0]
            self.eval_dataset = self.eval_dataset if has_eval_rows else self._held_out
        self.objective.start(self.model, None, self.data_collator)

    @contextmanager
    def _training(self, checkpoint: str | None) -> Iterator[None]:
        model = self.model
        self.forecast.seconds = 0.0 if checkpoint is None else read_results(checkpoint).get("training_seconds", 0.0)
        if checkpoint is not None:
            self._resume(Path(checkpoint))
        forget_calibration(model.config)
        if added := self._outside_optimizer():
            # The modules that a method adds did not exist when the user built an optimizer.
            self.optimizer.param_groups[0]["params"].extend(added.values())
        for part in self.objective.parts:
            part.begin_training(model, self.objective.trained, self.train_dataset, self.data_collator)
        if not self.objective.method.takes_flash_attention:
            self._step_attention = in_place_of_flash(model.backbone)
        self.accuracy_reports.is_on = self._reports_accuracy and self.eval_dataset is not None
        self._measure_start(self.request.is_trained)
        yield
        if not self.was_preempted:
            self._measure_end()

    def create_accelerator_and_postprocess(self) -> None:
        # Only the latent step is compiled, so Accelerate must not compile the whole model.
        backend, self.args.torch_compile_backend = self.args.torch_compile_backend, None
        try:
            with hidden_from_accelerate(self.args) if self._shards else nullcontext():
                super().create_accelerator_and_postprocess()
        finally:
            self.args.torch_compile_backend = backend

    def describe_run(self) -> dict[str, Any]:
        args, state = self.args, self.state
        run = describe_model(self.model, self.pusher.repo_id, args.hub_token)
        run["settings"] |= run_settings(args, self.objective.weights, state.global_step)
        is_best_restored = args.load_best_model_at_end and state.best_model_checkpoint and not self.is_in_train
        run["metrics"] |= run_metrics(state, is_best_restored)
        self._describe_findings(run)
        run["example_question"] = args.example_question or generated_question(self.request.examples)
        if self.collapse is not None and self.collapse.is_collapsed:
            run["notes"] = [*run.get("notes", []), COLLAPSED]
        return run | {"data": self.data_summary, "training_seconds": self.forecast.seconds} | self.extra_results

    def _write_settings(self, checkpoint: Path) -> None:
        write_record(checkpoint, self.args)

    def _track_num_input_tokens(self, inputs: dict[str, Tensor]) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            mask = self.objective.fed_mask(inputs, self.state.global_step)
            super()._track_num_input_tokens({"input_ids": mask, "attention_mask": mask})

    def _defer_fsdp_gradient_reduction(self) -> Any:
        # Deferring would keep every gradient unsharded on every rank, which is the memory that sharding should save.
        return nullcontext()

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.args.use_muon and self.optimizer is None:
            self.optimizer = self._muon(self.objective.method.adamw_weights(self.model))
        return super().create_optimizer(model)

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
        return self.objective.plan_update(batches, self.state.global_step, self.state.max_steps)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        with using_attention(self.model.backbone, self._step_attention) if self._step_attention else nullcontext():
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        update = num_items_in_batch if isinstance(num_items_in_batch, Update) else self._plan_update([inputs])
        loss, logs = model(objective=partial(self.objective, update=update), **inputs)
        self.update_log.add(logs)
        return (loss, logs) if return_outputs else loss

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        norm, values = super()._get_grad_norm(model, grad_norm), self.update_log.latest
        if self.collapse is not None and "loss/pmps" in values:
            self.collapse.observe(values["loss/pmps"], values["pmps/code_entropy_cot"], self.is_world_process_zero())
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self.update_log.pop_means()
        super().log(logs, start_time)
