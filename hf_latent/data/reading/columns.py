"""Which column is the prompt, the steps and the completion: by the names given, else by the usual names.

Names match in any case, with spaces, hyphens and underscores alike. Two candidates for one role are an error.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from string import Formatter
from typing import Any

from .marks import may_mark
from .records import brief, normalize_column_name

OWN_COLUMNS = ("prompt", "steps", "completion")
CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "question", "problem", "instruction", "query", "input", "question_concat")
COMPLETION_NAMES = ("completion", "answer", "response", "output", "final_answer", "final_ans")
STEPS_NAMES = ("steps", "cot", "chain_of_thought", "reasoning", "reasoning_content", "rationale", "thinking", "trace")
# These yield to the names above: ProsQA's `target` is a node, and a `solution` beside an `answer` is its steps.
LESSER_COMPLETION_NAMES = ("solution", "target")
LESSER_STEPS_NAMES = ("solution",)
# Beside a column of choices, these name the right one.
CHOICE_ANSWER_NAMES = ("correct", "answerkey", "answer_key")
# A model's trace and its reply. They are preferred to a reference solution, and the first pair to the later ones.
TRACE_PAIRS = (
    ("deepseek_thinking_trajectory", "deepseek_attempt"),
    ("deepseek_reasoning", "deepseek_solution"),
    ("thinking_trajectories", "attempt"),
    ("gemini_thinking_trajectory", "gemini_attempt"),
)
# What a question cannot be answered without. These are joined to it.
SYSTEM_NAMES = ("system", "system_prompt")
CONTEXT_NAMES = ("context", "passage", "body")
CHOICES_NAMES = ("choices", "options")
SECOND_PARTS = {"instruction": "input", "question": "query"}
CHOICES = {
    "steps": ("prose", "equations"),
    "completion": ("final", "whole"),
    "on_bad_rows": ("error", "skip"),
    "answer_index": ("auto", "from_0", "from_1", "never"),
    "marked_rows": ("error", "skip", "keep"),
}


@dataclass(frozen=True)
class Options:
    prompt_column: str | None = None
    steps_column: str | None = None
    completion_column: str | None = None
    steps: str = "prose"
    step_separator: str | None = None
    needs_completion: bool = True
    prompt_template: str | None = None
    completion: str = "final"
    on_bad_rows: str = "error"
    answer_index: str = "auto"
    encoding: str | None = None
    marked_rows: str = "error"
    # Rows that a program hands over, under our own column names, need no account of how they were understood.
    is_load: bool = True

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose {' or '.join(map(repr, choices))}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError):
            raise ValueError(f"encoding is {self.encoding!r}; give a name that `open` takes, such as cp1252") from None
        if self.step_separator == "":
            raise ValueError("step_separator is empty; give the text between steps, or None to split on lines")
        if len(set(map(normalize_column_name, self.named))) < len(self.named):
            raise ValueError("one column is named for two roles; name a different column for each, or leave one out")
        if self.prompt_template is not None and (self.prompt_column or not self.template_columns):
            raise ValueError("prompt_template must name a column, as in '{question}', and cannot go with prompt_column")

    @cached_property
    def named(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.prompt_column, self.steps_column, self.completion_column)))

    @cached_property
    def by_index(self) -> bool:
        """Whether columns are named by their place, as in a file with no header."""
        return all(root_of(name).isdigit() for name in (*self.prompt_names, *self.named))

    @cached_property
    def template_columns(self) -> tuple[str, ...]:
        try:
            slots = [slot for slot in Formatter().parse(self.prompt_template or "") if slot[1] is not None]
            if any(not path or style not in ("", "lines", "letters") or cast for _, path, style, cast in slots):
                raise ValueError("a slot must be {name}, {name:lines} or {name:letters}")
        except ValueError as error:
            raise ValueError(f"prompt_template is {self.prompt_template!r}: {error}; write a brace twice") from None
        return tuple(root_of(str(path)) for _, path, _, _ in slots)

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return _names_of(self.prompt_column) or self.template_columns or PROMPT_NAMES + CHAT_NAMES

    def roles_among(self, names: Iterable[str]) -> int:
        """2 if these names are enough for an example, 1 if they hold a prompt or an answer, else 0."""
        found = set(map(normalize_column_name, names))
        usual = COMPLETION_NAMES + LESSER_COMPLETION_NAMES + CHOICE_ANSWER_NAMES + CHAT_NAMES
        answers = _names_of(self.completion_column) or usual
        return (not found.isdisjoint(self.prompt_names)) + (not found.isdisjoint(answers))


@dataclass(frozen=True)
class Layout:
    # Empty where a template makes the prompt.
    prompt: str
    steps: str | None
    completion: str | None
    # Every other column: its name in the source, and its name in the result.
    others: dict[str, str]
    # Our own three columns are final: no marker, tag or annotation in them is interpreted.
    own: bool
    # The columns that are joined to the prompt.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    choices: str | None = None
    is_trace: bool = False


def root_of(path: str) -> str:
    """The column that a dotted path starts in."""
    return normalize_column_name(re.split(r"[.\[]", path)[0])


def _names_of(path: str | None) -> tuple[str, ...]:
    return (normalize_column_name(path), root_of(path)) if path else ()


def find_layout(record: Mapping[str, Any], options: Options) -> Layout:
    names = list(record)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"column names must be text, not {brief(names)}; rename them")
    given = (options.prompt_column, options.steps_column, options.completion_column)
    prompt, steps, completion = (
        _named(names, name, role) if name else None for name, role in zip(given, OWN_COLUMNS, strict=True)
    )
    opened = [root_of(name) for name in options.named if normalize_column_name(name) != root_of(name)]
    free = [n for n in names if n not in (prompt, steps, completion) and normalize_column_name(n) not in opened]
    if set(OWN_COLUMNS) <= set(names):
        prompt, steps, completion = (
            name or (role if role in free else None)
            for name, role in zip((prompt, steps, completion), OWN_COLUMNS, strict=True)
        )
    if options.prompt_template is not None:
        prompt, free = "", [name for name in free if normalize_column_name(name) not in options.template_columns]
    if not (steps or completion):
        known = {normalize_column_name(name): name for name in free}
        steps, completion = next(((known[a], known[b]) for a, b in TRACE_PAIRS if {a, b} <= {*known}), (None, None))
    choices = _pick(free, "choices", *((name,) for name in CHOICES_NAMES))
    lesser = (LESSER_COMPLETION_NAMES, CHOICE_ANSWER_NAMES if choices or prompt == "" else ())
    completion = completion or _pick(free, "completion", COMPLETION_NAMES, *lesser)
    if prompt is None:
        prompt = _find_prompt(record, free, completion is not None, prefers_chat=not any(given))
    steps = steps or _pick([name for name in free if name != completion], "steps", STEPS_NAMES, LESSER_STEPS_NAMES)
    chosen = (prompt, steps, completion)
    others = {name: _unused(name, names, options) for name in names if name not in chosen}
    names_chosen = tuple(normalize_column_name(name or "") for name in chosen)
    is_trace = names_chosen[1] in dict(TRACE_PAIRS)
    layout = Layout(prompt, steps, completion, others, names_chosen == OWN_COLUMNS, is_trace=is_trace)
    if layout.own or options.prompt_column or not prompt:
        return layout

    def among(*known: str) -> tuple[str, ...]:
        return tuple(name for wanted in known for name in layout.others if normalize_column_name(name) == wanted)

    prompt = normalize_column_name(prompt)
    before = among(*SYSTEM_NAMES, *(() if prompt == "question_concat" else CONTEXT_NAMES))
    return replace(layout, before=before, after=among(SECOND_PARTS.get(prompt, "?")), choices=choices)


def _find_prompt(record: Mapping[str, Any], free: list[str], has_completion: bool, prefers_chat: bool) -> str:
    ids = [name for name in free if normalize_column_name(name) == "conversation" and str(record[name])[:1] != "["]
    chats = [name for name in free if normalize_column_name(name) in CHAT_NAMES and name not in ids]
    # Chat sets often repeat the first message as `prompt`; with no answer beside it, that is no rival.
    rivals = [name for name in free if normalize_column_name(name) in PROMPT_NAMES and (has_completion or not chats)]
    found = set(map(normalize_column_name, rivals))
    parts = {second for first, second in (SECOND_PARTS | {"question_concat": "question"}).items() if first in found}
    rivals = [name for name in rivals if normalize_column_name(name) not in parts]
    if len(rivals) == len(chats) == 1 and _repeats(record[chats[0]], record[rivals[0]]):
        return chats[0] if prefers_chat else rivals[0]
    if prompt := _only(rivals + chats, "prompt"):
        return prompt
    raise ValueError(
        f"none of the columns {listing(record)} is known as a prompt; name it with prompt_column, join several with "
        "prompt_template, or call it 'question'"
    )


def _repeats(chat: Any, question: Any) -> bool:
    """Whether a chat asks this question, as in the sets that hold each row both ways."""
    turns = [{"": chat}] if isinstance(chat, str) else chat or ()
    texts = [str(part) for turn in turns if isinstance(turn, Mapping) for part in turn.values()]
    forms = (str(question).strip(), json.dumps(str(question).strip())[1:-1])
    return any(form in text for form in forms for text in texts)


def _named(names: list[str], wanted: str, role: str) -> str:
    if wanted in names:
        return wanted
    if found := _pick(names, role, (normalize_column_name(wanted),)):
        return found
    raise ValueError(f"{role}_column is {wanted!r}, but the columns are {listing(names)}; name one of them")


def _pick(names: list[str], role: str, *tiers: tuple[str, ...]) -> str | None:
    for tier in tiers:
        if found := _only([name for name in names if normalize_column_name(name) in tier], role):
            return found
    return None


def _only(candidates: list[str], role: str) -> str | None:
    if len(candidates) > 1:
        raise ValueError(f"{' and '.join(map(repr, candidates))} could each be the {role}; choose with {role}_column")
    return candidates[0] if candidates else None


def _unused(name: str, names: list[str], options: Options) -> str:
    """A kept column must not overwrite one of the three that we write, nor be taken for a mark once more."""
    if name in OWN_COLUMNS or (options.marked_rows == "keep" and may_mark(name)):
        while name in names:
            name = f"source_{name}"
    return name


def listing(names: Iterable[str]) -> str:
    shown = [brief(name) for name in names]
    return f"[{', '.join(shown[:12])}{', ...' if len(shown) > 12 else ''}]"
