"""What a model card says about a training run."""

import re
from typing import TYPE_CHECKING, Any

from ...hub.cards import describe_model, hardware

if TYPE_CHECKING:
    from ..trainer import LatentTrainer

COLLAPSED = "PMPS had collapsed when these weights were saved: its codes were uniform, so it was teaching nothing."
RUN_SETTINGS = (
    "learning_rate",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "max_length",
    "mixed_precision",
    "use_muon",
    "adam_beta2",
    "disable_dropout",
    "step_decay",
    "pmps_target",
    "seed",
)
TEACHER_FORCED_SETTINGS = ("latent_training", "tokens_per_latent", "latent_noise", "written_chain_interval")


def describe_run(trainer: "LatentTrainer") -> dict[str, Any]:
    args, state = trainer.args, trainer.state
    run = describe_model(trainer.model, trainer.pusher.repo_id, args.hub_token)
    run["settings"] |= {f"{term}_weight": weight for term, weight in trainer.objective.weights.items()}
    run["settings"] |= {key: getattr(args, key) for key in RUN_SETTINGS}
    if trainer.model.config.latent_training == "teacher_forced":
        run["settings"] |= {key: getattr(args, key) for key in TEACHER_FORCED_SETTINGS}
    run["settings"] |= {
        "updates": state.global_step,
        "global_batch": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "hardware": f"{args.world_size} × {hardware(args.device)}" if args.world_size > 1 else hardware(args.device),
    }
    # Only what was measured on the weights being saved: after load_best_model_at_end, those of the best step.
    restored = args.load_best_model_at_end and state.best_model_checkpoint and not trainer.is_in_train
    steps = (state.best_global_step if restored else state.global_step,)
    ends = [index for index, entry in enumerate(state.log_history) if "train_runtime" in entry]
    for index, entry in enumerate(state.log_history):
        if entry["step"] in steps or (restored and ends and index > ends[-1]):
            run["metrics"] |= {
                key: value for key, value in entry.items() if re.match(r"loss/|.+_(loss|accuracy|rows)$", key)
            }
    run["metrics"].pop("train_loss", None)
    if (verdict := trainer.latent_check) is not None and trainer.latent_check_step == state.global_step:
        run["metrics"] |= {f"controls/{name}": accuracy for name, accuracy in verdict["accuracy"].items()}
        run["notes"], run["verdict"] = [verdict["text"]], verdict
    if trainer.collapse is not None and trainer.collapse.is_collapsed:
        run["notes"] = [*run.get("notes", []), COLLAPSED]
    return run | {"data": trainer.data_summary, "training_seconds": trainer.forecast.seconds} | trainer.extra_results
