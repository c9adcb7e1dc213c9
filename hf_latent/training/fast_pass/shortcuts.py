"""Which shortcuts a model's training pass takes. None is taken on trust: each must reproduce the plain pass."""

import logging
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...model.backbone import has_only_attention
from ...model.backbone_check import attention_that_runs_here
from ...model.backbone_stream import Stream, UncachedStream
from ..sharding import on_any_rank
from .cache import training_cache
from .layer_pass import LayerPass

logger = logging.getLogger(__name__)

# The relative error that rounding can explain, in fp32 and in less.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.25


@dataclass(frozen=True)
class Shortcuts:
    cache: bool = True  # Continue from cached states. Without it, every piece reads the whole sequence again.
    append_in_place: bool = True  # Latent steps write their keys and values into one buffer.
    skip_prompt_output: bool = True  # The prompt's last layer computes only its keys and values.
    leave_out_padding: bool = True

    def stream(self, model: PreTrainedModel, reserved_positions: int) -> Stream:
        if not self.cache:
            return UncachedStream(model.backbone)
        return Stream(model.backbone, training_cache(model.config, reserved_positions, self.append_in_place))

    def plan(self, model: PreTrainedModel, valid: Tensor | None = None, is_prompt: bool = False) -> LayerPass:
        """The plan for one piece, of which `valid` `[B, T]` is not padding."""
        checkpoints = model.checkpoints_layers and model.training and torch.is_grad_enabled()
        # FSDP needs each block to run to its end.
        stops_early = is_prompt and self.skip_prompt_output and not model.is_sharded
        cache_only = len(model.exit_gates) - 1 if stops_early else None
        return LayerPass(checkpoints, valid if self.leave_out_padding else None, cache_only)


PLAIN = Shortcuts(False, False, False, False)


def choose_shortcuts(model: PreTrainedModel, device: torch.device) -> Shortcuts:
    """The choice is kept on the model. Once that is sharded it stands, as a trial would start to reduce gradients."""
    if not model.is_sharded:
        model.training_shortcuts = _checked_shortcuts(model, device)
    return model.training_shortcuts


def _checked_shortcuts(model: PreTrainedModel, device: torch.device) -> Shortcuts:
    """All that give the outputs and gradients of the plain pass, on a small uneven batch and on every rank."""
    # A layer that caches more than keys and values may do so after them, and a short trial need not show it.
    is_simple = has_only_attention(model.config)
    wanted, was_training = Shortcuts(append_in_place=is_simple, skip_prompt_output=is_simple), model.training
    model.eval()
    try:
        with torch.enable_grad(), attention_that_runs_here(model.backbone), torch.random.fork_rng(devices=[]):
            expected = _trial(model, PLAIN)
            if _agrees(model, wanted, expected, device):
                return wanted
            chosen = PLAIN
            for name in (field.name for field in fields(Shortcuts) if getattr(wanted, field.name)):
                if (name == "cache" or chosen.cache) and _agrees(
                    model, more := replace(chosen, **{name: True}), expected, device
                ):
                    chosen = more
    finally:
        model.train(was_training)
    if not chosen.cache:
        logger.warning(
            "%s's cached pass does not give the gradients of a plain one here, so each latent step reads its whole "
            "row again. That is right, but several times slower",
            model.config.text_config.model_type,
        )
    return chosen


def _agrees(model: PreTrainedModel, shortcuts: Shortcuts, expected: list[Tensor], device: torch.device) -> bool:
    return not on_any_rank(not _agrees_here(model, shortcuts, expected), device)


def _agrees_here(model: PreTrainedModel, shortcuts: Shortcuts, expected: list[Tensor]) -> bool:
    try:
        found = _trial(model, shortcuts)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Whatever a family's code raises, the shortcut does not fit it.
        return False
    is_exact = model.backbone.dtype.itemsize >= 4 and not getattr(model.backbone, "is_quantized", False)
    tolerance = EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE
    return all((ours - plain).norm() <= tolerance * plain.norm() for ours, plain in zip(found, expected, strict=True))


def _trial(model: PreTrainedModel, shortcuts: Shortcuts) -> list[Tensor]:
    """The pieces of a training step: a prompt, single steps on one fork, and a padded text on another."""
    device, vocab_size = model.device, model.config.vocab_size
    prompt_mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]], device=device)
    text_mask = torch.tensor([[1, 0, 0], [1, 1, 1]], device=device)
    ids = (torch.arange(20, device=device).view(2, 10) * 7 + 11) % vocab_size
    embeds = model.embed(ids).detach().requires_grad_()
    prompt, first, second, text = embeds.split([5, 1, 1, 3], dim=1)
    stream = shortcuts.stream(model, reserved_positions=2)
    stream.feed(prompt, prompt_mask, shortcuts.plan(model, prompt_mask, is_prompt=True))
    fork = stream.fork()
    outputs = [fork.feed(step, plan=shortcuts.plan(model))[:, 0] for step in (first, second)]
    outputs.append(stream.feed(text, text_mask, shortcuts.plan(model, text_mask))[text_mask.bool()])
    output = torch.cat(outputs).float()
    weights = torch.arange(output.numel(), device=output.device).view_as(output).sin()
    (gradient,) = torch.autograd.grad((output * weights).sum(), embeds)
    # The prompt's gradient apart, since it alone passes through the cache.
    return [output.detach(), gradient[:, :5][prompt_mask.bool()].float(), gradient[:, 5:].float()]
