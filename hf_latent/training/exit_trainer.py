"""`ExitTrainer`: exits that draft for a model which stays as it is, learnt from its own answers to some prompts."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..data.encoding import Encoder
from ..hub.cards import describe_model, hardware
from ..model import LatentForCausalLM
from ..model.backbone import supports_exits
from ..model.exit_attention import AttentionMap
from ..model.exit_gate import ExitGate
from .arguments import option
from .exit_objective import DraftObjective, collate, rank_tokens
from .muon import MuonWithAdamW
from .own_answers import own_answers
from .persistence import PersistentTrainer
from .preparation import forget_calibration, open_model
from .progress import shorten_log

# Low, since the verifier also weighs each draft's chance against its cost.
DRAFT_THRESHOLD = 0.1
# One row in this many trains only the gates, which would else trust what the maps have learnt by heart.
GATE_ROW_EVERY = 16


@dataclass
class ExitTrainingArguments(TrainingArguments):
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
    overwrite_output_dir: bool = option(False, "Replace the run that output_dir already holds.")

    def __post_init__(self) -> None:
        for name, least in (("max_new_tokens", 2), ("generation_batch_size", 1)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be {least} or more")
        if self.fsdp or self.deepspeed or self.optim != TrainingArguments.optim or self.torch_compile:
            raise ValueError("ExitTrainer takes none of fsdp, deepspeed, optim and torch_compile; leave them out")
        super().__post_init__()
        self.remove_unused_columns = False
        self.dataloader_pin_memory = self.dataloader_pin_memory and self.device.type != "cpu"


class ExitTrainer(PersistentTrainer):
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
        _give_attention_maps(model, args)
        model.extra_losses = nn.ModuleDict()
        # Given the tokenizer, Trainer would align the model's EOS with it, which could change where answers end.
        super().__init__(model, args, collate, self.prompts, callbacks=callbacks)
        self.data_summary: dict[str, Any] = {"rows": len(rows)}
        shorten_log(self)

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        """Have the model answer the prompts, or find those answers in the cache of `datasets`, and then train.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last complete one in `output_dir`.
            **kwargs: As for `Trainer.train`.

        Returns:
            The stock `TrainOutput`.
        """
        model, args = self.model.eval(), self.args
        checkpoint = self._claim_output_dir(resume_from_checkpoint or args.resume_from_checkpoint)
        folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_latent_answers")
        rows = own_answers(model, self.prompts, folder, args.generation_batch_size, args.max_new_tokens)
        self.train_dataset = [row | {"for_gate": index % GATE_ROW_EVERY == 1} for index, row in enumerate(rows)]
        self.data_summary["written_tokens"] = sum(len(row["top_ids"]) for row in rows)
        rank_tokens(model, rows)
        model.config.early_exit, model.config.exit_threshold = "verified", DRAFT_THRESHOLD
        before = {weight: weight.requires_grad for weight in model.parameters()}
        model.requires_grad_(False)
        for layer in model.config.exit_layers:
            model.exit_maps[str(layer)].requires_grad_()
            model.exit_gates[layer].requires_grad_()
        self.objective = DraftObjective(model)
        try:
            return super().train(checkpoint, **kwargs)
        finally:
            model.eval()
            for weight, trains in before.items():
                weight.requires_grad_(trains)

    def create_optimizer(self, model: Any = None) -> Any:
        args, betas = self.args, (self.args.adam_beta1, self.args.adam_beta2)
        if self.optimizer is None:
            self.optimizer = MuonWithAdamW(self.model, args.learning_rate, args.weight_decay, betas, args.adam_epsilon)
        return self.optimizer

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        return model(objective=self.objective, **inputs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.objective.pop_accuracy() if "loss" in logs else logs, start_time)

    def describe_run(self) -> dict[str, Any]:
        args, history = self.args, self.state.log_history
        name = self.hub_model_id or args.hub_model_id or Path(args.output_dir).resolve().name
        run = describe_model(self.model, name, args.hub_token)
        run["settings"] |= {key: getattr(args, key) for key in ("learning_rate", "weight_decay", "seed")}
        run["settings"] |= {"updates": self.state.global_step, "hardware": hardware(args.device)}
        logged = [entry for entry in history if "draft_accuracy" in entry]
        run["metrics"] = {"draft_accuracy": logged[-1]["draft_accuracy"]} if logged else {}
        note = "Its exits were trained to draft tokens, which the whole model then verifies. They change no answer."
        return run | {"data": self.data_summary, "notes": [note]}


def open_frozen(name: str, **options: Any) -> LatentForCausalLM:
    """A latent checkpoint as it is, or a causal LM without latents, which keeps its chat template if it has one."""
    return open_model(name, for_base={"num_latent_steps": 0, "prompt_format": "chat"}, **options)


def _give_attention_maps(model: LatentForCausalLM, args: ExitTrainingArguments) -> None:
    """In place of any linear ones. Attention maps that are there already are trained further."""
    config, size = model.config, len(model.exit_gates[0].get_parameter("gate_proj.weight").T)
    if not supports_exits(config):
        raise ValueError(f"{config.text_config.model_type} has no exits, since its layers cannot be run apart")
    keeps_layers = config.latent_exits or config.exit_map == "attention"
    layers = args.exit_layers or (config.exit_layers if keeps_layers else [max(0, len(model.exit_gates) // 15 - 1)])
    if config.latent_exits and sorted(set(layers)) != config.exit_layers:
        raise ValueError(
            f"this model's latents exit at {config.exit_layers}, so its tokens must too; leave exit_layers out"
        )
    vocab_size = args.exit_vocab_size or config.exit_vocab_size or min(4096, config.vocab_size)
    changes = {"exit_map": "attention", "exit_layers": sorted(set(layers)), "exit_vocab_size": vocab_size}
    # On a copy first, so that a refusal leaves the model as it was.
    (trial := copy.copy(config)).update(changes | {"early_exit": "off"})
    trial.check()
    if config.early_exit == "skip":
        forget_calibration(config)
        config.early_exit = "off"
    kept = dict(model.exit_maps) if config.exit_map == "attention" else {}
    config.update(changes)
    with torch.device(model.device):
        model.exit_maps = nn.ModuleDict(
            {name: kept.get(name) or AttentionMap(size) for name in map(str, config.exit_layers)}
        )
        for layer in (layer for layer in config.exit_layers if str(layer) not in kept):
            model.exit_gates[layer] = ExitGate(size)
            nn.init.zeros_(model.exit_gates[layer].gate_proj.bias)
