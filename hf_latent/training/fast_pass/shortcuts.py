"""Which shortcuts a model's training pass takes. None is taken on trust: each must reproduce the plain pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from ...model.backbone import has_only_attention
from ...model.backbone_check import attention_that_runs_here
from ...model.backbone_stream import Stream, UncachedStream
from ..sharding import on_any_rank
from .branching import BranchingStream, Side
from .cache import training_cache
from .compiled import FixedShapeStream, latent_step
from .layer_pass import LayerPass
from .padding import Padding

# The relative error that rounding can explain, in fp32 and in less.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.25


@dataclass(frozen=True)
class Shortcuts:
    cache: bool = True  # Continue from cached states. Without it, every piece reads the whole sequence again.
    append_in_place: bool = True  # Latent steps write their keys and values into one buffer.
    join_branches: bool = True  # Two branches share a pass, under one mask.
    fixed_shapes: bool = True  # The latent step can be a pure function, for `torch_compile`.
    leave_out_padding: bool = True  # Linear layers and MLPs get only the real tokens.
    attend_by_row: bool = True  # So does attention, on a CPU.

    def stream(self, model: PreTrainedModel, steps: int = 0, length: int = 0, compiled_step: Any = None) -> Stream:
        """For a batch with `steps` latents, whose branches have at most `length` positions."""
        if not self.cache:
            return UncachedStream(model.backbone)
        cache = training_cache(model.config, steps, self.append_in_place)
        window = min(getattr(layer, "sliding_window", math.inf) for layer in DynamicCache(config=model.config).layers)
        takes_masks = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")
        # Every rank of a sharded model must make the same passes, whatever the length of its rows.
        if not (self.join_branches and takes_masks and (math.inf if model.is_sharded else length) <= window):
            return Stream(model.backbone, cache)
        if compiled_step is None:
            return BranchingStream(model.backbone, cache, window)
        return FixedShapeStream(model.backbone, cache, window, compiled_step, steps)

    def plan(self, model: PreTrainedModel, valid: Tensor | None = None, padding: int | None = None) -> LayerPass:
        """The plan for one pass. Without the count of the `padding` in `valid` `[B, T]`, it waits for the device."""
        checkpoints = model.checkpoints_layers and model.training and torch.is_grad_enabled()
        if valid is None:
            return LayerPass(checkpoints)
        padding = int((valid == 0).sum()) if padding is None else padding
        return LayerPass(
            checkpoints, Padding(valid, padding, self.leave_out_padding, self.attend_by_row and valid.is_cpu)
        )


PLAIN = Shortcuts(*[False] * len(fields(Shortcuts)))
# The shortcut that each one builds on.
RESTS_ON = {"append_in_place": "cache", "join_branches": "append_in_place", "fixed_shapes": "join_branches"}
RESTS_ON |= {"leave_out_padding": "cache", "attend_by_row": "cache"}


def choose_shortcuts(model: PreTrainedModel, device: torch.device) -> Shortcuts:
    """The choice is kept on the model. Once that is sharded it stands, as a trial would start to reduce gradients."""
    if not model.is_sharded:
        model.training_shortcuts = _checked_shortcuts(model, device)
    return model.training_shortcuts


def _checked_shortcuts(model: PreTrainedModel, device: torch.device) -> Shortcuts:
    """All that give the outputs and gradients of the plain pass, on a small uneven batch and on every rank."""
    # A layer that caches more than keys and values may do so after them, and a short trial need not show it.
    is_simple = has_only_attention(model.config)
    # Older families may mask or bias by a key's place in the cache, which a branch does not share with its position.
    joins = is_simple and model.backbone._supports_attention_backend
    wanted, was_training = Shortcuts(append_in_place=is_simple, join_branches=joins, fixed_shapes=joins), model.training
    model.eval()
    try:
        with (
            torch.enable_grad(),
            training_attention(model),
            attention_that_runs_here(model.backbone),
            torch.random.fork_rng(devices=[]),
        ):
            expected = _trial(model, PLAIN)
            if _agrees(model, wanted, expected, device):
                return wanted
            chosen = PLAIN
            for name in (field.name for field in fields(Shortcuts) if getattr(wanted, field.name)):
                if (name == "cache" or getattr(chosen, RESTS_ON[name])) and _agrees(
                    model, more := replace(chosen, **{name: True}), expected, device
                ):
                    chosen = more
    finally:
        model.train(was_training)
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
    """The pieces of a training step: a prompt, steps and a token on one branch, and a padded text on another."""
    device, vocab_size = model.device, model.config.vocab_size
    prompt_mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]], device=device)
    ids = (torch.arange(24, device=device).view(2, 12) * 7 + 11) % vocab_size
    embeds = model.embed(ids).detach().requires_grad_()
    prompt, start, first, second, last, text = embeds.split([5, 1, 1, 1, 1, 3], dim=1)
    side = Side(text, torch.tensor([[1, 0, 0], [1, 1, 1]], device=device), fork_at=5)
    stream = shortcuts.stream(model, 2, 12, latent_step if shortcuts.fixed_shapes else None)
    if isinstance(stream, BranchingStream):
        stream.side, valid = side, nn.functional.pad(prompt_mask, (0, 1), value=1)
        stream.feed(
            torch.cat([prompt, start], dim=1), valid, shortcuts.plan(model, torch.cat([valid, side.valid], dim=1))
        )
    else:
        stream.feed(prompt, prompt_mask, shortcuts.plan(model, prompt_mask))
        side.run_alone(stream.fork(), shortcuts.plan(model, side.valid))
        stream.feed(start, plan=shortcuts.plan(model))
    outputs = [stream.feed_latent(nn.Identity(), step, shortcuts.plan(model))[1][:, 0] for step in (first, second)]
    output = torch.cat([*outputs, stream.feed(last)[:, 0], side.final[side.valid.bool()]]).float()
    weights = torch.arange(output.numel(), device=output.device).view_as(output).sin()
    (gradient,) = torch.autograd.grad((output * weights).sum(), embeds)
    # The prompt's gradient apart, since it alone passes through the cache.
    return [output.detach(), gradient[:, :5][prompt_mask.bool()].float(), gradient[:, 5:].float()]


@contextmanager
def training_attention(model: PreTrainedModel) -> Iterator[None]:
    """SDPA in place of FlashAttention, which takes no branches and waits for the device at each padded layer."""
    config = model.backbone.config.get_text_config()
    chosen = config._attn_implementation
    if "flash" in chosen and model.backbone._supports_sdpa and not getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "sdpa"
    try:
        yield
    finally:
        config._attn_implementation = chosen
