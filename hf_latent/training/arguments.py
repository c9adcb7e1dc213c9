"""The trainers' arguments: what both refuse, `LatentTrainingArguments`, and the loss terms that it turns on."""

import math
import os
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from ..model import LatentConfig
from ..option import option
from .setup.defaults import LEGACY_DEFAULTS
from .terms import TERMS

DEFAULT_HALT_WEIGHT = 0.5
CHOICES = {
    "latent_training": ("teacher_forced", "unrolled"),
    "pmps_target": ("embeddings", "shared"),
    "halt_target": ("correct", "steps"),
}
TEACHER_FORCED_TERMS = ("next_latent", "commitment")
# The options of `TrainingArguments` that would do nothing here, or the wrong thing, each with its reason or remedy.
UNSUPPORTED = {
    "label_smoothing_factor": "the loss terms take no smoothing",
    "deepspeed": "use DDP or FSDP2",
    "use_liger_kernel": "the loss already takes the logits a chunk at a time",
    "liger_kernel_config": "the loss already takes the logits a chunk at a time",
    "parallelism_config": "use DDP or FSDP2",
    "debug": "the trainer already stops at the first loss term or gradient that is not finite",
    "batch_eval_metrics": "compute_metrics gets all the answers at once, as text",
    "bf16_full_eval": "evaluation runs in the precision of training, so use bf16",
    "fp16_full_eval": "evaluation runs in the precision of training, so use fp16",
}
# `accelerate launch` asks for these through the environment, and not through the arguments.
UNSUPPORTED_LAUNCHES = {
    "DEEPSPEED": "deepspeed",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "parallelism_config",
}


def is_launched_with(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")


@dataclass
class BaseArguments(TrainingArguments):
    """What the arguments of both trainers share. A stock option that would be ignored is refused by name."""

    enable_jit_checkpoint: bool | None = option(
        None, "By default, SIGTERM saves at the next update and exits. If true, train() returns; if false, no save."
    )
    overwrite_output_dir: bool = option(False, "Replace the run that output_dir already holds.")

    def __post_init__(self) -> None:
        for name, reason in UNSUPPORTED.items():
            if getattr(self, name):
                raise ValueError(f"{name} is not supported by this trainer: {reason}. Leave it out")
        for name, kind in UNSUPPORTED_LAUNCHES.items():
            if is_launched_with(name):
                raise ValueError(
                    f"accelerate launch asks for {kind}, which this trainer does not support; use DDP or FSDP2"
                )
        super().__post_init__()
        self._check_options_that_partly_work()
        # The collator reads the rows.
        self.remove_unused_columns = False
        # The trainer stops at a loss that is not finite, and this filter would sync with the device to look for one.
        self.logging_nan_inf_filter = False
        # Each rank pads its own batch, so none can be handed out by the first.
        self.accelerator_config.dispatch_batches = False
        self.dataloader_pin_memory = self.dataloader_pin_memory and self.device.type != "cpu"

    def _check_options_that_partly_work(self) -> None:
        if others := set(self.include_for_metrics) - {"inputs"}:
            raise ValueError(
                f"include_for_metrics has {sorted(others)}, but this trainer can include only 'inputs'; the loss is "
                "reported as eval_loss"
            )
        if self.length_column_name != "length":
            raise ValueError("length_column_name is not supported by this trainer, which measures the rows itself")
        if not self.average_tokens_across_devices and self.world_size > 1:
            raise ValueError("average_tokens_across_devices is false, but this trainer always counts over all ranks")
        # The checkpointing here is always of this kind, so asking for it is harmless.
        done = {"use_reentrant": False, "every_n_layers": 1, "offload": False, "preserve_rng_state": True}
        if asked := {
            k: v for k, v in (self.activation_checkpointing_kwargs or {}).items() if (k, v) not in done.items()
        }:
            raise ValueError(
                f"activation_checkpointing_kwargs has {asked}, but this trainer checkpoints every layer, without "
                "reentry or offloading; leave it out"
            )

    @property
    def chooses_optimizer(self) -> bool:
        """Whether these arguments name an optimizer other than the stock AdamW."""
        return self.optim != TrainingArguments.optim or bool(self.optim_args or self.optim_target_modules)


@dataclass
class LatentTrainingArguments(BaseArguments):
    """`TrainingArguments`, plus a weight for each loss term. A weight of 0 skips the term and freezes its modules.

    Args:
        output_dir, ...: Those of `TrainingArguments`. The trainer chooses the optimizer's settings that are left out.
        answer_weight, ...: Each field below, whose help text says what it does, as `hf-latent train --help` shows.
    """

    learning_rate: float = option(
        None, "The peak rate. By default 1.5e-3 for LoRA with Muon, less on a wide model, and 5e-5 without LoRA."
    )
    warmup_steps: float = option(None, "Updates of warm-up, or their share. By default 0.03 with LoRA, else 0.")
    adam_beta2: float = option(None, "AdamW's second beta. By default 0.98 with LoRA, else 0.999.")

    eval_strategy: str = option(
        None, "no, steps or epoch. By default 100 held-out rows are scored after each tenth of the run."
    )

    answer_weight: float = option(1.0, "Cross-entropy of the answer after the latents.")
    teacher_weight: float = option(1.0, "Cross-entropy of the written steps, the cue and the answer.")
    distill_weight: float = option(
        None, "Pulls each layer's state before the answer towards the teacher's. By default 1 when unrolled."
    )
    pmps_weight: float = option(
        None, "Ties latents to chain tokens through prototypes. By default 3 with teacher forcing, 0.5 when unrolled."
    )
    step_target_weight: float = option(
        None, "Ties latent i to the tokens of step i. By default 3 with teacher forcing, and 1 when unrolled."
    )
    gate_weight: float = option(0.1, "Trains the exit gates and maps, without moving the backbone.")
    decisiveness_weight: float = option(None, "Pushes the gates' confidence away from 0.5. By default 0.")
    exit_weight: float = option(0.0, "Teaches the backbone's early layers to finish easy tokens.")
    skip_weight: float = option(
        0.0, "Teaches the backbone to mark safe exits, and to stay accurate when layers are skipped."
    )
    halt_weight: float | None = option(
        None, "Trains halting. By default 0.5 for sequential latents with the answer and step_target terms, else 0."
    )
    latent_exit_weight: float = option(
        None, "With latent_exits: trains them. By default 3 with teacher forcing, and 0.1 when unrolled."
    )
    codi_answer_weight: float = option(0.0, "CODI's own answer term, which also covers the cue.")
    codi_distill_weight: float = option(0.0, "CODI's own distillation term.")
    sim_cot_weight: float = option(0.0, "SIM-CoT: a copy of the backbone writes step i from latent i alone.")
    coconut_weight: float = option(0.0, "Coconut's curriculum: latents replace the first steps, stage by stage.")
    coconut_latents_per_step: int = option(1, "How many latents replace one written step.")
    coconut_writes_rest: bool = option(False, "End with a model that writes the steps which its latents do not cover.")
    drop_last_step: bool | None = option(
        None,
        "Leave the last step, which gives the answer away, out of the teacher's chain. By default when distilling.",
    )
    step_decay: float = option(
        None,
        "A step target's weight falls by this factor per token back from the step's end. By default 1 with teacher "
        "forcing, and 0.7 when unrolled.",
    )
    pmps_target: str = option(
        None,
        "Where PMPS gets the chain's codes. By default from its tokens' embeddings, which cannot collapse; "
        "`shared` is the paper's way, through the projector and prototypes that are being trained.",
        choices=CHOICES["pmps_target"],
    )
    halt_target: str = option(
        None,
        "When the halting head should say ready. By default once a row's steps are done and its answer is `correct`; "
        "with `steps`, once they are done or the latents have run out.",
        choices=CHOICES["halt_target"],
    )
    position_bias_start: float = option(50.0, "PMPS's position bias at the first update.")
    position_bias_ratio: float = option(1.0, "The share of the updates over which the position bias falls to 0.")
    exit_sample_size: int = option(8, "How many tokens of each row and branch train the exits.")
    max_length: int = option(1024, "Rows with more tokens are dropped and counted. Never above the position limit.")
    max_dropped_ratio: float = option(0.05, "Dropping a larger share of the rows is an error.")
    max_new_tokens: int | None = option(
        None, "The limit for generated answers, saved with the model. By default it fits the longest training target."
    )
    eval_generation_rows: int | None = option(None, "Generate answers for only this many held-out rows; 0 for none.")
    disable_dropout: bool | None = option(None, "Turn the backbone's own dropout off. By default with LoRA.")
    use_muon: bool | None = option(
        None, "Muon for the hidden matrices, and AdamW for the rest. By default with LoRA, unless under FSDP."
    )
    logging_steps: float = option(10, "Log the loss terms this often: in updates, or as a share of the run.")

    latent_training: str = option(
        None,
        "`teacher_forced` trains all latents in one pass, from the written steps; `unrolled` makes each from the one "
        "before. By default teacher-forced if the rows have steps, and no other setting needs the unrolled loop.",
        choices=CHOICES["latent_training"],
    )
    tokens_per_latent: int | None = option(
        None, "Teacher forcing: a step with more tokens gets several latents. By default 16, or 8 if steps are long."
    )
    next_latent_weight: float = option(1.0, "Teacher forcing: the state before a latent predicts that latent.")
    commitment_weight: float = option(0.5, "Teacher forcing: the step encoder drops what cannot be predicted.")
    latent_noise: float = option(0.3, "Teacher forcing: noise on the given latents, as a share of their spread.")
    written_chain_interval: int = option(
        8, "Teacher forcing: one update in this many trains the written chain. teacher_weight 0 turns those off."
    )

    def __post_init__(self) -> None:
        self._chosen = {name: value for name, value in LEGACY_DEFAULTS.items() if getattr(self, name) is None}
        self.__dict__.update(self._chosen)
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {choices}")
        weights = [f"{term}_weight" for term in (*TERMS, *TEACHER_FORCED_TERMS)]
        for name in (*weights, "position_bias_start", "eval_generation_rows", "latent_noise"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} is {value}, but must be 0 or more")
        for name in ("step_decay", "position_bias_ratio", "max_dropped_ratio"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be between 0 and 1")
        for name in ("exit_sample_size", "max_length", "max_new_tokens", "tokens_per_latent"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} is {value}, but must be 1 or more")
        if not self.next_latent_weight:
            raise ValueError("next_latent_weight is 0, but must be more: no other term teaches the model its latents")
        if self.written_chain_interval < 2:
            raise ValueError(
                f"written_chain_interval is {self.written_chain_interval}, but must be 2 or more; to train no written "
                "chain, set teacher_weight to 0"
            )
        if self.prediction_loss_only:
            self.eval_generation_rows = 0
        if self.eval_generation_rows == 0 and str(self.metric_for_best_model).endswith("accuracy"):
            raise ValueError(
                "metric_for_best_model needs generated answers, but eval_generation_rows is 0 or prediction_loss_only "
                "is set"
            )
        self.reports_accuracy, self.eval_strategy = self.eval_strategy is None, self.eval_strategy or "no"
        super().__post_init__()
        if self.use_muon and self.chooses_optimizer:
            raise ValueError("use_muon would ignore optim, optim_args and optim_target_modules; leave one side out")

    def is_automatic(self, name: str) -> bool:
        """Whether the setting `name` was left to the trainer, and has not been assigned since."""
        return name in self._chosen and getattr(self, name) == self._chosen[name]

    def choose(self, settings: dict[str, Any]) -> None:
        """Take those of `settings` that were left to the trainer."""
        self._chosen = {name: settings.get(name, old) for name, old in self._chosen.items() if self.is_automatic(name)}
        self.__dict__.update(self._chosen)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """The chosen share is rounded down, or a run of a few updates would spend its first at a rate of 0."""
        if self.is_automatic("warmup_steps") and self.warmup_steps < 1:
            return int(self.warmup_steps * num_training_steps)
        return super().get_warmup_steps(num_training_steps)

    def term_weights(self, config: LatentConfig) -> dict[str, float]:
        """The terms that are on.

        Args:
            config: The model's `LatentConfig`.

        Returns:
            Each term's weight, by its name.
        """
        weights = {term: getattr(self, f"{term}_weight") for term in TERMS}
        is_parallel = config.latent_iterations is not None
        is_forced = self.latent_training == "teacher_forced" and config.num_latent_steps > 0
        if self.halt_weight is None and is_forced:
            weights["halt"] = DEFAULT_HALT_WEIGHT
        elif self.halt_weight is None:
            # Its label, "latent i finishes a row of i steps", holds when step targets tie latent i to step i.
            weights["halt"] = (
                DEFAULT_HALT_WEIGHT if self.answer_weight and self.step_target_weight and not is_parallel else 0
            )
        elif self.halt_weight and is_parallel:
            raise ValueError("halting needs sequential latents; set halt_weight to 0, or latent_iterations to None")
        if config.exit_map == "attention" and (self.exit_weight or self.skip_weight):
            raise ValueError("exit_weight and skip_weight train linear maps; set them to 0, or exit_map to 'linear'")
        has = {None: True, "latents": config.num_latent_steps > 0, "latent_exits": config.latent_exits}
        has["exits"] = bool(config.exit_layers) and config.exit_map == "linear"
        weights = {term: weight for term, weight in weights.items() if has[TERMS[term].needs]}
        if is_forced:
            weights |= {term: getattr(self, f"{term}_weight") for term in TEACHER_FORCED_TERMS}
        return {term: weight for term, weight in weights.items() if weight}

    def position_bias(self, progress: float) -> float:
        ratio = self.position_bias_ratio
        return self.position_bias_start * max(0.0, 1 - progress / ratio) if ratio else 0.0
