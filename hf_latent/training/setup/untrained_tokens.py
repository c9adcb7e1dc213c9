"""A base model's chat tokens that pretraining never saw. Their rows in the head are alike, so LoRA cannot pick one."""

import copy
import logging
from typing import Any, cast

import torch

from ...model import LatentForCausalLM
from ...model.text.tokenizer import eos_ids

logger = logging.getLogger(__name__)

# A row counts as untrained if another lies within this share of a typical row's length.
ALIKE = 0.05
CHUNK_ROWS = 8192


def with_untrained_tokens(model: LatentForCausalLM, peft_config: Any) -> Any:
    """`peft_config`, or a copy that also trains the rows of the untrained tokens which the model must write."""
    if getattr(peft_config, "trainable_token_indices", True) or peft_config.modules_to_save:
        return peft_config
    if model.config.adapter_config is not None:
        indices = model.config.adapter_config.get("trainable_token_indices")
    elif tokens := _untrained(model):
        head = model.get_output_embeddings()
        name = next(name for name, module in model.backbone.named_modules() if module is head)
        indices = tokens if head.weight is model.get_input_embeddings().weight else {name: tokens}
        logger.warning(
            "the base never learnt %s, so LoRA also trains their rows", model.tokenizer.convert_ids_to_tokens(tokens)
        )
    else:
        return peft_config
    peft_config = copy.deepcopy(peft_config)
    peft_config.trainable_token_indices = indices
    return peft_config


@torch.no_grad()
def _untrained(model: LatentForCausalLM) -> list[int]:
    config, rows = model.config, cast(torch.Tensor, model.get_output_embeddings().weight)
    ending = eos_ids(model.generation_config)[0]
    written = {ending, *(config.think_open_ids or ()), *(config.cue_ids or ())}
    tokens = sorted(written & model.tokenizer.added_tokens_decoder.keys())
    if config.prompt_format != "chat" or not tokens or not rows.is_floating_point():
        return []
    distances = torch.cat([torch.cdist(rows[tokens].float(), part.float()) for part in rows.split(CHUNK_ROWS)], dim=1)
    nearest_other = distances.topk(2, largest=False).values[:, 1]
    is_untrained = nearest_other < ALIKE * rows.norm(dim=1).float().median()
    return [token for token, flag in zip(tokens, is_untrained.tolist(), strict=True) if flag]


def drop_trainable_tokens(model: LatentForCausalLM) -> None:
    """For resuming a run that was started without them."""
    for parent in list(model.backbone.modules()):
        for name, child in list(parent.named_children()):
            if "token_adapter" in child._modules:
                setattr(parent, name, child.original_module)
    del model.config.adapter_config["trainable_token_indices"]  # type: ignore[union-attr]
