"""Chat messages: read from the usual dialects, cut into assistant turns, and stored so that Arrow cannot alter them.

A stored message has `role` and `content`. Any other keys travel as JSON text under `extra_json`, and so do the tools:
Arrow structs would merge different calls' arguments, and the `Json` feature of `datasets` rounds numbers.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..sentences import trimmed
from .fields import as_content, as_text, is_blank, parse_json, split_thinking, to_json
from .marks import CUT_OFF, ON_MESSAGES, POSSIBLE, marks_in, why_no_target
from .records import Notes, brief

Message = dict[str, Any]

EXTRA = "extra_json"
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "function_call": "assistant"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class Turn(NamedTuple):
    message: Message
    reasoning: str


def is_message(value: Any) -> bool:
    has_text = isinstance(value, Mapping) and not value.keys().isdisjoint(("content", "value", "tool_calls"))
    return has_text and str(value.get("role", value.get("from"))).strip().lower() in (*KNOWN_ROLES, *ROLES)


def read_turns(messages: Any) -> list[Turn]:
    if not messages:
        raise ValueError("the list of messages is empty; fill or remove the row")
    turns = []
    for number, message in enumerate(messages, 1):
        try:
            turns.append(_read_turn(message))
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
    return turns


def _read_turn(message: Any) -> Turn:
    if not isinstance(message, Mapping) or not (message.get("role") or message.get("from")):
        raise ValueError(f"{brief(message)} has no role; write each message as {{'role': ..., 'content': ...}}")
    rest = _expanded(message)
    role = str(rest.pop("role", None) or rest.pop("from")).strip().lower()
    if role == "function_call":
        calls = parse_json(as_text(rest.pop("value", rest.pop("content", "")), "value"), "a function call")
        calls = calls if isinstance(calls, list) else [calls]
        rest["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    role = ROLES.get(role, role)
    if role not in KNOWN_ROLES:
        raise ValueError(f"the role {brief(role)} is unknown; use one of {', '.join(KNOWN_ROLES)}")
    if any(marks_in(rest, CUT_OFF)):
        # It may end within a tag or a call, and is no target.
        text = _content(rest.get("content", rest.get("value", "")))[1].rpartition("</think>")[2]
        return Turn({"role": role, "content": text, **{key: rest[key] for key in marks_in(rest, CUT_OFF)}}, "")
    if "function_call" in rest:
        rest["tool_calls"] = [{"type": "function", "function": rest.pop("function_call")}]
    if calls := _tool_calls(rest.pop("tool_calls", None)):
        rest["tool_calls"] = calls
    elif rest.keys().isdisjoint(("content", "value")):
        raise ValueError("there is no 'content'; put the message's text there")
    thought, content, calls = _content(rest.pop("content") if "content" in rest else rest.pop("value", ""))
    rest |= {"tool_calls": _tool_calls(calls)} if calls else {}
    if role == "user" and not content.strip():
        raise ValueError("the user's text is empty; fill or remove it")
    traces = {trimmed(thought)}
    if role == "assistant":
        tagged, content = split_thinking(content)
        traces |= {tagged, *(trimmed(as_text(rest.pop(key), key)) for key in REASONING_KEYS if key in rest)}
    if len(traces - {""}) > 1:
        raise ValueError("there are two different traces, in <think> tags or reasoning fields; keep one")
    return Turn({"role": role, "content": content, **rest}, max(traces))


def _content(content: Any) -> tuple[str, str, list[Any]]:
    """The thinking, the text and the tool calls of a content, which may be a list of parts."""
    content = [content] if isinstance(content, Mapping) and content.get("type") == "text" else content
    if not isinstance(content, list):
        return "", as_content(content, "content"), []
    parts: dict[str, list[str]] = {"thinking": [], "reasoning": [], "text": [], "tool_call": []}
    for part in content:
        kind = re.sub("^(in|out)put_", "", str(part.get("type"))) if isinstance(part, Mapping) else ""
        if kind not in parts:
            raise ValueError(f"the part {brief(part)} is not text; only text can be trained on, so remove it")
        text = next((part[key] for key in (kind, "value", "text") if part.get(key) is not None), None)
        parts[kind].append(as_text(text, kind))
    calls = [{"type": "function", "function": parse_json(call, "a tool call")} for call in parts["tool_call"]]
    return "\n\n".join(parts["thinking"] + parts["reasoning"]), "".join(parts["text"]), calls


def _tool_calls(calls: Any) -> list[Any]:
    """Calls with their arguments as dicts, which chat templates expect; OpenAI's format has them as JSON text."""
    result = []
    for call in _dicts(calls, "tool_calls"):
        nested = isinstance(call.get("function"), Mapping)
        function = dict(call["function"] if nested else call)
        if isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = parse_json(arguments.strip() or "{}", "a tool call's 'arguments'")
        result.append({**call, "function": function} if nested else function)
    return result


def _dicts(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and value.strip():
        value = parse_json(value, repr(what))
    if is_blank(value):
        return []
    if isinstance(value, (list, tuple)):
        items = [parse_json(item, repr(what)) if isinstance(item, str) else item for item in value]
        if all(isinstance(item, Mapping) for item in items):
            return items
    raise ValueError(f"{what!r} holds {brief(value)}; store a list of objects there")


def answered_turns(turns: list[Turn], start: int, where: str, notes: Notes, marked: str) -> Iterator[int]:
    """The indices, from `start`, of the assistant turns that can be rows. Every other one is noted."""
    for index, turn in enumerate(turns[start:], start):
        if turn.message["role"] != "assistant":
            continue
        if index == 0:
            notes.add(where, "an assistant turn that opens a chat has no prompt and gives no row")
        elif why := why_no_target(marks_in(turn.message, ON_MESSAGES), marks_in(turn.message, POSSIBLE), marked):
            notes.add(where, f"an assistant turn gives no row, as {why}")
        elif not (turn.message["content"].strip() or "tool_calls" in turn.message):
            raise ValueError(f"message {index + 1} is an assistant turn with no answer; fill or remove it")
        else:
            yield index


def stored(message: Message) -> Message:
    extra = {key: value for key, value in message.items() if key not in ("role", "content", "weight")}
    return {"role": message["role"], "content": message["content"], **({EXTRA: to_json(extra)} if extra else {})}


def stored_tools(tools: Any) -> str | None:
    return to_json(found) if (found := _dicts(tools, "tools")) else None


def conversation_id(history: list[Message]) -> str:
    """From the content, so that it is the same in every file, split and stream shard."""
    return hashlib.sha256(to_json(history).encode()).hexdigest()[:16]


def _expanded(message: Mapping[str, Any]) -> Message:
    result = {key: value for key, value in message.items() if value is not None}
    if EXTRA in result:
        result.update(parse_json(result.pop(EXTRA), EXTRA))
    return result


def chat_inputs(row: Mapping[str, Any]) -> tuple[list[Message], list[Any] | None]:
    """A row's chat, exactly as `apply_chat_template` takes it.

    Args:
        row: As `load_examples` gives it. A text prompt is one user message.

    Returns:
        The messages, and the tools or None.
    """
    prompt = row["prompt"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(_expanded, prompt))
    return messages, _dicts(row.get("tools"), "tools") or None
