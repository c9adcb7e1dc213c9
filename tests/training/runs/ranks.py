"""What each rank runs for test_distributed.py. One process runs the same function for the reference."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from hf_latent.data.tasks import generate_rows

from ...helpers import generate, latent_model, lora, scramble, trainer_for, uneven_rows
from ...readable.models import stir
from ..test_trainer import ChainMean

VARIANTS = {
    "lora": {"peft_config": lora(), "activation_checkpointing": True},
    "full": {"gradient_accumulation_steps": 2},
    "methods": {"sim_cot_weight": 1, "coconut_weight": 1, "codi_answer_weight": 1, "activation_checkpointing": True},
    "readable": {
        "latent_training": "readable",
        "skip_weight": 0,
        "learning_rate": 0.002,
        "peft_config": lora(),
        "activation_checkpointing": True,
        "gradient_accumulation_steps": 2,
    },
    "forced": {
        "latent_training": "teacher_forced",
        "tokens_per_latent": 4,
        "skip_weight": 0,
        "peft_config": lora(),
        "activation_checkpointing": True,
    },
}


def make_trainer(folder, variant, ranks, **options):
    rows = uneven_rows(12)
    # In the second micro-batch, the second rank has no chain at all.
    rows[1]["steps"], rows[6]["steps"], rows[7]["steps"] = ["1", "2"], [], []
    # With the helpers' larger weights, each update would magnify rounding some twenty times.
    family, calm = "gpt2" if variant == "full" else "llama", {"initializer_range": 0.08}
    exits = {"exit_threshold": 0.5, "exit_vocab_size": 12 if variant == "full" else None}
    exits["latent_exits"] = variant == "lora"
    pmps = {"direction": "cot_to_latent" if "latent_training" in VARIANTS[variant] else "both"}
    way = {"latent_training": "readable"} if variant == "readable" else {}
    model = latent_model(family, base=calm, pmps_options=pmps, **exits, **way)
    scramble(*filter(None, [model.exit_gates, model.halt_head]), std=0.05)
    if way:
        stir(model.codec, opening=5)
    settings = {
        "optim": "sgd",
        "learning_rate": 0.05,
        "max_steps": 4,
        "exit_weight": 0.5,
        "skip_weight": 0.5,
        "decisiveness_weight": 0.01,
        "per_device_train_batch_size": 4 // ranks,
        "per_device_eval_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "save_strategy": "steps",
        "save_steps": 2,
        "max_new_tokens": 4,
    }
    extras = {} if "latent_training" in VARIANTS[variant] else {"mine": (ChainMean(), 0.5)}
    return trainer_for(
        model,
        folder,
        rows,
        extra_losses=extras,
        eval_rows=generate_rows("chain", "test", 5),
        **settings | VARIANTS[variant] | options,
    )


def run(folder, variant, ranks, resume=None, **options):
    trainer = make_trainer(folder, variant, ranks, **options)
    answers = []
    trainer.compute_metrics = lambda result: (
        answers.extend(zip(result.label_ids, result.predictions, strict=True)) or {}
    )
    trainer.train(resume)
    metrics = trainer.evaluate()
    trainer.save_model()
    if trainer.model.is_sharded:
        with pytest.raises(ValueError, match="while the model is sharded"):
            generate(trainer.model, early_exit="skip")
    report = {
        "world_size": torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        "sharded": [
            isinstance(w, DTensor) and w.to_local().numel() < w.numel()
            for w in trainer.model.parameters()
            if len(w) > 1
        ],
        "logs": [
            {k: v for k, v in entry.items() if k.startswith(("loss", "pmps/", "grad_norm"))}
            for entry in trainer.state.log_history[:4]
        ],
        "eval_loss": metrics["eval_loss"],
        "tokens_per_latent": trainer.state.log_history[3].get("chunk/tokens_per_latent", 1),
        "findings": trainer.findings,
        "answers": sorted(map(list, answers)),
    }
    if trainer.is_world_process_zero():
        (Path(folder) / "report.json").write_text(json.dumps(report))
    return report


class PreemptSecondRank(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if args.process_index == 1 and state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in VARIANTS:
        run(root / name, name, 2)
    # Adam has a state to restore.
    run(root / "adam", "lora", 2, optim="adamw_torch", learning_rate=1e-2, ddp_static_graph=True)
    run(root / "resumed", "lora", 2, str(root / "adam/checkpoint-2"), optim="adamw_torch", learning_rate=1e-2)
    adam = {"optim": "adamw_torch", "learning_rate": 1e-2}
    for name in ("forced", "readable"):
        run(root / f"{name}-adam", name, 2, **adam)
        run(root / f"{name}-resumed", name, 2, str(root / f"{name}-adam/checkpoint-2"), **adam)
    # A trainer that would choose teacher forcing goes back to the unrolled loop, even once it is sharded.
    plain = {"rows": generate_rows("chain", size=8), "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    for name, way, resume in (("old", "unrolled", None), ("old-resumed", None, str(root / "old/checkpoint-2"))):
        trainer = trainer_for(latent_model(), root / name, latent_training=way, **plain)
        trainer.train(resume)
        trainer.save_model()
    preempted = make_trainer(root / "preempted", "lora", 2, save_strategy="no", enable_jit_checkpoint=True)
    preempted.add_callback(PreemptSecondRank())
    preempted.train()
    torch.distributed.destroy_process_group()
