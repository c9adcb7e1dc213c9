"""A training pass takes a fast path only if a trial on this model gives the plain pass's values and gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import DynamicCache

from ...model import LatentForCausalLM
from ...model.backbone.attention import attention_that_runs_here, in_place_of_flash, using_attention
from ...model.backbone.caches import fork_layer
from ...model.backbone.decoder import IncrementalDecoder, UncachedDecoder
from ...model.backbone.layer_pass import LayerPass
from ...model.backbone.padding import Padding
from ...model.backbone.probe import tolerance
from ...model.backbone.structure import decoder_layers, has_only_attention
from .dropout import without_dropout

# The relative error that rounding can explain, in fp32 and in less, where a trial catches only gross faults.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.25
# Some models, such as Pythia, magnify rounding beyond that. They may err by this many times what it does to them.
ROUNDING_MARGIN = 4
# A gradient under this share of the largest may be all rounding, as that of a key's bias is.
FAINT_SHARE = 0.02
# The entries of each weight's gradient that are kept to be compared.
SAMPLED_ENTRIES = 2**14
# The positions of a row in a trial.
TRIAL_LENGTH = 8
# Once a model is sharded its earlier results stand, as a trial would start to reduce gradients.
_results: WeakKeyDictionary[LatentForCausalLM, dict[str, bool]] = WeakKeyDictionary()


class _TrainingCache(DynamicCache):
    """A recurrent layer overwrites its state in place, after autograd has saved it. Here it overwrites a copy."""

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        self.layers[layer_idx] = fork_layer(self.layers[layer_idx])
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)


def cached_decoder(model: LatentForCausalLM) -> IncrementalDecoder:
    return IncrementalDecoder(model.runner, _TrainingCache(config=model.config))


def can_cache(model: LatentForCausalLM, device: torch.device) -> bool:
    """Whether a pass on `device` may continue from `cached_decoder`'s states."""
    if not model.is_sharded:
        # One that is sharded on its way there may meet kernels for one recurrent step that have no backward pass.
        can_try = has_only_attention(model.config) or model.device.type == device.type
        _results.setdefault(model, {})["cache"] = can_try and agrees(model, cached_decoder(model))
    return _results[model]["cache"]


def can_leave_out_padding(model: LatentForCausalLM) -> bool:
    """Whether linear layers and MLPs may get only the real tokens."""
    if not model.is_sharded:
        _results.setdefault(model, {})["padding"] = agrees(model, UncachedDecoder(model.runner), packs=True)
    return _results[model]["padding"]


def agrees(model: LatentForCausalLM, decoder: IncrementalDecoder, packs: bool = False) -> bool:
    """Whether a new `decoder` gives what the plain pass does, on a small uneven batch and on every rank."""
    with (
        torch.enable_grad(),
        without_dropout(model),
        using_attention(model.backbone, in_place_of_flash(model.backbone)),
        attention_that_runs_here(model.backbone),
        torch.random.fork_rng(devices=[]),
    ):
        return all(gather_object([_agrees_here(model, partial(_trial, model, decoder, packs))]))


def _agrees_here(model: LatentForCausalLM, fast_trial: Callable[[], list[Tensor]]) -> bool:
    def errors_of(found: list[Tensor]) -> Tensor:
        return torch.stack([(ours - value).norm() for ours, value in zip(found, expected, strict=True)])

    expected = _trial(model, UncachedDecoder(model.runner))
    try:
        errors = errors_of(fast_trial())
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Whatever a family's code raises, the fast path does not fit it.
        return False
    sizes = torch.stack([value.norm() for value in expected])
    if len(of_weights := sizes[3:]):
        of_weights.clamp_(min=FAINT_SHARE * float(of_weights.max()))
    if (is_close := errors <= sizes * tolerance(model.backbone, EXACT_TOLERANCE, ROUNDED_TOLERANCE)).all():
        return True
    rounding = errors_of(_trial(model, UncachedDecoder(model.runner), jitter=2 * torch.finfo(torch.float32).eps))
    return bool((is_close | (errors <= (ROUNDING_MARGIN * rounding).minimum(ROUNDED_TOLERANCE * sizes))).all())


def _trained_kinds(model: LatentForCausalLM) -> list[list[Tensor]]:
    """Each kind of weight that the layers train, from the first and the last layer that has it."""
    kinds: dict[str, list[Tensor]] = {}
    for layer in decoder_layers(model.backbone):
        for name, weight in layer.named_parameters():
            if weight.requires_grad:
                kinds[name] = [*kinds.get(name, [])[:1], weight]
    return list(kinds.values())


def _trial(
    model: LatentForCausalLM, decoder: IncrementalDecoder, packs: bool = False, jitter: float = 0.0
) -> list[Tensor]:
    """A padded prompt, and then a text on one fork and steps on another. `jitter` moves each input by that share.

    Returns the outputs, two parts of the inputs' gradient, and then that of each kind of trained weight.
    """
    prompt_mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]], device=model.device)
    ids = (torch.arange(22, device=model.device).view(2, 11) * 7 + 11) % model.config.vocab_size
    embeds = model.embed(ids).detach()
    signs = torch.arange(embeds.numel(), device=embeds.device).view_as(embeds).sin().sign()
    embeds = (embeds * (1 + jitter * signs)).to(embeds.dtype).requires_grad_()
    prompt, first, second, last, text = embeds.split([5, 1, 1, 1, 3], dim=1)
    hidden = decoder.feed(prompt, prompt_mask, LayerPass(padding=Padding(prompt_mask, 3) if packs else None))
    outputs = [hidden[:, -2:], decoder.fork().feed(text)]
    outputs += [decoder.feed_latent(nn.Identity(), step)[1] for step in (first, second)]
    output = torch.cat([*outputs, decoder.feed(last)], dim=1).float()
    weights = torch.arange(output.numel(), device=output.device).view_as(output).sin()
    kinds = _trained_kinds(model)
    inputs = [embeds, *(weight for kind in kinds for weight in kind)]
    gradient, *others = torch.autograd.grad((output * weights).sum(), inputs, materialize_grads=True)
    samples = (other.flatten()[:: 1 + other.numel() // SAMPLED_ENTRIES] for other in others)
    trained = [torch.cat([next(samples) for _ in kind]).float() for kind in kinds]
    # The prompt's gradient apart, since it alone passes through the cache.
    return [output.detach(), gradient[:, :5][prompt_mask.bool()].float(), gradient[:, 5:].float(), *trained]
