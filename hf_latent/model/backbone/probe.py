"""What a backbone must be, checked by running it."""

import inspect

import torch
from transformers import CONFIG_MAPPING, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from .attention import attention_that_runs_here
from .decoder import IncrementalDecoder
from .layer_pass import LayerPass
from .runner import BackboneRunner
from .structure import backbone_class, input_device, refusal

TF32_FACTOR = 10


def check_config(config: PreTrainedConfig) -> None:
    """The refusals that need no weights."""
    if config.model_type == "hf_latent":
        raise ValueError("this is already a latent model; load it with LatentForCausalLM.from_pretrained")
    if config.is_encoder_decoder:
        raise refusal(config, "it is an encoder-decoder")
    if config.model_type not in CONFIG_MAPPING:
        raise refusal(config, "its code is not part of Transformers, so a checkpoint could not rebuild it")
    backbone_class(config)
    if not any(isinstance(layer, CacheLayerMixin) for layer in DynamicCache(config=config).layers):
        raise refusal(config, "it has no attention layers")


def checked_runner(backbone: PreTrainedModel) -> BackboneRunner:
    """A runner for `backbone`. One on which latents would be wrong is refused."""
    check_config(backbone.config)
    if backbone.get_output_embeddings() is None or not backbone.can_generate():
        raise refusal(backbone.config, f"{type(backbone).__name__} has no language-model head")
    if not {"cache", "inputs_embeds"} <= set(inspect.signature(backbone.forward).parameters):
        raise refusal(backbone.config, "it does not take embeddings and an attention cache")
    _keep_4bit_layout(backbone)
    runner = BackboneRunner(backbone)
    modes = {module: module.training for module in backbone.modules()}
    backbone.eval()
    try:
        with attention_that_runs_here(backbone):
            fault = _probe(runner)
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise refusal(backbone.config, f"a trial pass failed with {error!r}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    if fault:
        raise refusal(backbone.config, fault)
    return runner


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


def tolerance(backbone: PreTrainedModel, exact: float, rounded: float) -> float:
    """The error that a trial allows: `exact` in fp32, `rounded` in fewer bits, and between the two under TF32."""
    if backbone.dtype.itemsize < 4 or getattr(backbone, "is_quantized", False):
        return rounded
    # A GPU's convolutions take TF32 unasked.
    precisions = {backend.matmul.fp32_precision for backend in (torch.backends.cuda, torch.backends.mkldnn)}
    return exact if input_device(backbone).type == "cpu" and precisions <= {"none", "ieee"} else TF32_FACTOR * exact


@torch.no_grad()
def _probe(runner: BackboneRunner) -> str | None:
    """Compare a padded, cached continuation from embeddings with one uncached pass over ids."""
    backbone, device = runner.backbone, input_device(runner.backbone)
    ids = torch.arange(3, 8, device=device)[None] % backbone.config.get_text_config().vocab_size
    expected = backbone(input_ids=ids[:, 1:], use_cache=False, return_dict=True).logits[:, -2:].float()
    embeds = runner.embed(ids)
    decoder, recorded = IncrementalDecoder(runner, DynamicCache(config=backbone.config)), LayerPass(record=True)
    decoder.feed(embeds[:, :3], torch.tensor([[0, 1, 1]], device=device))
    hidden = decoder.feed(embeds[:, 3:], layer_pass=recorded)
    if len(recorded.hidden_states) != runner.depth + 1:
        return "it does not run each layer exactly once"
    if not hidden.shape == recorded.output.shape == backbone.get_input_embeddings()(ids[:, 3:]).shape:
        return "its embeddings and hidden states differ in shape"
    # A latent is no token's embedding, and some families map embeddings back to ids.
    decoder.feed(hidden[:, -1:].to(embeds))
    error = (runner.readout(recorded.output).float().to(expected.device) - expected).norm() / expected.norm()
    if error > tolerance(backbone, exact=5e-3, rounded=0.3):
        return "continuing a left-padded prompt from its cache does not give the logits of a plain pass"
    return None
