"""Records of any supported shape as rows of prompt, steps and completion.

A record gives one row, or one for each assistant turn of a chat. What cannot become a row is refused or noted.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import chats, fields
from .columns import CHAT_NAMES, CONTEXT_NAMES, Layout, Options, find_layout, listing, plain
from .records import Notes, Record, brief, check_limits

Row = dict[str, Any]

WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
CHAT = "Chat"


class RowReader:
    """Reads the records of one source, and remembers what they must agree on."""

    def __init__(self, options: Options, notes: Notes) -> None:
        self.options, self.notes = options, notes
        self.shape = ""
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._roles: dict[str, tuple[str, str]] = {}
        self._first: dict[str, tuple[bool, str]] = {}
        self._had_steps = self._has_steps = False

    def read_all(self, records: Iterable[Record], name: str) -> Iterator[Row]:
        empty = True
        for where, record in records:
            for row in self.read(where, record):
                empty = False
                yield row
        if empty:
            why = "; ".join(self.notes.lines()) or "check the file and the split"
            raise ValueError(f"{name}: there are no rows; {why}")
        if self._had_steps and not self._has_steps:
            raise ValueError(f"{name}: steps='equations' leaves nothing, as no step has <<...>>; use steps='prose'")

    def read(self, where: str, record: Any) -> list[Row]:
        try:
            return self._read(where, record)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None

    def _read(self, where: str, record: Any) -> list[Row]:
        if isinstance(record, str) and not self.options.needs_completion:
            record = {"prompt": record}
        if not isinstance(record, Mapping):
            raise ValueError(f"{brief(record)} is not a row; write each row as an object of named columns")
        check_limits(record)
        if all(map(fields.is_blank, record.values())):
            self.notes.add(where, "skipped, as the row is empty")
            return []
        layout = self._layout(record, where)
        others = {kept: record[name] for name, kept in layout.others.items()}
        prompt = record[layout.prompt]
        completion = record[layout.completion] if layout.completion else None
        messages, replies = _messages(prompt, layout.prompt), _messages(completion, layout.completion)
        is_chat = messages is not None or replies is not None
        self._agree("holds messages", is_chat, where, "make every prompt text, or every prompt messages")
        if not is_chat:
            return [{"prompt": _required(prompt, layout.prompt), **self._answer(record, layout, where), **others}]
        if messages is None:
            messages = [{"role": "user", "content": _required(prompt, layout.prompt)}]
        return self._chat_rows(record, layout, messages, replies, others, where)

    def _layout(self, record: Mapping[str, Any], where: str) -> Layout:
        # By each record's own keys: in JSON, `steps` may first appear on the last line.
        keys = tuple(record)
        if keys not in self._layouts:
            layout = self._layouts[keys] = find_layout(record, self.options)
            self._keep_roles(layout, where)
            context = [name for name in layout.others if plain(name) in CONTEXT_NAMES]
            if context and not (self.options.prompt_column or layout.own):
                self.notes.add(where, f"the prompt is {layout.prompt!r} alone; the model won't see {listing(context)}")
        return self._layouts[keys]

    def _keep_roles(self, layout: Layout, where: str) -> None:
        """A row that lacks `answer` must not have its `target` or `solution` promoted in silence."""
        roles = {layout.prompt: "prompt", layout.steps: "steps", layout.completion: "completion"}
        for name in filter(None, [*roles, *layout.others]):
            role = roles.get(name, "extra")
            earlier, first = self._roles.setdefault(name, (role, where))
            if role != earlier:
                raise ValueError(
                    f"{name!r} would be the {role} column here, but is the {earlier} column at {first}; "
                    "give every row the same columns, or name them"
                )

    def _agree(self, claim: str, holds: bool, where: str, remedy: str) -> None:
        expected, first = self._first.setdefault(claim, (holds, where))
        if holds != expected:
            contrast = f"this row {claim}, but {first} does not" if holds else f"{first} {claim}, but this row does not"
            raise ValueError(f"{contrast}; {remedy}")

    def _answer(self, record: Mapping[str, Any], layout: Layout, where: str) -> Row:
        """The steps and the completion of a record whose answer is a column."""
        steps = fields.as_steps(record[layout.steps], layout.steps, self.options) if layout.steps else []
        if not self.options.needs_completion and fields.is_blank(record.get(layout.completion or "")):
            return self._finish(steps, None, "Prompts", where)
        if layout.completion is None:
            raise ValueError(f"none of the columns {listing(record)} is known as an answer; give completion_column")
        answer = _required(record[layout.completion], layout.completion).strip()
        if layout.own:
            return self._finish(steps, answer, "Prompt, steps and completion", where)
        thinking, answer = fields.split_thinking(answer)
        final = fields.split_final_answer(answer)
        if not layout.steps:
            remedy = "end every answer so, or give the columns prompt, steps and completion to have them read as typed"
            self._agree("ends its answer with '#### answer'", final is not None, where, remedy)
        working, answer = final or ("", answer)
        if not answer:
            raise ValueError(f"{layout.completion!r} has no answer after its reasoning; fill or remove the row")
        separator = self.options.step_separator
        inner = fields.split_steps(thinking, separator)
        inner += fields.split_steps(working, separator, by_lines=True)
        if steps and inner:
            self.notes.add(where, f"the steps are {layout.steps!r}; the working in {layout.completion!r} is left out")
        shape = getattr(record, "shape", None) or _shape(steps, inner, final is not None)
        steps = steps or inner
        if self.options.steps == "prose" and not thinking:
            steps = [fields.without_annotations(step) for step in steps]
        return self._finish(steps, answer, shape, where)

    def _finish(self, steps: list[str], completion: str | None, shape: str, where: str) -> Row:
        # Rows with steps say most about a source, so the first of them names it.
        if not self.shape or (steps and not self._had_steps):
            self.shape = shape
        self._had_steps |= bool(steps)
        if self.options.steps == "equations" and steps and not (steps := fields.equations_of(steps)):
            self.notes.add(where, "no step has a <<...>> equation, so the row trains its answer only")
        self._has_steps |= bool(steps)
        return {"steps": steps, "completion": completion}

    def _chat_rows(
        self, record: Mapping[str, Any], layout: Layout, messages: list[Any], replies: Any, others: Row, where: str
    ) -> list[Row]:
        turns = chats.read_turns([*messages, *(replies or [])])
        history = [chats.stored(turn.message) for turn in turns]
        given = {plain(name): others.pop(name) for name in list(others) if plain(name) in ("conversation", "tools")}
        known = given.get("conversation")
        others["conversation"] = chats.conversation_id(history) if fields.is_blank(known) else str(known)
        others["tools"] = chats.stored_tools(given.get("tools"))
        open_ended = turns[-1].message["role"] != "assistant"
        is_prompt = replies is None and (layout.own or self.options.completion_column or open_ended)
        if is_prompt and (layout.completion or not self.options.needs_completion):
            answer = self._answer(record, layout, where)
            self.shape = CHAT
            return [{"prompt": history, **answer, **others}]
        if not any(turn.message["role"] == "assistant" for turn in turns):
            raise ValueError("the chat has no assistant turn; add one, or name the answer with completion_column")
        if open_ended:
            self.notes.add(where, "the messages after a chat's last assistant turn are in no row")
        for name in (layout.steps, layout.completion if replies is None else None):
            if name and not fields.is_blank(record[name]):
                self.notes.add(where, f"steps and answers come from the assistant turns, so {name!r} is not trained on")
                others[f"source_{name}" if name in ("steps", "completion") else name] = record[name]
        rows = []
        for index in chats.answered_turns(turns, len(messages) if replies else 0, where, self.notes):
            steps = fields.split_steps(turns[index].reasoning, self.options.step_separator)
            answer = self._finish(steps, turns[index].message["content"].strip(), CHAT, where)
            rows.append({"prompt": history[:index], **answer, **others})
        return rows


def _messages(value: Any, column: str | None) -> list[Any] | None:
    """A cell's list of messages, which a table holds as JSON text; None for a cell of anything else."""
    if isinstance(value, str):
        if not (WRITTEN_MESSAGES.match(value) or (value.startswith("[") and plain(column or "") in CHAT_NAMES)):
            return None
        value = fields.parse_json(value, repr(column))
        check_limits({"": value})
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, (list, tuple)) and any(isinstance(m, Mapping) for m in value) else None


def _required(value: Any, column: str) -> str:
    if fields.is_blank(value) or (isinstance(value, list) and not value):
        raise ValueError(f"{column!r} is empty; fill or remove the row")
    return fields.as_text(value, column)


def _shape(steps: list[str], inner: list[str], has_marker: bool) -> str:
    if steps:
        return "GSM8k-Aug" if all(map(fields.only_equations, steps)) else "Question, steps and answer (Coconut)"
    if has_marker:
        return "GSM8K Socratic" if inner and all(" ** " in step for step in inner) else "GSM8K"
    return "Prompt and completion with <think> tags" if inner else "Prompt and completion"
