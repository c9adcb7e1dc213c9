"""Which fast paths a model's training pass takes. Each must first reproduce the reference pass, which takes none."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ...model import LatentForCausalLM
from ...model.backbone.attention import attention_of, attention_that_runs_here, stock_attention, using_attention
from ...model.backbone.decoder import IncrementalDecoder, UncachedDecoder
from ...model.backbone.layer_pass import LayerPass
from ...model.backbone.padding import Padding
from ...model.backbone.probe import tolerance
from ...model.backbone.structure import decoder_layers, has_only_attention
from ..runtime.sharding import on_any_rank
from ..setup.model import without_dropout
from .branching import AuxiliaryBranch, BranchingDecoder
from .cache import training_cache
from .compiled import FixedShapeDecoder, recorded_latent_step

# The relative error that rounding can explain, in fp32 and in less.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.25
# Some models, such as Pythia, magnify rounding beyond that. They may err by this many times what it does to them.
ROUNDING_MARGIN = 4
# A gradient under this share of the largest may be all rounding, as that of a key's bias is.
FAINT_SHARE = 0.02
# The entries of each weight's gradient that are kept to be compared.
SAMPLED_ENTRIES = 2**14


@dataclass(frozen=True)
class FastPathOptions:
    cache: bool = True  # Continue from cached states. Without it, every piece reads the whole sequence again.
    append_in_place: bool = True  # Latent steps write their keys and values into one buffer.
    join_branches: bool = True  # Two branches share a pass, under one mask.
    fixed_shapes: bool = True  # The latent step can be a pure function, for `torch_compile`.
    leave_out_padding: bool = True  # Linear layers and MLPs get only the real tokens.
    attend_by_row: bool = True  # So does attention, on a CPU.

    def decoder(
        self, model: LatentForCausalLM, steps: int = 0, length: int = 0, compiled_step: Any = None
    ) -> IncrementalDecoder:
        """For a batch with `steps` latents, whose branches have at most `length` positions."""
        if not self.cache:
            return UncachedDecoder(model.runner)
        cache = training_cache(model.config, steps, self.append_in_place)
        window = min(getattr(layer, "sliding_window", math.inf) for layer in DynamicCache(config=model.config).layers)
        takes_masks = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")
        # Every rank of a sharded model must make the same passes, whatever the length of its rows.
        if not (self.join_branches and takes_masks and (math.inf if model.is_sharded else length) <= window):
            return IncrementalDecoder(model.runner, cache)
        if compiled_step is None:
            return BranchingDecoder(model.runner, cache, window)
        return FixedShapeDecoder(model.runner, cache, window, compiled_step, steps)

    def layer_pass(
        self, model: LatentForCausalLM, valid: Tensor | None = None, padding: int | None = None
    ) -> LayerPass:
        """The options of one pass. Without the count of the `padding` in `valid` `[B, T]`, it syncs with the device."""
        checkpoint = model.checkpoints_layers and model.training and torch.is_grad_enabled()
        layer_pass = LayerPass(record=True, checkpoint=checkpoint)
        if valid is not None:
            count = int((valid == 0).sum()) if padding is None else padding
            layer_pass.padding = Padding(valid, count, self.leave_out_padding, self.attend_by_row and valid.is_cpu)
        return layer_pass


NO_FAST_PATHS = FastPathOptions(*[False] * len(fields(FastPathOptions)))
# The fast path that each one builds on.
REQUIRES = {"append_in_place": "cache", "join_branches": "append_in_place", "fixed_shapes": "join_branches"}
REQUIRES |= {"leave_out_padding": "cache", "attend_by_row": "cache"}


_chosen: WeakKeyDictionary[LatentForCausalLM, FastPathOptions] = WeakKeyDictionary()


def choose_fast_paths(model: LatentForCausalLM, device: torch.device) -> FastPathOptions:
    """Once a model is sharded its earlier choice stands, as a trial would start to reduce gradients."""
    if not model.is_sharded:
        _chosen[model] = _checked_fast_paths(model, device)
    return _chosen[model]


def _checked_fast_paths(model: LatentForCausalLM, device: torch.device) -> FastPathOptions:
    """All that give the outputs and gradients of the reference pass, on a small uneven batch and on every rank."""
    # A layer that caches more than keys and values may do so after them, and a short trial need not show it.
    is_simple = has_only_attention(model.config)
    # Older families may mask or bias by a key's index in the cache, which a branch does not share with its position.
    joins = is_simple and model.backbone._supports_attention_backend
    wanted = FastPathOptions(append_in_place=is_simple, join_branches=joins, fixed_shapes=joins)
    if not is_simple and model.device.type != device.type:
        # It is sharded on its way to the device, whose kernels for one recurrent step may have no backward pass.
        return NO_FAST_PATHS
    with (
        torch.enable_grad(),
        without_dropout(model),
        training_attention(model),
        attention_that_runs_here(model.backbone),
        torch.random.fork_rng(devices=[]),
    ):
        expected = Reference(model)
        if _agrees(model, wanted, expected, device):
            return wanted
        chosen = NO_FAST_PATHS
        for name in (field.name for field in fields(FastPathOptions) if getattr(wanted, field.name)):
            more = replace(chosen, **{name: True})
            if (name == "cache" or getattr(chosen, REQUIRES[name])) and _agrees(model, more, expected, device):
                chosen = more
    return chosen


class Reference:
    """The outputs and gradients of the pass that takes no fast path."""

    def __init__(self, model: LatentForCausalLM) -> None:
        self.model, self.values = model, _trial(model, NO_FAST_PATHS)
        self.sizes = torch.stack([value.norm() for value in self.values])
        if len(of_weights := self.sizes[3:]):
            of_weights.clamp_(min=FAINT_SHARE * float(of_weights.max()))

    def matches(self, found: list[Tensor]) -> bool:
        errors = self._errors(found)
        is_close = errors <= self.sizes * tolerance(self.model.backbone, EXACT_TOLERANCE, ROUNDED_TOLERANCE)
        return bool(is_close.all() or (is_close | (errors <= self._rounding_allowance)).all())

    def _errors(self, found: list[Tensor]) -> Tensor:
        return torch.stack([(ours - value).norm() for ours, value in zip(found, self.values, strict=True)])

    @cached_property
    def _rounding_allowance(self) -> Tensor:
        """It costs another trial, which most models do not need."""
        rounding = self._errors(_trial(self.model, NO_FAST_PATHS, jitter=2 * torch.finfo(torch.float32).eps))
        return (ROUNDING_MARGIN * rounding).minimum(ROUNDED_TOLERANCE * self.sizes)


def _agrees(model: LatentForCausalLM, fast_paths: FastPathOptions, expected: Reference, device: torch.device) -> bool:
    return not on_any_rank(not _agrees_here(model, fast_paths, expected), device)


def _agrees_here(model: LatentForCausalLM, fast_paths: FastPathOptions, expected: Reference) -> bool:
    try:
        found = _trial(model, fast_paths)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Whatever a family's code raises, the fast path does not fit it.
        return False
    return expected.matches(found)


def _trained_kinds(model: LatentForCausalLM) -> list[list[Tensor]]:
    """Each kind of weight that the layers train, from the first and the last layer that has it."""
    kinds: dict[str, list[Tensor]] = {}
    for layer in decoder_layers(model.backbone):
        for name, weight in layer.named_parameters():
            if weight.requires_grad:
                kinds[name] = [*kinds.get(name, [])[:1], weight]
    return list(kinds.values())


def _trial(model: LatentForCausalLM, fast_paths: FastPathOptions, jitter: float = 0.0) -> list[Tensor]:
    """The pieces of a training step: a prompt, steps and a token on one branch, and a padded text on another.

    `jitter` moves each input up or down by that share of it.
    Returns the outputs, two parts of the inputs' gradient, and then that of each kind of trained weight.
    """
    device, vocab_size = model.device, model.config.vocab_size
    prompt_mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]], device=device)
    ids = (torch.arange(24, device=device).view(2, 12) * 7 + 11) % vocab_size
    embeds = model.embed(ids).detach()
    signs = torch.arange(embeds.numel(), device=embeds.device).view_as(embeds).sin().sign()
    embeds = (embeds * (1 + jitter * signs)).to(embeds.dtype).requires_grad_()
    prompt, start, first, second, last, text = embeds.split([5, 1, 1, 1, 1, 3], dim=1)
    branch = AuxiliaryBranch(text, torch.tensor([[1, 0, 0], [1, 1, 1]], device=device), fork_at=5)
    decoder = fast_paths.decoder(model, 2, 12, recorded_latent_step if fast_paths.fixed_shapes else None)
    if isinstance(decoder, BranchingDecoder):
        decoder.auxiliary, valid = branch, nn.functional.pad(prompt_mask, (0, 1), value=1)
        decoder.feed(
            torch.cat([prompt, start], dim=1),
            valid,
            fast_paths.layer_pass(model, torch.cat([valid, branch.valid], dim=1)),
        )
    else:
        decoder.feed(prompt, prompt_mask, fast_paths.layer_pass(model, prompt_mask))
        branch.run_alone(decoder.fork(), fast_paths.layer_pass(model, branch.valid))
        decoder.feed(start, layer_pass=fast_paths.layer_pass(model))
    outputs = [
        decoder.feed_latent(nn.Identity(), step, fast_paths.layer_pass(model))[1][:, 0] for step in (first, second)
    ]
    output = torch.cat([*outputs, decoder.feed(last)[:, 0], branch.final[branch.valid.bool()]]).float()
    weights = torch.arange(output.numel(), device=output.device).view_as(output).sin()
    kinds = _trained_kinds(model)
    inputs = [embeds, *(weight for kind in kinds for weight in kind)]
    gradient, *others = torch.autograd.grad((output * weights).sum(), inputs, materialize_grads=True)
    samples = (other.flatten()[:: 1 + other.numel() // SAMPLED_ENTRIES] for other in others)
    trained = [torch.cat([next(samples) for _ in kind]).float() for kind in kinds]
    # The prompt's gradient apart, since it alone passes through the cache.
    return [output.detach(), gradient[:, :5][prompt_mask.bool()].float(), gradient[:, 5:].float(), *trained]


def training_attention(model: LatentForCausalLM) -> AbstractContextManager[None]:
    """SDPA in place of FlashAttention, which takes no branches and syncs with the device at each padded layer."""
    is_replaced = "flash" in attention_of(model.backbone) and stock_attention(model.backbone) == "sdpa"
    return using_attention(model.backbone, "sdpa" if is_replaced else None)
