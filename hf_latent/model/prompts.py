"""Making the stock tokenizer calls give the ids of training, for users who know nothing of this library."""

import copy
import json
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from .configuration_latent import DEFAULT_CUE, LatentConfig

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# After a line break the answer needs no leading space, which a reply must not begin with.
CHAT_CUE = f"{DEFAULT_CUE}\n"
_QUESTION, _TRACE, _ANSWER = "Is 12 even?", "Halve it.", "Surely"
_USER = {"role": "user", "content": _QUESTION}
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


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def adopt_tokenizer(
    config: LatentConfig, generation: GenerationConfig, original: PreTrainedTokenizerBase, cue_is_open: bool = False
) -> Any:
    """A copy of the tokenizer that fits `config.prompt_format`. Fills in the cue's ids, the EOS and the pad id.

    With `cue_is_open`, nothing has been trained on the default cue yet, so a chat model may get its own.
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
        eos = _end_of_turn(tokenizer)
        if config.cue == DEFAULT_CUE or (config.cue is None and config.reasoning == "explicit"):
            _adopt_thinking_tags(config, tokenizer)
        config.generation_prompt_ids = _generation_prompt_ids(tokenizer)
    if cue_is_open and config.prompt_format == "chat" and config.cue == DEFAULT_CUE:
        config.cue, config.cue_ids = CHAT_CUE, None
    if config.cue_ids is None and config.cue is not None:
        config.cue_ids = encode(tokenizer, config.cue)
    elif config.cue is None and config.cue_ids:
        config.cue = tokenizer.decode(config.cue_ids)
    known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else []
    others = [token for token in known if token != eos]
    generation.eos_token_id = [eos, *others] if others else eos
    generation.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def _render(tokenizer: PreTrainedTokenizerBase, *messages: dict[str, str], **options: Any) -> str:
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


def _bare_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """A chat template under which one user message gives `tokenizer(question)`, special tokens included."""
    ids, bare = tokenizer(_QUESTION)["input_ids"], encode(tokenizer, _QUESTION)
    start = next((i for i in range(len(ids)) if ids[i : i + len(bare)] == bare), 0)
    prefix, suffix = (
        "".join(tokenizer.convert_ids_to_tokens(part)) for part in (ids[:start], ids[start + len(bare) :])
    )
    # SentencePiece marks the start of a text, but not always the text after a special token.
    for space in ("", " "):
        template = _BARE_TEMPLATE.replace("PREFIX", json.dumps(prefix + space)).replace("SUFFIX", json.dumps(suffix))
        if encode(tokenizer, _render(tokenizer, _USER, chat_template=template)) == ids:
            return template
    return "{{- raise_exception('This model takes a bare question: call tokenizer(question).') }}"


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int:
    after = _render(tokenizer, _USER, {"role": "assistant", "content": _ANSWER}).rpartition(_ANSWER)[2].strip()
    tokens = [token for token in encode(tokenizer, after) if token in tokenizer.added_tokens_decoder]
    return tokens[0] if tokens else tokenizer.eos_token_id


def _generation_prompt_ids(tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    """What the template writes to open a reply, if that begins with a token which marks a turn."""
    closed, opened = (encode(tokenizer, _render(tokenizer, _USER, add_generation_prompt=add)) for add in (False, True))
    added = opened[len(closed) :]
    return added if opened[: len(closed)] == closed and added and added[0] in tokenizer.added_tokens_decoder else None


def _adopt_thinking_tags(config: LatentConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """If the template is a thinking model's, take the opener and the cue from it."""
    prompt = _render(tokenizer, _USER, add_generation_prompt=True)
    turn = _render(tokenizer, _USER, {"role": "assistant", "content": _ANSWER, "reasoning_content": _TRACE})
    opens_itself = prompt.rstrip().endswith(THINK_OPEN)
    if _TRACE in turn and THINK_CLOSE in turn:
        before, _, after = turn.rpartition(_TRACE)
        opener, cue = before[before.rfind(THINK_OPEN) :], after.rpartition(_ANSWER)[0]
    elif opens_itself or THINK_CLOSE in str(tokenizer.chat_template):
        opener, cue = f"{THINK_OPEN}\n", f"\n{THINK_CLOSE}\n\n"
    else:
        return
    config.cue, config.cue_ids = cue, encode(tokenizer, cue)
    config.think_open_ids = [] if opens_itself else encode(tokenizer, opener)
    config.think_close_ids = encode(tokenizer, THINK_CLOSE)
