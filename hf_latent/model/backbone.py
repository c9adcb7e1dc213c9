"""What a backbone must be, checked by running it, with no code per family."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import CONFIG_MAPPING, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from .layers import Recorder, install_hooks, readout
from .thinking import Stream


def _refusal(config: PreTrainedConfig, reason: str) -> ValueError:
    return ValueError(
        f"{config.model_type} ({type(config).__name__}) cannot be a latent backbone: {reason}. "
        "Use a decoder-only causal LM with attention layers"
    )


def check_config(config: PreTrainedConfig) -> None:
    """The refusals that need no weights."""
    if config.model_type == "hf_latent":
        raise ValueError("this is already a latent model; load it with LatentForCausalLM.from_pretrained")
    if config.is_encoder_decoder:
        raise _refusal(config, "it is an encoder-decoder")
    if config.model_type not in CONFIG_MAPPING:
        raise _refusal(config, "its code is not part of Transformers, so a checkpoint could not rebuild it")
    if not any(isinstance(layer, CacheLayerMixin) for layer in DynamicCache(config=config).layers):
        raise _refusal(config, "it has no attention layers")


def has_only_attention(config: PreTrainedConfig) -> bool:
    """Whether every layer's past is plain keys and values, as exits need."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in DynamicCache(config=config).layers)


def decoder_layers(backbone: PreTrainedModel) -> nn.ModuleList:
    depth = backbone.config.get_text_config().num_hidden_layers
    for module in backbone.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise _refusal(backbone.config, f"it has no list of its {depth} decoder layers")


def hook_backbone(backbone: PreTrainedModel) -> None:
    """Hook every layer, and refuse a backbone on which latents would be wrong."""
    check_config(backbone.config)
    if backbone.get_output_embeddings() is None or not backbone.can_generate():
        raise _refusal(backbone.config, f"{type(backbone).__name__} has no language-model head")
    if not {"cache", "inputs_embeds"} <= set(inspect.signature(backbone.forward).parameters):
        raise _refusal(backbone.config, "it does not take embeddings and an attention cache")
    _keep_4bit_layout(backbone)
    install_hooks(decoder_layers(backbone))
    modes = {module: module.training for module in backbone.modules()}
    backbone.eval()
    try:
        with _attention_that_runs_here(backbone):
            fault = _probe(backbone)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _refusal(backbone.config, f"a trial pass failed with {error!r}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    if fault:
        raise _refusal(backbone.config, fault)


def _keep_4bit_layout(backbone: PreTrainedModel) -> None:
    """On a CPU with bf16 instructions, bitsandbytes repacks 4-bit weights at their first pass without gradients.

    The repacked form has no backward pass, and reading the state dict corrupts it.
    """
    for module in backbone.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise ValueError(
                    "bitsandbytes has repacked this 4-bit model for CPU inference, which cannot be undone exactly; "
                    "load it again, and call from_backbone before it runs"
                )
            module.support_avx512bf16_for_cpu = False


@contextmanager
def _attention_that_runs_here(backbone: PreTrainedModel) -> Iterator[None]:
    """A model is built on the CPU and moved later, and kernels such as FlashAttention run only on an accelerator."""
    config = backbone.config.get_text_config()
    chosen = config._attn_implementation
    if chosen not in ("eager", "sdpa") and input_device(backbone).type == "cpu":
        config._attn_implementation = "eager"
    try:
        yield
    finally:
        config._attn_implementation = chosen


@torch.no_grad()
def _probe(backbone: PreTrainedModel) -> str | None:
    """Compare a padded, cached continuation from embeddings with one plain pass over ids."""
    device = input_device(backbone)
    ids = torch.arange(3, 8, device=device)[None] % backbone.config.get_text_config().vocab_size
    expected = backbone(input_ids=ids[:, 1:], use_cache=False, return_dict=True).logits[:, -2:].float()
    embeds = backbone.get_input_embeddings()(ids)
    stream, recorder = Stream(backbone, DynamicCache(config=backbone.config)), Recorder()
    stream.feed(embeds[:, :3], torch.tensor([[0, 1, 1]], device=device))
    hidden = stream.feed(embeds[:, 3:], plan=recorder)
    if len(recorder.outputs) != len(decoder_layers(backbone)):
        return "it does not run each layer exactly once"
    if not hidden.shape == recorder.outputs[-1].shape == embeds[:, 3:].shape:
        return "its embeddings and hidden states differ in shape"
    error = (readout(backbone, recorder.outputs[-1]).float().to(expected.device) - expected).norm() / expected.norm()
    exact = backbone.dtype in (torch.float32, torch.float64) and not getattr(backbone, "is_quantized", False)
    if error > (5e-3 if exact else 0.3):
        return "continuing a left-padded prompt from its cache does not give the logits of a plain pass"
    return None


def input_device(backbone: PreTrainedModel) -> torch.device:
    """Where the embeddings are computed, also when they are offloaded."""
    embeddings = backbone.get_input_embeddings()
    device = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
    return embeddings.weight.device if device is None else torch.device(device)
