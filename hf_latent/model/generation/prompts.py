"""What `generate` and `score` both demand of their prompts, and the layout of the reply to them."""

from dataclasses import replace

from torch import Tensor

from ..configuration_latent import LatentConfig
from ..latents.layout import ReplyLayout
from ..latents.options import ReasoningOptions


def check_left_padding(ids: Tensor | None, mask: Tensor | None, pad_id: int | None = None) -> None:
    """Without a mask, a batch in which a row ends with `pad_id` is taken to be padded on the right."""
    if mask is not None and mask.ndim == 2 and bool((mask[:, 1:] < mask[:, :-1]).any() or not mask[:, -1:].all()):
        raise ValueError("a prompt is empty or padded on the right; set tokenizer.padding_side = 'left'")
    if mask is None and ids is not None and len(ids) > 1 and pad_id is not None and bool((ids[:, -1] == pad_id).any()):
        raise ValueError("a prompt seems padded on the right; pad on the left, and pass attention_mask")


def check_cue(config: LatentConfig, options: ReasoningOptions) -> None:
    if options.reasoning in ("latent", "auto") and config.cue and config.cue_ids is None:
        raise ValueError("config.cue_ids is not set; pass a tokenizer to from_backbone, or train the model first")


def check_positions(config: LatentConfig, needed: int, parts: str, remedy: str) -> None:
    if (limit := config.position_limit) is not None and needed > limit:
        raise ValueError(f"{parts} need {needed} positions, but this model's position limit is {limit}; {remedy}")


def plan_reply(
    config: LatentConfig, options: ReasoningOptions, ids: Tensor | None
) -> tuple[ReasoningOptions, ReplyLayout]:
    """The options and layout that follow the prompts `ids` `[B, P]`. After a closed think block, they are explicit."""
    if ids is None or ids.ndim != 2:
        return options, config.reply_layout(options.reasoning, options.num_latent_steps)
    if options.reasoning != "explicit" and thinking_is_closed(config, ids):
        options = replace(options, reasoning="explicit")
    if options.reasoning != "explicit" and (config.num_latent_steps or config.cue):
        _check_reply_is_empty(config, ids)
    layout = config.reply_layout(options.reasoning, options.num_latent_steps)
    if layout.opener and all(_ends_with(row, list(layout.opener), slack=0) for row in ids.tolist()):
        layout = replace(layout, opener=())
    return options, layout


def _ends_with(row: list[int], tag: list[int], slack: int = 2) -> bool:
    """Whether `tag` ends the row, but for a few tokens of whitespace."""
    return any(row[: len(row) - skip][-len(tag) :] == tag for skip in range(slack + 1))


def thinking_is_closed(config: LatentConfig, ids: Tensor) -> bool:
    if not config.think_close_ids:
        return False
    closed = {_ends_with(row, config.think_close_ids) for row in ids.tolist()}
    if len(closed) > 1:
        raise ValueError("some prompts close their think block and some do not; generate the two kinds separately")
    return closed.pop()


def _check_reply_is_empty(config: LatentConfig, ids: Tensor) -> None:
    """After a prefilled reply, the latents and the cue would start the answer a second time."""
    opening = config.generation_prompt_ids or []
    for row in ids.tolist() if opening else ():
        endings = (opening, opening + (config.think_open_ids or []))
        if opening[0] in row and not any(_ends_with(row, ending, slack=0) for ending in endings):
            raise ValueError(
                "a chat does not end where the reply begins, so latents cannot follow it; end it with a user message "
                "and add_generation_prompt=True, or continue a prefilled reply with reasoning='explicit'"
            )
