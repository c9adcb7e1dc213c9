"""`LatentTrainingArguments`, and which loss terms they turn on for a given model."""

import math
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

TERMS = ("answer", "teacher", "distill", "pmps", "step_target", "gate", "decisiveness", "exit", "skip", "halt")
LATENT_TERMS = ("distill", "pmps", "step_target", "halt")
EXIT_TERMS = ("gate", "decisiveness", "exit", "skip")
DEFAULT_HALT_WEIGHT = 0.5
UNSUPPORTED = ("label_smoothing_factor", "deepspeed", "use_liger_kernel", "torch_compile", "parallelism_config")


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


@dataclass
class LatentTrainingArguments(TrainingArguments):
    """`TrainingArguments`, plus a weight for each loss term. A weight of 0 skips the term and freezes its modules."""

    answer_weight: float = option(1.0, "Cross-entropy of the answer after the latents.")
    teacher_weight: float = option(1.0, "Cross-entropy of the written steps, the cue and the answer.")
    distill_weight: float = option(1.0, "Pulls each layer's state before the answer towards the teacher's.")
    pmps_weight: float = option(0.5, "Matches the latents to the chain's tokens through prototypes.")
    step_target_weight: float = option(1.0, "Makes latent i predict the tokens of step i.")
    gate_weight: float = option(0.1, "Trains the exit gates and maps, without moving the backbone.")
    decisiveness_weight: float = option(0.01, "Pushes the gates' confidence away from 0.5.")
    exit_weight: float = option(0.0, "Teaches the backbone's early layers to finish easy tokens.")
    skip_weight: float = option(0.0, "Teaches the backbone to mark safe exits, and to bear skipped layers.")
    halt_weight: float | None = option(
        None, "Trains halting. By default 0.5 for sequential latents with the answer and step_target terms, else 0."
    )
    drop_last_step: bool | None = option(
        None,
        "Leave the last step, which gives the answer away, out of the teacher's chain. By default when distilling.",
    )
    step_decay: float = option(0.7, "A step target's weight falls by this factor per token back from the step's end.")
    position_bias_start: float = option(50.0, "PMPS's position bias at the first update.")
    position_bias_ratio: float = option(1.0, "The share of the updates over which the position bias falls to 0.")
    exit_sample_size: int = option(8, "How many tokens of each row and branch train the exits.")
    max_length: int = option(1024, "Rows with more tokens are dropped and counted. Never above the position limit.")
    max_dropped_ratio: float = option(0.05, "Dropping a larger share of the rows is an error.")
    max_new_tokens: int | None = option(
        None, "The limit for generated answers, saved with the model. By default it fits the longest training target."
    )
    eval_generation_rows: int | None = option(None, "Generate answers for only this many held-out rows; 0 for none.")
    disable_dropout: bool = option(False, "Turn the backbone's own dropout off. LoRA's stays.")
    use_muon: bool = option(False, "Optimize the hidden matrices with Muon, and the rest with AdamW.")
    logging_steps: float = option(10, "Log the loss terms this often: in updates, or as a share of the run.")
    overwrite_output_dir: bool = option(False, "Replace the run that output_dir already holds.")

    def __post_init__(self) -> None:
        for name in (*(f"{term}_weight" for term in TERMS), "position_bias_start", "eval_generation_rows"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} is {value}, but must be 0 or more")
        for name in ("step_decay", "position_bias_ratio", "max_dropped_ratio"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be between 0 and 1")
        for name in ("exit_sample_size", "max_length", "max_new_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} is {value}, but must be 1 or more")
        for name in UNSUPPORTED:
            if getattr(self, name):
                raise ValueError(f"{name} is not supported by LatentTrainer; leave it out")
        if self.eval_generation_rows == 0 and str(self.metric_for_best_model).endswith("accuracy"):
            raise ValueError("metric_for_best_model needs generated answers, but eval_generation_rows is 0")
        super().__post_init__()
        # The collator reads the rows; and each rank pads its own batch, so none can be handed out by the first.
        self.remove_unused_columns = False
        self.accelerator_config.dispatch_batches = False
        self.dataloader_pin_memory = self.dataloader_pin_memory and self.device.type != "cpu"

    def term_weights(self, config: Any) -> dict[str, float]:
        """The weights of the terms that are on for a model with this `LatentConfig`."""
        weights = {term: getattr(self, f"{term}_weight") for term in TERMS}
        is_parallel = config.latent_iterations is not None
        if self.halt_weight is None:
            # Its label, "latent i finishes a row of i steps", holds when step targets tie latent i to step i.
            weights["halt"] = DEFAULT_HALT_WEIGHT * bool(
                self.answer_weight and self.step_target_weight and not is_parallel
            )
        elif self.halt_weight and is_parallel:
            raise ValueError("halting needs sequential latents; set halt_weight to 0, or latent_iterations to None")
        absent = (() if config.num_latent_steps else LATENT_TERMS) + (() if config.exit_layers else EXIT_TERMS)
        return {term: weight for term, weight in weights.items() if weight and term not in absent}

    def position_bias(self, progress: float) -> float:
        ratio = self.position_bias_ratio
        return self.position_bias_start * max(0.0, 1 - progress / ratio) if ratio else 0.0
