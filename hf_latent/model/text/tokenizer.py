"""Making the stock tokenizer calls give the ids of training, for users who know nothing of this library."""

import copy
import json
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..configuration_latent import DEFAULT_CUE, LatentConfig
from .chat_format import (
    QUESTION,
    USER,
    encode,
    end_of_turn,
    fix_the_date,
    generation_prompt_ids,
    render,
    reply_format,
    response_template,
    turn_thinking_on,
)

# After a line break the answer needs no leading space, which a reply must not begin with.
CHAT_CUE = f"{DEFAULT_CUE}\n"
BARE_MARK = "{#- Bare questions, as in training. -#}"
_BARE_TEMPLATE = BARE_MARK + (
    # Transformers marks the message that it is asked to continue with this text.
    "{%- if 'CONTINUE_FINAL_MESSAGE_TAG' in messages[-1] | string %}{{- raise_exception('This model cannot continue "
    "a prefilled reply. End the chat with a user message.') }}{%- endif %}"
    "{{- PREFIX }}{%- for message in messages %}{%- if not loop.first %}{{- '\\n\\n' }}{%- endif %}"
    "{%- if message['content'] is string %}{{- message['content'] }}"
    "{%- else %}{%- for part in message['content'] %}{{- part['text'] }}{%- endfor %}{%- endif %}"
    "{%- endfor %}{{- SUFFIX }}"
)


def eos_ids(generation: GenerationConfig) -> list[int]:
    """The EOS ids, which a config may hold as one number or several. Training teaches the first."""
    return [] if generation.eos_token_id is None else torch.as_tensor(generation.eos_token_id).view(-1).tolist()


def adopt_tokenizer(
    config: LatentConfig, generation: GenerationConfig, original: PreTrainedTokenizerBase, cue_is_default: bool = False
) -> Any:
    """A copy of the tokenizer that fits `config.prompt_format`. Fills in the cue's ids, the EOS and the pad id.

    With `cue_is_default`, nothing has been trained on the default cue yet, so a chat model may get its own.
    """
    if original.eos_token_id is None:
        raise ValueError("the tokenizer has no EOS token, so an answer could not end; set tokenizer.eos_token")
    tokenizer = copy.deepcopy(original)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= config.get_text_config().vocab_size:
        tokenizer.pad_token = tokenizer.eos_token
    eos = tokenizer.eos_token_id
    if config.prompt_format == "text" or not tokenizer.chat_template:
        tokenizer.chat_template = _bare_template(tokenizer)
    elif config.prompt_format == "chat":
        fix_the_date(tokenizer)
        eos = end_of_turn(tokenizer)
        if config.cue in (DEFAULT_CUE, CHAT_CUE) or (config.cue is None and config.reasoning == "explicit"):
            _adopt_reply_format(config, tokenizer, cue_is_default or config.cue is None)
        if config.think_close_ids:
            turn_thinking_on(tokenizer)
        config.generation_prompt_ids = generation_prompt_ids(tokenizer)
    if cue_is_default and config.prompt_format == "chat" and config.cue == DEFAULT_CUE:
        config.cue, config.cue_ids = CHAT_CUE, None
    if config.cue_ids is None and config.cue is not None:
        config.cue_ids = encode(tokenizer, config.cue)
    elif config.cue is None and config.cue_ids:
        config.cue = tokenizer.decode(config.cue_ids)
    known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else []
    others = [token for token in known if token != eos and token not in (config.cue_ids or ())]
    generation.eos_token_id = [eos, *others] if others else eos
    generation.pad_token_id = tokenizer.pad_token_id
    if config.think_close_ids and config.prompt_format == "chat" and not tokenizer.response_template:
        # A server would otherwise choose its parser by the model's type, which is ours.
        tokenizer.response_template = response_template(tokenizer, [eos, *others])
    return tokenizer


def _bare_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """A chat template under which one user message gives `tokenizer(question)`, special tokens included."""
    ids, bare = tokenizer(QUESTION)["input_ids"], encode(tokenizer, QUESTION)
    start = next((i for i in range(len(ids)) if ids[i : i + len(bare)] == bare), 0)
    prefix, suffix = (
        "".join(tokenizer.convert_ids_to_tokens(part)) for part in (ids[:start], ids[start + len(bare) :])
    )
    # SentencePiece marks the start of a text, but not always the text after a special token.
    for space in ("", " "):
        template = _BARE_TEMPLATE.replace("PREFIX", json.dumps(prefix + space)).replace("SUFFIX", json.dumps(suffix))
        if encode(tokenizer, render(tokenizer, USER, chat_template=template)) == ids:
            return template
    return "{{- raise_exception('This model takes a bare question: call tokenizer(question).') }}"


def _adopt_reply_format(config: LatentConfig, tokenizer: PreTrainedTokenizerBase, is_untrained: bool) -> None:
    """Take the opener and the cue from the template. A trained cue is given up only for `<think>`."""
    if not is_untrained and "think>" not in str(tokenizer.chat_template):
        return
    opener, closer, thinks = reply_format(tokenizer)
    if closer:
        config.cue, config.cue_ids = closer, encode(tokenizer, closer)
        config.think_open_ids, config.think_close_ids = encode(tokenizer, opener), encode(tokenizer, closer.strip())
    elif thinks:
        raise ValueError("the chat template writes nothing between reasoning and answer; set a cue of your own")
