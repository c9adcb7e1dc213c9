"""A training checkpoint's record of its settings, which a resumed run keeps whatever the defaults have become."""

import json
from pathlib import Path

from ..arguments import PLANNED, LatentTrainingArguments

RECORD = "chosen_settings.json"
# What a run used where its record, from older code, does not say. Format 1 has no record.
UNRECORDED: dict[str, object] = {"latent_training": "unrolled", "tokens_per_latent": None, "max_held_out_rows": 0}
UNRECORDED |= {
    "learning_rate": 5e-5,
    "warmup_steps": 0,
    "adam_beta2": 0.999,
    "use_muon": False,
    "disable_dropout": False,
    "per_device_eval_batch_size": 8,
    "pmps_delay": 0,
}
UNRECORDED |= {"pmps_target": "shared", "halt_target": "steps", "step_decay": 0.7, "decisiveness_weight": 0.01}
UNRECORDED |= {"distill_weight": 1.0, "pmps_weight": 0.5, "step_target_weight": 1.0, "latent_exit_weight": 0.1}
# The same for teacher forcing. An unrolled run of those formats took these arguments, and ignored them.
UNRECORDED_FORCED = {
    "next_latent_weight": 1.0,
    "commitment_weight": 0.5,
    "latent_noise": 0.3,
    "written_chain_interval": 8,
}


def write_record(checkpoint: Path, args: LatentTrainingArguments) -> None:
    (checkpoint / RECORD).write_text(json.dumps({name: getattr(args, name) for name in PLANNED}, indent=2) + "\n")


def restore_arguments(checkpoint: Path, args: LatentTrainingArguments) -> None:
    """Give what `args` leave unset the values that the run was started with."""
    path = checkpoint / RECORD
    record = UNRECORDED | (json.loads(path.read_text()) if path.exists() else {})
    for name in ("latent_training", "tokens_per_latent"):
        if getattr(args, name) not in (None, record[name]):
            raise ValueError(
                f"{checkpoint} has {name}={record[name]!r}, but this run has {getattr(args, name)!r}; resume with "
                "the settings that it was started with"
            )
    if record["latent_training"] == "teacher_forced":
        record = UNRECORDED_FORCED | record
    else:
        args.__dict__.update(dict.fromkeys(UNRECORDED_FORCED.keys() - record.keys()))
    args.fill(record)
