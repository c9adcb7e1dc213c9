"""`LatentTrainer`: the stock training loop around the latent objective."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed
from transformers.trainer_utils import PredictionOutput, TrainOutput, speed_metrics

from ..data import as_examples
from ..data.encoding import Encoder, encode_examples
from ..data.holdout import hold_out
from ..data.loading import as_prompts
from ..data.summary import sample_rows
from ..hub.cards import describe_model, read_results
from ..model import LatentConfig
from ..model.backbone.attention import attention_of, in_place_of_flash, set_attention, stock_attention, using_attention
from ..model.text.tokenizer import eos_ids
from .arguments import PLANNED, WEIGHTS, LatentTrainingArguments
from .base_trainer import BaseTrainer, check_trainable
from .runtime.checkpoint_folders import checkpoint_to_resume
from .runtime.progress import REPORTED_ROWS, AccuracyReports, Forecast
from .runtime.record import write_record
from .runtime.report import COLLAPSED, run_metrics, run_settings
from .runtime.sharding import hidden_from_accelerate, shard, wants_sharding
from .runtime.update_log import CollapseMonitor
from .runtime.validation import CHECKED_ROWS, Validation
from .setup.model import (
    as_latent_model,
    check_given,
    fit_latent_modules,
    fitting_new_tokens,
    forget_calibration,
    latent_modules,
    refuse_stock_hooks,
    unset_fields,
)
from .setup.run_plan import RunPlan, changes, plan_run
from .setup.untrained_tokens import drop_trainable_tokens, with_untrained_tokens
from .step.dropout import dropout_rates
from .step.fast_paths import can_cache
from .step.method import RunRequest
from .step.sequences import Rows
from .step.states import Update
from .step.terms import as_terms

logger = logging.getLogger(__name__)

# The objective and the encoded rows are built from these, so assigning one afterwards could have no effect.
BUILT_FROM = {*WEIGHTS, "latent_training", "tokens_per_latent", "drop_last_step", "disable_dropout", "torch_compile"}
BUILT_FROM |= {"max_length", "max_new_tokens", "chunk_threshold"}


class LatentTrainer(BaseTrainer):
    """A `Trainer` that teaches a model to reason in latents and to exit early.

    Args:
        model: A `LatentForCausalLM`, a causal LM, or the name of either.
        args: `LatentTrainingArguments`. The trainer's own `args` are a copy, with what was unset resolved.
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
        self.latent_check: dict[str, Any] | None = None
        self.latent_check_step, self._step_attention = 0, self._autocast_attention
        # What the method measured at the end of the run.
        self.findings: dict[str, Any] = {}
        # More entries for `results.json`.
        self.extra_results: dict[str, Any] = {}
        self.forecast, self.accuracy_reports = Forecast(), AccuracyReports()
        self.add_callback(self.forecast)
        if eval_dataset is not None and args.eval_strategy is None:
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

    def encode(self, rows: Any, most_dropped: float | None = None) -> tuple[Any, int]:
        """The rows that fit `max_length` as ids, and how many do not."""
        max_length = min(self.args.max_length, self.model.config.position_limit or self.args.max_length)
        with self.args.main_process_first(desc="tokenizing"):
            return encode_examples(rows, self.encoder, max_length, most_dropped or self.args.max_dropped_ratio)

    def _encode_training_rows(self, eval_dataset: Any) -> tuple[Any, int]:
        """Without an `eval_dataset`, the method may keep some of them for the end of the run."""
        examples, self._held_out = self.request.examples, None
        if eval_dataset is None:
            examples, self._held_out = hold_out(examples, self.objective.method.rows_to_hold_out, self.args.seed)
        return self.encode(examples)

    def _encode_given_rows(self, eval_dataset: Any) -> Any:
        """Return the training rows as ids, and set the limit on new tokens from them."""
        examples, generation, encoded = self.request.examples, self.model.generation_config, None
        self.data_summary: dict[str, Any] = {}
        self._held_out = None
        if examples is not None:
            encoded, dropped = self._encode_training_rows(eval_dataset)
            rows = len(encoded) if hasattr(encoded, "__len__") else None
            self.data_summary = {"shape": examples.info.description or None, "rows": rows, "dropped_rows": dropped}
        # Rows that cannot be evaluated must fail now, and not after hours of training.
        for held_out in eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]:
            if hasattr(held_out, "__len__"):
                self.encode(held_out)
        if self.args.max_new_tokens is not None:
            generation.max_new_tokens = self.args.max_new_tokens
        elif encoded is not None or generation.max_new_tokens is None:
            writes_chains = self.model.config.is_readable or bool(self.objective.taught & {"explicit", "mixed"})
            generation.max_new_tokens = fitting_new_tokens(encoded, writes_chains)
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
        if self.encoder.fingerprint() != fingerprint or self.args.chunk_threshold != before.args.chunk_threshold:
            self.train_dataset = self._encode_training_rows(self.eval_dataset)[0]
        self.objective.start(self.model, None, self.data_collator)

    @contextmanager
    def _training(self, checkpoint: str | None) -> Iterator[None]:
        model, self.latent_check, self.findings = self.model, None, {}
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
        yield
        if not self.was_preempted:
            self.findings = self._measure("finish the run's measurements", self._finish) or {}
            self.latent_check = self._measure("test whether the latents matter", self._check_latents)
            self.latent_check_step = self.state.global_step

    def _measure(self, what: str, measure: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
        """Print and return a finding. A failure only warns: nothing is saved yet."""
        try:
            found = measure()
        except Exception as error:
            logger.warning("could not %s: %s", what, error)
            return None
        if found and self.is_world_process_zero():
            print(found["text"])
        return found

    def _sample(self, rows: Any, size: int, most_dropped: float | None = None) -> Rows:
        """Encoded rows of the first held-out set."""
        return sample_rows(
            self.encode(next(iter(rows.values())) if isinstance(rows, dict) else rows, most_dropped)[0], size
        )

    def _finish(self) -> dict[str, Any]:
        rows, most_dropped = (self._held_out, 1) if self.eval_dataset is None else (self.eval_dataset, None)
        return self.objective.method.finish(
            self.validation, lambda size: [] if rows is None else self._sample(rows, size, most_dropped)
        )

    def _check_latents(self) -> dict[str, Any] | None:
        config = self.model.config
        thinks = config.num_latent_steps and config.reasoning != "explicit"
        if self.eval_dataset is None or self.args.eval_generation_rows == 0 or not thinks:
            return None
        return self.validation.judge_latents(self._sample(self.eval_dataset, CHECKED_ROWS))

    @property
    def validation(self) -> Validation:
        return Validation(self.model, self.args, self.accelerator, self.encoder, self.compute_metrics)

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
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self.validation.metrics(rows).items()}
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
        predictions = self.validation.answers([{"prompt_ids": ids} for ids in self.encoder.prompt_ids(rows)])
        references, metrics = None, {}
        if all(row.get("completion") is not None for row in rows):
            references = [row["completion"] for row in rows]
            scores = {"loss": self.validation.loss(list(self.encode(test_dataset)[0]))}
            scores |= self.validation.answer_metrics(rows, predictions)
            metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.control = self.callback_handler.on_predict(self.args, self.state, self.control, metrics)
        return PredictionOutput([prediction.answer for prediction in predictions], references, metrics)

    def describe_run(self) -> dict[str, Any]:
        args, state, verdict = self.args, self.state, self.latent_check
        run = describe_model(self.model, self.pusher.repo_id, args.hub_token)
        run["settings"] |= run_settings(args, self.objective.weights, state.global_step)
        is_best_restored = args.load_best_model_at_end and state.best_model_checkpoint and not self.is_in_train
        run["metrics"] |= run_metrics(state, is_best_restored)
        if verdict is not None and self.latent_check_step == state.global_step:
            run["metrics"] |= {f"controls/{name}": accuracy for name, accuracy in verdict["accuracy"].items()}
            run["notes"], run["verdict"] = [verdict["text"]], verdict
        if self.findings and self.latent_check_step == state.global_step:
            run["notes"], run["findings"] = [self.findings["text"], *run.get("notes", [])], self.findings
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
