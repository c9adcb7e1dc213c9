"""`LatentTrainer`: the stock training loop around the latent objective."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed
from transformers.trainer_utils import PredictionOutput, speed_metrics

from ..data import as_examples
from ..data.encoding import Encoder, encode_examples
from ..data.loading import as_prompts
from ..data.summary import sample_rows
from ..hub.cards import read_results
from ..model import LatentConfig, LatentForCausalLM
from ..model.backbone.attention import attention_of, set_attention, stock_attention, using_attention
from ..model.latents.exits import fit_exits_to_training
from ..model.latents.modules import set_state_scalers
from ..model.text.tokenizer import eos_ids
from .arguments import LatentTrainingArguments
from .base_trainer import BaseTrainer, check_trainable
from .fast_paths.options import choose_fast_paths, training_attention
from .runtime.collapse import CollapseMonitor
from .runtime.forecast import REPORTED_ROWS, AccuracyReports, Forecast
from .runtime.report import describe_run
from .runtime.sharding import hidden_from_accelerate, mean_over_ranks, shard, wants_sharding
from .runtime.validation import answer_metrics, generate_answers, held_out_loss, report_whether_latents_matter, validate
from .setup.defaults import write_record
from .setup.exit_vocab import rank_tokens
from .setup.model import as_latent_model, dropout_rates, fitting_new_tokens, forget_calibration
from .setup.run_plan import RunPlan, RunRequest, build_objective, plan_resume, plan_run
from .setup.untrained_tokens import drop_trainable_tokens, with_untrained_tokens
from .step.objective import ExtraLosses
from .step.states import Update
from .teacher_forcing.objective import TeacherForcedObjective
from .teacher_forcing.warm_start import TrainedLatents, fit_new_modules

logger = logging.getLogger(__name__)


class LatentTrainer(BaseTrainer):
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
        extra_losses: ExtraLosses | None = None,
        **kwargs: Any,
    ) -> None:
        _refuse_stock_hooks(kwargs)
        args, examples = (
            args or LatentTrainingArguments(),
            None if train_dataset is None else as_examples(train_dataset),
        )
        set_seed(args.seed)
        model = as_latent_model(model, examples)
        _check_given(model, args, processing_class, peft_config)
        self._shards, has_own_optimizer = wants_sharding(args), kwargs.get("optimizers", (None,))[0] is not None
        self.request = RunRequest(
            examples,
            unset_fields=frozenset() if examples is None else _take_unset_fields(model),
            extra_losses=extra_losses or {},
            uses_lora=peft_config is not None or model.config.adapter_config is not None,
            has_own_collator=data_collator is not None,
            has_own_optimizer=has_own_optimizer,
            can_use_muon=not (self._shards or has_own_optimizer or kwargs.get("optimizer_cls_and_kwargs")),
        )
        tokenizer = model.tokenizer if processing_class is None else processing_class
        plan = plan_run(model.config, model.generation_config, tokenizer, args, self.request)
        self._trained_before = TrainedLatents.of(model)
        self.model, self.args, self.data_collator = model, args, data_collator
        self._apply_to_config(plan)

        fitted = peft_config and with_untrained_tokens(model, peft_config)
        self._added_tokens = fitted is not peft_config and model.config.adapter_config is None
        if fitted is not None:
            model.add_adapters(fitted)
        self._dropout_rates = dropout_rates(model.backbone)
        had_16_bits, self._autocast_attention = model.backbone.dtype.itemsize == 2, None
        self._prepare_objective()
        if had_16_bits and model.backbone.dtype.itemsize > 2 and "flash" in (flash := attention_of(model.backbone)):
            # FlashAttention takes only 16 bits, which weights that train in fp32 now give it only under autocast.
            set_attention(model.backbone, stock_attention(model.backbone))
            self._autocast_attention = flash if args.bf16 or args.fp16 else None
        train_dataset = self._encode_given_rows(eval_dataset)

        if self._shards:
            self._measure_backbone(train_dataset)
            shard(model, args)
        super().__init__(model, args, self.data_collator, train_dataset, eval_dataset, model.tokenizer, **kwargs)
        if not self._shards:
            # After Trainer has moved the model to its device.
            self._measure_backbone(train_dataset)
        # Trainer's own path for a model that arrives sharded: no DDP wrapper, and gradients reduced by FSDP.
        self.is_distributed_loading_by_transformers = self._shards
        self.latent_check: dict[str, Any] | None = None
        self.latent_check_step = 0
        # More entries for `results.json`.
        self.extra_results: dict[str, Any] = {}
        self.forecast, self.accuracy_reports = Forecast(), AccuracyReports()
        self.add_callback(self.forecast)
        if eval_dataset is not None and args.reports_accuracy and args.eval_strategy == "no":
            self.add_callback(self.accuracy_reports)
        self._check_optimizer()

    def _apply_to_config(self, plan: RunPlan) -> None:
        model, self.plan = self.model, plan
        for notice in plan.notices:
            logger.warning(notice)
        self.args.choose(dict(plan.settings))
        model.config.update(plan.config_changes)
        if "scales_states" in plan.config_changes:
            set_state_scalers(model, model.config.scales_states)
        fit_exits_to_training(model)
        vars(model.generation_config).update(plan.generation_changes)
        model.tokenizer, model.base_generation_config = plan.tokenizer, None
        # Trainer would set this too, with a warning that no user can act on.
        model.config.get_text_config().pad_token_id = plan.tokenizer.pad_token_id
        self.encoder = Encoder(plan.tokenizer, model.config)

    def _prepare_objective(self) -> None:
        """Build the objective, and fit the trainable weights, the dropout and the collator to it."""
        model = self.model
        self.objective = build_objective(model.config, self.args, self.request.extra_losses)
        for (module, name), rate in self._dropout_rates.items():
            setattr(module, name, 0.0 if self.args.disable_dropout else rate)
        self.objective.prepare(model)
        self.collapse = None
        if model.pmps is not None and "pmps" in self.objective.weights:
            self.collapse = CollapseMonitor(model.pmps.prototypes.out_features, self.args.pmps_target)
        if not self.request.has_own_collator:
            self.data_collator = self.objective.collator(self.encoder, eos_ids(model.generation_config)[0])

    def encode(self, rows: Any) -> tuple[Any, int]:
        """The rows that fit `max_length` as ids, and how many do not."""
        max_length = min(self.args.max_length, self.model.config.position_limit or self.args.max_length)
        with self.args.main_process_first(desc="tokenizing"):
            return encode_examples(rows, self.encoder, max_length, self.args.max_dropped_ratio)

    def _encode_given_rows(self, eval_dataset: Any) -> Any:
        """Return the training rows as ids, and set the limit on new tokens from them."""
        examples, generation, encoded = self.request.examples, self.model.generation_config, None
        self.data_summary: dict[str, Any] = {}
        if examples is not None:
            encoded, dropped = self.encode(examples)
            rows = len(encoded) if hasattr(encoded, "__len__") else None
            self.data_summary = {"shape": examples.info.description or None, "rows": rows, "dropped_rows": dropped}
        # Rows that cannot be evaluated must fail now, and not after hours of training.
        for held_out in eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]:
            if hasattr(held_out, "__len__"):
                self.encode(held_out)
        if self.args.max_new_tokens is not None:
            generation.max_new_tokens = self.args.max_new_tokens
        elif encoded is not None or generation.max_new_tokens is None:
            generation.max_new_tokens = fitting_new_tokens(encoded, bool(self.objective.taught & {"explicit", "mixed"}))
        generation.do_sample = bool(generation.do_sample)
        return encoded

    def _measure_backbone(self, encoded: Any) -> None:
        """The set-up that runs the backbone."""
        fast_paths = self.objective.fast_paths = choose_fast_paths(self.model, self.args.device)
        family = self.model.config.text_config.model_type
        if self.args.torch_compile and not fast_paths.fixed_shapes:
            raise ValueError(
                f"torch_compile needs a latent step of fixed shapes, which {family}'s layers or attention do not give; "
                "leave it out"
            )
        if self.objective.passes & {"skip", "latent_exits"} and not fast_paths.cache:
            raise ValueError("skip_weight and latent_exits need the cached pass, which this model cannot take")
        if self.model.config.num_latent_steps and not (
            fast_paths.cache or isinstance(self.objective, TeacherForcedObjective)
        ):
            logger.warning(
                "%s's cached pass does not give the gradients of an uncached one here, so each latent step reads its "
                "whole row again. That is right, but several times slower",
                family,
            )
        if isinstance(self.objective, TeacherForcedObjective) and encoded is not None:
            fit_new_modules(self.model, self.objective, self.data_collator, encoded, self._trained_before)

    def _check_optimizer(self) -> None:
        if self.optimizer is None:
            return
        known = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and weight not in known:
                raise ValueError(
                    f"the given optimizer lacks {name}, which would never train; build it after "
                    "model.add_adapters(...), or pass optimizer_cls_and_kwargs"
                )

    def _resume_plan(self, checkpoint: str) -> None:
        """What was left to the trainer stays as it was when the resumed run started."""
        plan = plan_resume(self.plan, self.model.config, self.args, self.request, checkpoint)
        stored_adapters = LatentConfig.from_pretrained(checkpoint).adapter_config or {}
        if self._added_tokens and "trainable_token_indices" not in stored_adapters:
            drop_trainable_tokens(self.model)
            self._added_tokens = False
        if plan.config_changes or any(getattr(self.args, name) != value for name, value in plan.settings.items()):
            fast_paths, fingerprint = self.objective.fast_paths, self.encoder.fingerprint()
            self._apply_to_config(plan)
            self._prepare_objective()
            self.objective.fast_paths = fast_paths
            if self.encoder.fingerprint() != fingerprint:
                self.train_dataset = self.encode(self.request.examples)[0]

    @contextmanager
    def _training(self, checkpoint: str | None) -> Iterator[None]:
        model, self.latent_check = self.model, None
        self.forecast.seconds = 0.0 if checkpoint is None else read_results(checkpoint).get("training_seconds", 0.0)
        if checkpoint is not None:
            self._resume_plan(checkpoint)
        forget_calibration(model.config)
        if model.config.exit_vocab_size and "exit_maps" in self.objective.trained and self.train_dataset is not None:
            rank_tokens(model, self.train_dataset, self.data_collator)
        with nullcontext() if self.objective.keeps_flash_attention() else training_attention(model):
            yield
        if not self.was_preempted:
            self.latent_check, self.latent_check_step = report_whether_latents_matter(self), self.state.global_step

    def create_accelerator_and_postprocess(self) -> None:
        # Only the latent step is compiled, so Accelerate must not compile the whole model.
        backend, self.args.torch_compile_backend = self.args.torch_compile_backend, None
        try:
            with hidden_from_accelerate(self.args) if self._shards else nullcontext():
                super().create_accelerator_and_postprocess()
        finally:
            self.args.torch_compile_backend = backend

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score held-out rows.

        Args:
            eval_dataset: Rows, a dict of sets, or a key of the trainer's own. By default the trainer's own.
            ignore_keys: Unused.
            metric_key_prefix: Begins each metric's name.

        Returns:
            The loss on the generated tokens as `eval_loss`, the accuracy as `eval_accuracy`, and `compute_metrics`'.
        """
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) and isinstance(self.eval_dataset, dict) else rows
        if rows is None:
            raise ValueError("evaluation needs an eval_dataset")
        if isinstance(rows, dict):
            parts = (self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in rows.items())
            return {name: value for metrics in parts for name, value in metrics.items()}
        start, rows = time.time(), self.encode(rows)[0]
        rows = sample_rows(rows, REPORTED_ROWS)[:REPORTED_ROWS] if self.accuracy_reports.is_due else list(rows)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in validate(self, rows).items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> PredictionOutput:
        """Generate an answer for each row.

        Args:
            test_dataset: Rows, with or without answers, or bare questions.
            ignore_keys: Unused.
            metric_key_prefix: Begins each metric's name.

        Returns:
            The answers as text. If every row has a reference, also those as `label_ids`, and the metrics of `evaluate`.
        """
        start, rows = time.time(), list(as_prompts(test_dataset))
        predictions = generate_answers(self, [{"prompt_ids": ids} for ids in self.encoder.prompt_ids(rows)])
        references, metrics = None, {}
        if all(row.get("completion") is not None for row in rows):
            references = [row["completion"] for row in rows]
            scores = {"loss": held_out_loss(self, list(self.encode(test_dataset)[0]))}
            scores |= answer_metrics(self, rows, predictions)
            metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput([prediction.answer for prediction in predictions], references, metrics)

    def describe_run(self) -> dict[str, Any]:
        return describe_run(self)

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
            self.optimizer = self._muon(self.objective.adamw_weights(self.model))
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
        update = self.objective.plan_update(batches, self.state.global_step, self.state.max_steps)
        # The mean, because DDP and FSDP average the ranks' gradients.
        update.counts = mean_over_ranks(update.counts, self.args.device)
        return update

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        flash = self._autocast_attention if self.objective.keeps_flash_attention() else None
        with using_attention(self.model.backbone, flash):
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


def _refuse_stock_hooks(kwargs: dict[str, Any]) -> None:
    for name, remedy in (
        ("compute_loss_func", "add a term with extra_losses"),
        ("model_init", "pass the model"),
        ("preprocess_logits_for_metrics", "compute_metrics gets the generated answers as text"),
    ):
        if kwargs.get(name) is not None:
            raise ValueError(f"{name} is not supported by LatentTrainer; {remedy}")


def _check_given(
    model: LatentForCausalLM,
    args: TrainingArguments,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: LoraConfig | None,
) -> None:
    check_trainable(model, args, LatentTrainingArguments)
    if tokenizer is None and model.tokenizer is None:
        raise ValueError("there is no tokenizer; pass processing_class, or give one to from_backbone")
    if peft_config is None and getattr(model.backbone, "is_quantized", False) and model.config.adapter_config is None:
        raise ValueError("a quantized base cannot be trained itself; pass peft_config")


def _take_unset_fields(model: LatentForCausalLM) -> frozenset[str]:
    """The config fields that nobody has set since loading. Only the model's first trainer may fit them to the rows."""
    defaults, model.unset_fields = model.unset_fields, {}
    return frozenset(name for name, default in defaults.items() if getattr(model.config, name) == default)
