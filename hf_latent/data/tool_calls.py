"""Tool calls as the text of a reply, in the Hermes form that Qwen, SmolLM3 and vLLM's `hermes` parser share.

A model is taught this one form, whatever its base's own, so one grammar and one parser serve every model.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# Goes before a chat template, and writes each message's calls into its content as `with_calls` does.
_INTO_CONTENT = (
    "{%- set called = namespace(messages=[], text='') %}{%- for turn in messages %}{%- if turn.tool_calls %}"
    "{%- set called.text = turn.content or '' %}{%- for call in turn.tool_calls %}{%- set f = call.function or call %}"
    "{%- set called.text = called.text + ('\\n' if called.text else '') + '" + OPEN + "\\n'"
    " + {'name': f.name, 'arguments': f.arguments or {} } | tojson + '\\n" + CLOSE + "' %}{%- endfor %}"
    "{%- set called.messages = called.messages + [{'role': turn.role, 'content': called.text}] %}{%- else %}"
    "{%- set called.messages = called.messages + [turn] %}{%- endif %}{%- endfor %}"
    "{%- set messages = called.messages -%}"
)


def with_calls(text: str, calls: Iterable[Mapping[str, Any]]) -> str:
    """A reply's `text`, and then its calls, as chat templates take them."""
    parts = [text] if text else []
    for function in (call.get("function") or call for call in calls):
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
            raise ValueError("a tool call has no name; write it as {'name': ..., 'arguments': {...}}")
        call = {"name": function["name"], "arguments": function.get("arguments") or {}}
        parts.append(f"{OPEN}\n{json.dumps(call, ensure_ascii=False, default=str)}\n{CLOSE}")
    return "\n".join(parts)


def read_calls(text: str) -> list[dict[str, Any]]:
    """The name and the arguments of each whole call. A string among the arguments may itself hold the tags."""
    calls, decoder = list[dict[str, Any]](), json.JSONDecoder()
    while (text := text.partition(OPEN)[2].lstrip()).startswith("{"):
        try:
            call, end = decoder.raw_decode(text)
        except ValueError:
            break
        calls, text = [*calls, call], text[end:]
    return calls


def show_calls(tokenizer: PreTrainedTokenizerBase) -> None:
    """Mend a chat template that would leave earlier calls out of a prompt. Other chats keep their ids."""
    if isinstance(tokenizer.chat_template, str) and "tool_calls" not in tokenizer.chat_template:
        tokenizer.chat_template = _INTO_CONTENT + tokenizer.chat_template
