"""What a training checkpoint holds beyond the stock one, for a sharded model too."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ...model import LatentConfig, LatentForCausalLM
from ...model.checkpoint.weights import copy_weights, read_weights
from .sharding import gather_full_tensor, gathered, reshard, shaped_like

EXTRA_LOSSES = "extra_losses.safetensors"


def check_finite(model: LatentForCausalLM) -> None:
    for name, weight in model.named_parameters():
        if weight.requires_grad and not gather_full_tensor(weight.detach()).isfinite().all():
            raise FloatingPointError(f"{name} is not finite, so nothing was saved; lower the learning rate")


def save_extra_losses(model: LatentForCausalLM, folder: Path, should_save: bool) -> None:
    if weights := gathered(model.extra_losses.state_dict(), keep=should_save):
        save_file(weights, folder / EXTRA_LOSSES)


def load_extra_losses(model: LatentForCausalLM, folder: Path) -> None:
    if targets := model.extra_losses.state_dict():
        path = folder / EXTRA_LOSSES
        copy_weights(str(path), shaped_like(load_file(path) if path.exists() else {}, targets), targets)


def save_sharded_optimizer(trainer: Trainer, folder: Path) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_optimizer_state_dict(trainer.model, trainer.optimizer.optimizer, options=options)
    if trainer.args.should_save:
        torch.save(state, folder / OPTIMIZER_NAME)
        torch.save(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)


def load_sharded_optimizer(trainer: Trainer, folder: Path) -> None:
    state, schedule = (torch.load(folder / name, weights_only=True) for name in (OPTIMIZER_NAME, SCHEDULER_NAME))
    options = StateDictOptions(full_state_dict=True)
    set_optimizer_state_dict(trainer.model, trainer.optimizer.optimizer, state, options=options)
    trainer.lr_scheduler.load_state_dict(schedule)


def load_weights(model: LatentForCausalLM, checkpoint: str) -> None:
    """Refuse a checkpoint of another model."""
    stored = LatentConfig.from_pretrained(checkpoint)
    names = ["num_latent_steps", "latent_iterations", "step_joiner", "cue_ids", "exit_vocab_size", "adapter_config"]
    names += ["exit_map", "latent_exits"]
    if not stored.includes_backbone:
        names += ["base_model_name_or_path", "base_revision", "base_fingerprint"]
        names += ["base_digest"] if stored.base_digest else []
    for name in names:
        if getattr(stored, name) != getattr(model.config, name):
            raise ValueError(
                f"{checkpoint} has {name}={getattr(stored, name)}, but this run has {getattr(model.config, name)}; "
                "resume with the settings that it was started with"
            )
    reshard(model)
    base, added = model.stored_weights()
    targets = base | added if stored.includes_backbone else added
    copy_weights(checkpoint, shaped_like(read_weights(checkpoint), targets), targets)
