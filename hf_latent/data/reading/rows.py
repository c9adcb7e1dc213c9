"""Records of any supported shape as rows of prompt, steps and completion.

A record gives one row, or one for each assistant turn of a chat. What cannot become a row is refused or noted.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from ..sentences import trimmed
from ..tool_calls import with_calls
from . import chats, fields
from .answers import JSON_TEXT, find_final_answer, without_solution_marks, working_steps
from .columns import CHAT_NAMES, SYSTEM_NAMES, Layout, Options, find_layout, listing, normalize_column_name, root_of
from .marks import CERTAIN, CUT_OFF, CUT_WITHIN, POSSIBLE, marks_in, why_no_target
from .prompts import check_choices, fill_template, follow, holds, joined_prompt, lettered_choices
from .records import SKIP_HINT, SKIPPED, Ambiguous, BadRow, Notes, Record, brief, check_limits

Row = dict[str, Any]

WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
ENVELOPE = re.compile(r'"(finish|stop)_?[rR]eason"|"role": ?"assistant"|"type": ?"(text|thinking)", ?"\2"')
CHAT, INDEXES = "Chat", "answers with a choice's index"


class RowReader:
    """Reads the records of one source, and remembers what they must agree on."""

    def __init__(self, options: Options, notes: Notes) -> None:
        self.options, self.notes = options, notes
        self.shape = ""
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._roles: dict[str, tuple[str, str]] = {}
        self._first: dict[str, tuple[bool, str]] = {}
        self._had_steps = self._has_steps = self._has_final_answers = self._is_shown = self._has_index_0 = False
        self._first_fault, self._rows_read = "", 0
        # For each claim, how many more rows have gone against the first than with it. A majority is never skipped.
        self._dissent: Counter[str] = Counter()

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
        self.check_indices(name)

    def check_indices(self, name: str) -> None:
        if self.options.answer_index == "auto" and self._first.get(INDEXES, (False,))[0] and not self._has_index_0:
            raise ValueError(f"{name}: no answer is 0, so they may count choices from 0 or 1; set answer_index")

    def read(self, where: str, record: Any) -> list[Row]:
        try:
            rows = self._read(where, record)
        except ValueError as error:
            # Columns that are not understood in the very first row are no fault of that row.
            is_of_row = (bool(self._layouts) or isinstance(error, BadRow)) and not isinstance(error, Ambiguous)
            if self.options.on_bad_rows == "error" or not is_of_row:
                raise ValueError(f"{where}: {error}{f'. {SKIP_HINT}' if is_of_row else ''}") from None
            self._first_fault = self._first_fault or str(error)
            self.notes.add(where, f"{SKIPPED}. The first: {self._first_fault}")
            return []
        self._rows_read += 1
        if rows and not self._is_shown:
            self._is_shown = True
            shown = ", ".join(f"{name} {brief(rows[0][name], 240)}" for name in ("prompt", "steps", "completion"))
            if self.options.is_load or not (isinstance(record, str) or "prompt" in record):
                self.notes.add(where, f"the first row is read as {shown}")
        return rows

    def _read(self, where: str, record: Any) -> list[Row]:
        if isinstance(record, BadRow):
            raise record
        if isinstance(record, str) and not self.options.needs_completion:
            record = {"prompt": record}
        if isinstance(record, list | tuple) and self.options.by_index:
            record = {str(index): value for index, value in enumerate(record)}
        elif isinstance(record, list) and any(map(chats.is_message, record)):
            record = {"messages": record}
        if not isinstance(record, Mapping):
            raise BadRow(f"{brief(record)} is not a row; write each row as an object of named columns")
        check_limits(dict(record))
        if all(map(fields.is_blank, record.values())):
            self.notes.add(where, "skipped, as the row is empty")
            return []
        if paths := [name for name in self.options.named if name not in record and re.search(r"[.\[]", name)]:
            record = {**record, **{path: follow(record, path, "a column option") for path in paths}}
        layout = self._layout(record, where)
        cuts = {key: record[key] for key in marks_in(record, CUT_OFF) if not layout.completion}
        if cuts and (turns := _messages(record.get(layout.prompt), layout.prompt)) and chats.is_message(turns[-1]):
            # Only the chat's last turn was cut off.
            record = {**record, **dict.fromkeys(cuts), layout.prompt: [*turns[:-1], {**turns[-1], **cuts}]}
        if not (why := self._why_no_target(record, layout)):
            if rows := self._rows(self._with_letter(record, layout, where), layout, where):
                check_choices(record, layout, rows[-1], self.options)
            return rows
        self.notes.add(where, f"{'skipped' if self.options.needs_completion else 'only its prompt is read'}, as {why}")
        if self.options.needs_completion:
            return []
        return [row | {"steps": [], "completion": None} for row in self._rows(record, layout, where)]

    def _why_no_target(self, record: Mapping[str, Any], layout: Layout) -> str | None:
        rest = {name: record[name] for name in layout.others}
        if str(record.get(layout.completion or "")).strip(" .").casefold() in ("no", "false", "0"):
            # A `label` of false is then that answer again.
            rest.pop("label", None)
        nested = CUT_WITHIN.findall(str(rest)) if self.options.is_load or not layout.own else ()
        return why_no_target(marks_in(rest, CERTAIN), chain(marks_in(rest, POSSIBLE), nested), self.options.marked_rows)

    def _with_letter(self, record: Mapping[str, Any], layout: Layout, where: str) -> Mapping[str, Any]:
        """The record with the letter of its right choice, if its answer is that choice's index."""
        mode, answer = self.options.answer_index, fields.only_item(record.get(layout.completion or ""))
        choices = {} if mode == "never" or fields.is_blank(answer) else lettered_choices(record, layout, self.options)
        text, start = str(answer).strip().removesuffix(".0"), int(mode == "from_1")
        letter = {str(index): label for index, label in enumerate(choices, start)}.get(text)
        is_index = bool(choices) and (mode != "auto" or (bool(letter) and text not in choices))
        if is_index and mode == "auto" and text in choices.values():
            if INDEXES not in self._first:
                raise Ambiguous(f"the answer {text} is both a choice and the index of one; set answer_index")
            is_index = self._first[INDEXES][0]
        if choices and self._first.setdefault(INDEXES, (is_index, where))[0] != is_index:
            raise Ambiguous("only some answers are a choice's index from 0; set answer_index to say what they are")
        if not is_index:
            return record
        if not letter:
            raise ValueError(f"the answer {brief(answer)} is no index from {start} of {len(choices)} choices")
        self._has_index_0 |= text == "0"
        self.notes.add(where, f"the answer is an index from {start}, and became its choice's letter; see answer_index")
        return {**record, str(layout.completion): letter}

    def _rows(self, record: Mapping[str, Any], layout: Layout, where: str) -> list[Row]:
        others = {kept: record[name] for name, kept in layout.others.items()}
        template = self.options.prompt_template
        prompt = record[layout.prompt] if template is None else fill_template(template, record)
        completion = record[layout.completion] if layout.completion else None
        messages = _messages(prompt, layout.prompt) if template is None else None
        replies, history = _messages(completion, layout.completion, may_be_data=True), _history(record, layout)
        is_chat = messages is not None or replies is not None
        if layout.prompt and normalize_column_name(layout.prompt) == "instruction" and not is_chat:
            # The first row decides whether Alpaca's rows are chats. In text, earlier turns are lines of the prompt.
            is_chat = self._first.get("holds messages", (history is not None,))[0]
        self._agree("holds messages", is_chat, where, "make every prompt text, or every prompt messages")
        systems = [name for name in layout.before if is_chat and normalize_column_name(name) in SYSTEM_NAMES]
        if messages is None:
            text = _required(prompt, layout.prompt or "prompt_template")
            if layout.before or layout.after or layout.choices:
                joined = replace(layout, before=tuple(name for name in layout.before if name not in systems))
                text = joined_prompt(record, joined, text)
            if not is_chat:
                text = "\n\n".join([*(str(turn["content"]) for turn in history or ()), text])
                return [{"prompt": text, **self._answer(record, layout, where), **others}]
            messages = [*(history or ()), {"role": "user", "content": text}]
        texts = [fields.as_text(record[name], name) for name in systems if not fields.is_blank(record[name])]
        turns = [turn for turn in messages if texts and isinstance(turn, Mapping)]
        texts = [text for text in texts if not any(holds(str(part), text) for t in turns[:1] for part in t.values())]
        if texts and not any("system" in (turn.get("role"), turn.get("from")) for turn in turns):
            messages = [{"role": "system", "content": "\n\n".join(texts)}, *messages]
        return self._chat_rows(record, layout, messages, replies, others, where)

    def _layout(self, record: Mapping[str, Any], where: str) -> Layout:
        # By each record's own keys: in JSON, `steps` may first appear on the last line.
        keys = tuple(record)
        if keys not in self._layouts:
            layout = find_layout(record, self.options)
            self._keep_roles(layout, where)
            self._layouts[keys] = layout
            self._note_choices(record, layout, where)
        return self._layouts[keys]

    def _note_choices(self, record: Mapping[str, Any], layout: Layout, where: str) -> None:
        """Say what was joined to the prompt, which columns are not used, and which of two solutions is."""
        joined = [*layout.before, *layout.after, *filter(None, [layout.choices])]
        used = {*self.options.template_columns, *map(root_of, self.options.named)}
        if _messages(record.get(layout.prompt), layout.prompt) is not None:
            joined = [name for name in joined if normalize_column_name(name) in SYSTEM_NAMES]
            used |= {"conversation", "tools"}
        used |= {*map(normalize_column_name, joined), *(["history"] if _history(record, layout) is not None else [])}
        if joined:
            self.notes.add(where, f"the prompt is {layout.prompt!r} joined with {listing(joined)}")
        ignored = [brief(name) for name in layout.others if normalize_column_name(name) not in used]
        if ignored and (self.options.is_load or not layout.own):
            self.notes.add(where, f"the model won't see [{', '.join(ignored)}]: no role uses these columns")
        if layout.is_trace and (rivals := [n for n in layout.others if re.search("(?i)solution|answer|response", n)]):
            self.notes.add(where, f"the row is from the model's trace in {layout.steps!r}, and not {listing(rivals)}")

    def _keep_roles(self, layout: Layout, where: str) -> None:
        """A row that lacks `answer` must not have its `target` or `solution` promoted in silence."""
        roles = {layout.prompt: "prompt", layout.steps: "steps", layout.completion: "completion"}
        for name in filter(None, [*roles, *layout.others]):
            role = roles.get(name, "extra")
            earlier, first = self._roles.setdefault(name, (role, where))
            if role != earlier:
                self._dissent[name] += 1
                raise (Ambiguous if self._dissent[name] > self._rows_read else ValueError)(
                    f"{name!r} would be the {role} column here, but is the {earlier} column at {first}; "
                    "give every row the same columns, or name them"
                )

    def _agree(self, claim: str, is_so: bool, where: str, remedy: str) -> None:
        expected, first = self._first.setdefault(claim, (is_so, where))
        self._dissent[claim] += 1 if is_so != expected else -1
        if is_so != expected:
            contrast = f"this row {claim}, but {first} does not" if is_so else f"{first} {claim}, but this row does not"
            raise (Ambiguous if self._dissent[claim] > 0 else ValueError)(f"{contrast}; {remedy}")

    def _answer(self, record: Mapping[str, Any], layout: Layout, where: str) -> Row:
        """The steps and the completion of a record whose answer is a column."""
        trace = record[layout.steps] if layout.steps else None
        steps = fields.as_steps(fields.only_item(trace) if layout.is_trace else trace, str(layout.steps), self.options)
        if not self.options.needs_completion and fields.is_blank(record.get(layout.completion or "")):
            return self._finish(steps, None, "Prompts", where)
        if layout.completion is None:
            raise ValueError(f"none of {listing(record)} is known as an answer; add one, or give completion_column")
        value = fields.best_scored(fields.only_item(record[layout.completion]), layout.completion)
        reply = trimmed(_required(value, layout.completion, fields.as_content))
        if not self.options.completion_column and JSON_TEXT.fullmatch(reply) and ENVELOPE.search(reply):
            raise Ambiguous(f"{layout.completion!r} is an API's response; give its text's path as completion_column")
        if layout.own:
            return self._finish(steps, reply, "Prompt, steps and completion", where)
        thinking, reply = fields.split_thinking(reply)
        is_split = self.options.completion == "final" and not JSON_TEXT.fullmatch(reply)
        marked = is_split and fields.split_final_answer(reply) is not None
        working, answer = self._split_reply(reply, where)
        if not layout.steps and is_split and (marked or answer == reply):
            remedy = "end every answer so, or give the columns prompt, steps and completion to have them read as typed"
            self._agree("ends its answer with '#### answer'", marked, where, remedy)
        if not answer:
            raise ValueError(f"{layout.completion!r} has no answer after its reasoning; fill or remove the row")
        separator = self.options.step_separator
        inner = fields.split_steps(thinking, separator)
        if marked:
            inner += fields.split_steps(working, separator, by_lines=True)
        inner = inner or working_steps(working, separator)
        if (steps and inner) or (thinking and working.strip() and not marked):
            source = repr(layout.steps) if steps else "the think block"
            self.notes.add(where, f"the steps are {source}; the working in {layout.completion!r} is left out")
        shape = getattr(record, "shape", None) or _shape(steps, inner, marked, bool(thinking))
        steps = steps or inner
        if self.options.steps == "prose" and not thinking:
            steps = [fields.without_annotations(step) for step in steps]
        return self._finish(steps, answer, shape, where)

    def _split_reply(self, reply: str, where: str) -> tuple[str, str]:
        """The working and the final answer. A reply that marks none is all answer."""
        reply = without_solution_marks(reply)
        worked = find_final_answer(reply) if self.options.completion == "final" else None
        if worked is None:
            if self._has_final_answers:
                self.notes.add(where, "this reply marks no final answer, as others do, so all of it is the completion")
            return "", reply
        self._has_final_answers = True
        if worked.has_several_boxes:
            self.notes.add(where, "the reply boxes several values; those of the last such sentence are the answer")
        return worked.working, worked.answer

    def _finish(self, steps: list[str], completion: str | None, shape: str, where: str) -> Row:
        # Rows with steps say most about a source, so the first of them names it.
        if not self.shape or (steps and not self._had_steps):
            self.shape = shape
        self._had_steps |= bool(steps)
        if self.options.steps == "equations" and steps and not (steps := fields.EQUATION.findall("\n".join(steps))):
            self.notes.add(where, "no step has a <<...>> equation, so the row trains its answer only")
        self._has_steps |= bool(steps)
        return {"steps": steps, "completion": completion}

    def _chat_rows(
        self, record: Mapping[str, Any], layout: Layout, messages: list[Any], replies: Any, others: Row, where: str
    ) -> list[Row]:
        turns = chats.read_turns([*messages, *(replies or [])])
        history = [chats.stored(turn.message) for turn in turns]
        special = [name for name in others if normalize_column_name(name) in ("conversation", "tools")]
        given = {normalize_column_name(name): others.pop(name) for name in special}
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
        rows, start = [], len(messages) if replies else 0
        for index in chats.answered_turns(turns, start, where, self.notes, self.options.marked_rows):
            text, calls = trimmed(turns[index].message["content"]), turns[index].message.get("tool_calls")
            working, final = ("", with_calls(text, calls)) if calls else self._split_reply(text, where)
            if not final:
                raise ValueError(f"message {index + 1} has no answer after its reasoning; fill or remove it")
            steps = fields.split_steps(turns[index].reasoning, self.options.step_separator)
            if steps and working.strip():
                self.notes.add(where, "the steps are the reply's reasoning; the working after it is left out")
            answer = self._finish(steps or working_steps(working, self.options.step_separator), final, CHAT, where)
            rows.append({"prompt": history[:index], **answer, **others})
        return rows


def _messages(value: Any, column: str | None, may_be_data: bool = False) -> list[Any] | None:
    """A cell's list of messages, which a table holds as JSON text; None for a cell of anything else."""
    if isinstance(value, str):
        is_chat_column = normalize_column_name(column or "") in CHAT_NAMES
        if not (WRITTEN_MESSAGES.match(value) or (value.startswith("[") and is_chat_column)):
            return None
        value = fields.parse_json(value, repr(column))
        check_limits(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    items = value if isinstance(value, (list, tuple)) else [value]
    has_mapping = items is value and not may_be_data and any(isinstance(item, Mapping) for item in items)
    return list(items) if has_mapping or any(map(chats.is_message, items)) else None


def _history(record: Mapping[str, Any], layout: Layout) -> list[Any] | None:
    """Alpaca's earlier turns, which are pairs of texts. None where the rows have no such column."""
    if normalize_column_name(layout.prompt) != "instruction" or not isinstance(pairs := record.get("history"), list):
        return None
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"'history' is {brief(pairs)}; store pairs of a question and its answer there")
    return [{"role": role, "content": pair[i]} for pair in pairs for i, role in enumerate(("user", "assistant"))]


def _required(value: Any, column: str, as_text: Callable[[Any, str], str] = fields.as_text) -> str:
    if fields.is_blank(value) or (isinstance(value, list) and not value):
        raise ValueError(f"{column!r} is empty; fill or remove the row")
    return as_text(value, column)


def _shape(steps: list[str], inner: list[str], has_marker: bool, has_thinking: bool) -> str:
    if steps:
        return "GSM8k-Aug" if all(map(fields.only_equations, steps)) else "Question, steps and answer (Coconut)"
    if has_marker:
        return "GSM8K Socratic" if inner and all(" ** " in step for step in inner) else "GSM8K"
    if inner and not has_thinking:
        return "Question and worked solution"
    return "Prompt and completion with <think> tags" if inner else "Prompt and completion"
