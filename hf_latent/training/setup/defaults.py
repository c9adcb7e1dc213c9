"""The settings that the trainer chooses where the user gave none, and their record in a training checkpoint.

A resumed run keeps the choices that it was started with, whatever the defaults have become since.
"""

import json
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

RECORD = "chosen_settings.json"
# What a run used if its checkpoint has no record. An argument also reads so until a trainer has chosen its value.
LEGACY_DEFAULTS = {
    "learning_rate": 5e-5,
    "warmup_steps": 0,
    "adam_beta2": 0.999,
    "use_muon": False,
    "disable_dropout": False,
    "pmps_target": "shared",
    "decisiveness_weight": 0.01,
    "halt_target": "steps",
    "latent_training": "unrolled",
    "tokens_per_latent": None,
    "distill_weight": 1.0,
    "pmps_weight": 0.5,
    "step_target_weight": 1.0,
    "step_decay": 0.7,
    "latent_exit_weight": 0.1,
}
OBJECTIVE = {"pmps_target": "embeddings", "decisiveness_weight": 0.0, "halt_target": "correct"}
TEACHER_FORCED = {"latent_training": "teacher_forced", "distill_weight": 0.0, "step_target_weight": 3.0}
TEACHER_FORCED |= {"pmps_weight": 3.0, "step_decay": 1.0, "latent_exit_weight": 3.0}
LORA = {"warmup_steps": 0.03, "adam_beta2": 0.98, "disable_dropout": True}
# The rates are for models up to this width. A wider one gets them in inverse proportion, as its layers sum more terms.
TUNED_WIDTH = 768
MUON_RATE, ADAMW_RATE = 1.5e-3, 1e-3
LORA_RANK, LORA_ALPHA = 32, 32


def choose_settings(
    hidden_size: int, args: TrainingArguments, uses_lora: bool, can_use_muon: bool, latent_training: str = "unrolled"
) -> dict[str, Any]:
    """A value for each key of `LEGACY_DEFAULTS`. Training every weight keeps the stock optimizer, rate and dropout."""
    settings = LEGACY_DEFAULTS | OBJECTIVE | (TEACHER_FORCED if latent_training == "teacher_forced" else {})
    if not uses_lora:
        return settings
    use_muon = can_use_muon and not args.chooses_optimizer if args.is_automatic("use_muon") else args.use_muon
    rate = (MUON_RATE if use_muon else ADAMW_RATE) * min(1, TUNED_WIDTH / hidden_size)
    return settings | LORA | {"use_muon": use_muon, "learning_rate": rate}


def write_record(checkpoint: Path, args: TrainingArguments) -> None:
    (checkpoint / RECORD).write_text(
        json.dumps({name: getattr(args, name) for name in LEGACY_DEFAULTS}, indent=2) + "\n"
    )


def read_record(checkpoint: str | Path) -> dict[str, Any]:
    path = Path(checkpoint) / RECORD
    return LEGACY_DEFAULTS | (json.loads(path.read_text()) if path.exists() else {})
