"""`LatentTrainer`: the stock training loop around the latent objective."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments, set_seed
from transformers.trainer_utils import speed_metrics

from ..data import as_examples
from ..data.encoding import Encoder, encode_examples
from .arguments import LatentTrainingArguments
from .collator import Collator
from .exit_vocab import rank_tokens
from .muon import MuonWithAdamW
from .objective import ExtraLosses, Objective, Update
from .persistence import PersistentTrainer
from .preparation import as_latent_model, fit_to_run, fitting_new_tokens, forget_calibration
from .sharding import hidden_from_accelerate, mean_over_ranks, shard, wants_sharding, whole
from .validation import validate


class LatentTrainer(PersistentTrainer):
    """Takes a model or a name, rows of prompt, steps and completion, and `Trainer`'s other arguments.

    Without `peft_config` it trains every weight, or only the adapters if the model has some. `extra_losses` maps a
    name to a module and its weight; the module takes a `LatentStates` and returns a loss and a dict of statistics.
    """

    loss_is_scaled_for_ga = True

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
        model = as_latent_model(model, processing_class, peft_config)
        self.objective = Objective(model.config, args, extra_losses or {})
        examples = None if train_dataset is None else as_examples(train_dataset)
        fit_to_run(model, processing_class, self.objective, examples)
        self.args, self.encoder = args, Encoder(model.tokenizer, model.config)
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
            shard(model, args)
        collator = data_collator or self._collator(model)
        super().__init__(model, args, collator, train_dataset, eval_dataset, model.tokenizer, **kwargs)
        # Trainer's own path for a model that arrives sharded: no DDP wrapper, and gradients reduced by FSDP.
        self.is_distributed_loading_by_transformers = self._shards
        self._logged: dict[str, float] = defaultdict(float)
        self._updates_logged = 0
        self._check_optimizer()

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

    def create_accelerator_and_postprocess(self) -> None:
        with hidden_from_accelerate(self.args) if self._shards else nullcontext():
            super().create_accelerator_and_postprocess()

    def _encode(self, rows: Any) -> tuple[Any, int]:
        max_length = min(self.args.max_length, self.objective.config.position_limit or self.args.max_length)
        with self.args.main_process_first(desc="tokenizing"):
            return encode_examples(rows, self.encoder, max_length, self.args.max_dropped_ratio)

    def _collator(self, model: Any) -> Collator:
        eos, drop_last_step = model.generation_config.eos_token_id, self.args.drop_last_step
        return Collator(
            self.encoder,
            eos_id=eos[0] if isinstance(eos, list) else eos,
            num_latent_steps=model.config.num_latent_steps,
            writes_chains=self.objective.teacher,
            # A model that answers only by writing its chain needs the whole of it.
            drop_last_step=self.objective.student
            and model.thinker is not None
            and ("distill" in self.objective.weights if drop_last_step is None else drop_last_step),
            step_decay=self.args.step_decay,
        )

    def _set_max_new_tokens(self, model: Any, encoded: Any) -> None:
        generation = model.generation_config
        if self.args.max_new_tokens is not None:
            generation.max_new_tokens = self.args.max_new_tokens
        elif encoded is not None or generation.max_new_tokens is None:
            generation.max_new_tokens = fitting_new_tokens(encoded, "teacher" in self.objective.weights)
        generation.do_sample = bool(generation.do_sample)

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        checkpoint = self._claim_output_dir(resume_from_checkpoint or self.args.resume_from_checkpoint)
        forget_calibration(self.model.config)
        if self.model.config.exit_vocab_size and self.objective.trains_exit_maps and self.train_dataset is not None:
            rank_tokens(self.model, self.train_dataset, self.data_collator)
        try:
            return super().train(checkpoint, **kwargs)
        finally:
            self.model.eval()

    def _defer_fsdp_gradient_reduction(self) -> Any:
        # Deferring would keep every gradient whole on every rank, which is the memory that sharding should save.
        return nullcontext()

    def create_optimizer(self, model: Any = None) -> Any:
        args = self.args
        if args.use_muon and self.optimizer is None:
            betas = (args.adam_beta1, args.adam_beta2)
            self.optimizer = MuonWithAdamW(self.model, args.learning_rate, args.weight_decay, betas, args.adam_epsilon)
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
        self._updates_logged += 1
        return batches, self._plan_update(batches)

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
        values = torch.stack(list(mean_over_ranks(logs, self.args.device).values())).tolist()
        bad = [
            name
            for name, value in zip(logs, values, strict=True)
            if name.startswith("loss/") and not math.isfinite(value)
        ]
        if bad:
            raise FloatingPointError(
                f"{', '.join(bad)} is not finite at update {update.step + 1}, so training stopped; lower the "
                "learning rate or use bf16, and resume from the last checkpoint"
            )
        for name, value in zip(logs, values, strict=True):
            self._logged[name] += value
        return (loss, logs) if return_outputs else loss

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        norm = whole(super()._get_grad_norm(model, grad_norm))
        # Under fp16 the scaler overflows on purpose now and then, and skips that update.
        if self.accelerator.scaler is None and not norm.isfinite():
            raise FloatingPointError(
                f"the gradient is not finite at update {self.state.global_step + 1}, although every loss term is, "
                "so training stopped; lower the learning rate, and resume from the last checkpoint"
            )
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._updates_logged:
            logs |= {name: total / self._updates_logged for name, total in self._logged.items()}
            self._logged.clear()
            self._updates_logged = 0
        super().log(logs, start_time)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The held-out answer loss as `eval_loss`, and the accuracy of generated answers as `eval_accuracy`."""
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        rows = self.eval_dataset[rows] if isinstance(rows, str) and isinstance(self.eval_dataset, dict) else rows
        if rows is None:
            raise ValueError("evaluation needs an eval_dataset")
        if isinstance(rows, dict):
            parts = (self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in rows.items())
            return {name: value for metrics in parts for name, value in metrics.items()}
        start, rows = time.time(), list(self._encode(rows)[0])
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in validate(self, rows).items()}
        metrics |= speed_metrics(metric_key_prefix, start, num_samples=len(rows))
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("LatentTrainer has no predict; use hf_latent.evaluation.predict, or model.generate")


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
