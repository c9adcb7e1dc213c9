"""Learning from a chat template how a reply is written: its opener, the text between reasoning and answer, its end.

A sample turn is rendered through the template. One that cannot be followed is refused.
"""

import json
import re
from datetime import datetime
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

QUESTION, TRACE, ANSWER = "Is 12 even?", "Halve it.", "Surely"
USER = {"role": "user", "content": QUESTION}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The opener and closer of templates that know these tags but leave the reasoning out of a finished turn.
KNOWN_TAGS = (("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "\n<channel|>"))
THINKING_ON = "{%- set enable_thinking = enable_thinking if enable_thinking is defined else true %}"
# Any day would do, so long as training, a resumed run and a server all print the same one.
FIXED_DAY = datetime(2026, 1, 1)
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ReplyFormat(NamedTuple):
    """A reply is `opener`, the reasoning, `closer` and the answer. Without reasoning, `closer` is only a header."""

    opener: str
    closer: str
    thinks: bool


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def render(tokenizer: PreTrainedTokenizerBase, *messages: dict[str, str], **options: Any) -> str:
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


def _edit_templates(tokenizer: PreTrainedTokenizerBase, edit: Any) -> None:
    templates = tokenizer.chat_template
    tokenizer.chat_template = (
        {k: edit(v) for k, v in templates.items()} if isinstance(templates, dict) else edit(templates)
    )


def fix_the_date(tokenizer: PreTrainedTokenizerBase) -> None:
    """A template that prints today's date would give other ids tomorrow."""
    _edit_templates(tokenizer, lambda text: TODAY.sub(lambda found: json.dumps(FIXED_DAY.strftime(found[2])), text))
    if "strftime_now(" in str(tokenizer.chat_template):
        raise ValueError("the chat template prints the date in a way that cannot be fixed; write a date into it")


def turn_thinking_on(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make `enable_thinking=True` the template's default, so that the stock calls give the ids of training."""
    prompts = {render(tokenizer, USER, add_generation_prompt=True, **on) for on in ({}, {"enable_thinking": True})}
    if len(prompts) > 1:
        _edit_templates(tokenizer, lambda text: THINKING_ON + text)


def reply_format(tokenizer: PreTrainedTokenizerBase) -> ReplyFormat:
    prompt = render(tokenizer, USER, add_generation_prompt=True, enable_thinking=True)
    reply = {"role": "assistant", "content": ANSWER}
    turn = render(tokenizer, USER, reply | dict.fromkeys(REASONING_KEYS, TRACE), enable_thinking=True)
    head = turn.rpartition(ANSWER)[0]
    written = head.removeprefix(prompt if head.startswith(prompt) else prompt.rstrip())
    follows_prompt = ANSWER in turn and head.startswith(prompt.rstrip())
    if TRACE in head and follows_prompt:
        return ReplyFormat(*written.rpartition(TRACE)[::2], thinks=True)
    for opener, closer in KNOWN_TAGS:
        if prompt.rstrip().endswith(opener.strip()):
            return ReplyFormat("", closer, thinks=True)
        if closer.strip() in str(tokenizer.chat_template):
            return ReplyFormat(opener, closer, thinks=True)
    if not follows_prompt:
        raise ValueError(
            "the chat template's assistant turn does not continue its own generation prompt, so a reply cannot be "
            "taught in its format; set tokenizer.chat_template to one that does, or use prompt_format='text'"
        )
    return ReplyFormat("", written if written.strip() else "", thinks=False)


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int:
    after = render(tokenizer, USER, {"role": "assistant", "content": ANSWER}).rpartition(ANSWER)[2].strip()
    tokens = [token for token in encode(tokenizer, after) if token in tokenizer.added_tokens_decoder]
    return tokens[0] if tokens else tokenizer.eos_token_id


def generation_prompt_ids(tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    """What the template writes to open a reply, if that begins with a token which marks a turn."""
    closed, opened = (encode(tokenizer, render(tokenizer, USER, add_generation_prompt=add)) for add in (False, True))
    added = opened[len(closed) :]
    return added if opened[: len(closed)] == closed and added and added[0] in tokenizer.added_tokens_decoder else None


def response_template(tokenizer: PreTrainedTokenizerBase, ends: list[int]) -> dict[str, Any] | None:
    """How `parse_response` and `transformers serve` split a thinking model's reply into reasoning and content."""
    opener, closer, thinks = reply_format(tokenizer)
    closed, opened = (render(tokenizer, USER, add_generation_prompt=add) for add in (False, True))
    anchor = opened.removeprefix(closed)
    if not opener:
        # The template opens the block itself, and the parser must see that.
        opener = next((tag for tag, _ in KNOWN_TAGS if anchor.rstrip().endswith(tag.strip())), "")
        anchor = anchor.rstrip().removesuffix(opener.strip())
    if not (thinks and opener.strip() and anchor and opened.startswith(closed)):
        return None
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": anchor,
        "fields": {
            "reasoning_content": {"open": opener.strip(), "close": closer.strip(), "content": "text"},
            "content": {"close": [tokenizer.decode(end) for end in ends], "content": "text"},
        },
    }
