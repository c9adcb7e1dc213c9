"""`ExitTrainer`: exits that draft for a model which stays as it is, learnt from its own answers to some prompts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
from torch import Tensor, nn
from transformers import set_seed

from ..data.encoding import Encoder
from ..hub.cards import describe_model, hardware
from ..model import LatentForCausalLM
from ..option import option
from .arguments import BaseArguments, is_launched_with
from .base_trainer import BaseTrainer, check_trainable
from .drafter.maps import give_attention_maps
from .drafter.objective import DraftObjective, collate, rank_tokens
from .drafter.own_answers import own_answers
from .setup.model import open_model

# Low, since the verifier also weighs each draft's chance against its cost.
DRAFT_THRESHOLD = 0.1
# One row in this many trains only the gates, which would else trust what the maps have learnt by heart.
GATE_ROW_EVERY = 16


@dataclass
class ExitTrainingArguments(BaseArguments):
    """`TrainingArguments` for `ExitTrainer`.

    Args:
        output_dir, ...: Those of `TrainingArguments`. The optimizer is Muon, with AdamW for what is no matrix.
        exit_layers, ...: Each field below, as `hf-latent train-exits --help` shows.
    """

    learning_rate: float = option(3e-3, "The peak rate.")
    warmup_steps: float = option(0.03, "Updates of warm-up, or their share.")
    weight_decay: float = option(0.1, "On the maps' matrices.")
    num_train_epochs: float = option(5, "Passes over the model's answers.")
    logging_steps: float = option(25, "Log this often: in updates, or as a share of the run.")
    exit_layers: list[int] | None = option(None, "Draft after these layers, from 0. By default one, a fifteenth in.")
    exit_vocab_size: int | None = option(None, "Drafts choose from this many frequent tokens; 4,096 by default.")
    max_new_tokens: int = option(128, "The most tokens of each answer that the model writes to learn from.")
    generation_batch_size: int = option(32, "How many of those answers are written at once.")

    def _refuse_unsupported(self) -> None:
        for name, least in (("max_new_tokens", 2), ("generation_batch_size", 1)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be {least} or more")
        if self.fsdp or is_launched_with("FSDP") or self.chooses_optimizer or self.torch_compile:
            raise ValueError("ExitTrainer takes none of fsdp, optim and torch_compile; leave them out")
        super()._refuse_unsupported()


class ExitTrainer(BaseTrainer):
    """Gives a model attention maps, trains only those and their gates, and turns verified exits on.

    Args:
        model: A `LatentForCausalLM` with its tokenizer, or the name of one or of a causal LM.
        args: `ExitTrainingArguments`.
        train_dataset: Questions, or rows with a `prompt`, like those that the model will get. Answers are not used.
        callbacks: As for `Trainer`.
    """

    def __init__(
        self,
        model: LatentForCausalLM | str,
        args: ExitTrainingArguments,
        train_dataset: Iterable[str | Mapping[str, Any]],
        callbacks: Any = None,
    ) -> None:
        set_seed(args.seed)
        model = open_frozen(model) if isinstance(model, str) else model
        check_trainable(model, args, ExitTrainingArguments)
        if model.tokenizer is None:
            raise ValueError("this model has no tokenizer; call model.set_tokenizer(tokenizer)")
        rows = [{"prompt": row} if isinstance(row, str) else row for row in train_dataset]
        if len(rows) < 2:
            raise ValueError(f"exits need at least 2 prompts to learn from, but there are {len(rows)}")
        self.prompts = Encoder(model.tokenizer, model.config).prompt_ids(rows)
        needed, limit = max(map(len, self.prompts)) + args.max_new_tokens, model.config.position_limit
        if limit is not None and needed > limit:
            raise ValueError(
                f"the longest prompt and max_new_tokens need {needed} positions, but the model's limit is {limit}; "
                "shorten one of them"
            )
        give_attention_maps(model, args.exit_layers, args.exit_vocab_size)
        _keep_base_settings(model)
        model.extra_losses = nn.ModuleDict()
        # Given the tokenizer, Trainer would align the model's EOS with it, which could change where answers end.
        super().__init__(model, args, collate, self.prompts, callbacks=callbacks)
        self.data_summary: dict[str, Any] = {"rows": len(rows)}

    @contextmanager
    def _training(self, checkpoint: str | None) -> Iterator[None]:
        """Have the model answer the prompts, or find those answers in the cache of `datasets`, and freeze it."""
        model, args = self.model.eval(), self.args
        folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_latent_answers")
        rows = own_answers(model, self.prompts, folder, args.generation_batch_size, args.max_new_tokens)
        self.train_dataset = [row | {"for_gate": index % GATE_ROW_EVERY == 1} for index, row in enumerate(rows)]
        self.data_summary["written_tokens"] = sum(len(row["top_ids"]) for row in rows)
        rank_tokens(model, rows)
        model.config.early_exit, model.config.exit_threshold = "verified", DRAFT_THRESHOLD
        before = {weight: weight.requires_grad for weight in model.parameters()}
        model.requires_grad_(False)
        for layer in model.config.exit_layers or ():
            model.exit_maps[str(layer)].requires_grad_()
            model.exit_gates[layer].requires_grad_()
        self.objective = DraftObjective(model)
        try:
            yield
        finally:
            for weight, trains in before.items():
                weight.requires_grad_(trains)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            self.optimizer = self._muon()
        return self.optimizer

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        loss = model(objective=self.objective, **inputs)
        self.update_log.add({"loss/draft": loss.detach()})
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.objective.pop_accuracy() if "loss" in logs else logs, start_time)

    def describe_run(self) -> dict[str, Any]:
        args, history = self.args, self.state.log_history
        run = describe_model(self.model, self.pusher.repo_id, args.hub_token)
        run["settings"] |= {key: getattr(args, key) for key in ("learning_rate", "weight_decay", "seed")}
        run["settings"] |= {"updates": self.state.global_step, "hardware": hardware(args.device)}
        logged = [entry for entry in history if "draft_accuracy" in entry]
        run["metrics"] = {"draft_accuracy": logged[-1]["draft_accuracy"]} if logged else {}
        note = "Its exits were trained to draft tokens, which the full model then verifies. They change no answer."
        return run | {"data": self.data_summary, "notes": [note]}


def _keep_base_settings(model: LatentForCausalLM) -> None:
    """Wrapping gave the model greedy settings, for latents. One that stays as it is must write as it did."""
    if (base := model.base_generation_config) is None or model.config.num_latent_steps:
        return
    own = model.generation_config
    vars(own).update({name: value for name, value in vars(base).items() if getattr(own, name, None) is None})
    own.do_sample, model.base_generation_config = bool(own.do_sample or base.do_sample), None


def open_frozen(name: str, **options: Any) -> LatentForCausalLM:
    """A latent checkpoint as it is, or a causal LM without latents, which keeps its chat template if it has one."""
    return open_model(name, for_base={"num_latent_steps": 0, "prompt_format": "chat"}, **options)
