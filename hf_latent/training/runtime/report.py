"""What a model card says about a training run."""

import re

from transformers import TrainerState

from ...hub.cards import hardware
from ..arguments import PLANNED, WEIGHTS, LatentTrainingArguments

COLLAPSED = "PMPS had collapsed when these weights were saved: its codes were uniform, so it was teaching nothing."
RUN_SETTINGS = (*PLANNED, "weight_decay", "max_grad_norm", "max_length", "mixed_precision", "seed")


def run_settings(args: LatentTrainingArguments, weights: dict[str, float], updates: int) -> dict[str, object]:
    settings = {
        name: value for name in RUN_SETTINGS if name not in WEIGHTS and (value := getattr(args, name)) is not None
    }
    return {
        **{f"{term}_weight": weight for term, weight in weights.items()},
        **settings,
        "updates": updates,
        "global_batch": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "hardware": f"{args.world_size} × {hardware(args.device)}" if args.world_size > 1 else hardware(args.device),
    }


def run_metrics(state: TrainerState, is_best_restored: bool) -> dict[str, float]:
    """Only what was measured on the weights being saved: after load_best_model_at_end, those of the best step."""
    step, metrics = state.best_global_step if is_best_restored else state.global_step, dict[str, float]()
    ends = [index for index, entry in enumerate(state.log_history) if "train_runtime" in entry]
    for index, entry in enumerate(state.log_history):
        if entry["step"] == step or (is_best_restored and ends and index > ends[-1]):
            metrics |= {
                key: value for key, value in entry.items() if re.match(r"loss/|.+_(loss|accuracy|rows|reward)$", key)
            }
    return {key: value for key, value in metrics.items() if key != "train_loss"}
