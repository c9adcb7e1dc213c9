"""Which column is the prompt, the steps and the completion: by the names given, else by the usual names.

Names match in any case, with spaces, hyphens and underscores alike. Two candidates for one role are an error.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .records import brief

OWN_COLUMNS = ("prompt", "steps", "completion")
CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "question", "problem", "instruction", "query", "input", "question_concat")
COMPLETION_NAMES = ("completion", "answer", "response", "output", "final_answer", "final_ans")
STEPS_NAMES = ("steps", "cot", "chain_of_thought", "reasoning", "reasoning_content", "rationale", "thinking", "trace")
# These yield to the names above: ProsQA's `target` is a node, and a `solution` beside an `answer` is its steps.
LESSER_COMPLETION_NAMES = ("solution", "target")
LESSER_STEPS_NAMES = ("solution",)
CONTEXT_NAMES = ("context", "passage", "body", "choices", "options", "system", "system_prompt")


@dataclass(frozen=True)
class Options:
    prompt_column: str | None = None
    steps_column: str | None = None
    completion_column: str | None = None
    steps: str = "prose"
    step_separator: str | None = None
    needs_completion: bool = True

    def __post_init__(self) -> None:
        if self.steps not in ("prose", "equations"):
            raise ValueError(f"steps is {self.steps!r}; choose 'prose' or 'equations'")
        if self.step_separator == "":
            raise ValueError("step_separator is empty; give the text between steps, or None to split on lines")
        named = [plain(name) for name in (self.prompt_column, self.steps_column, self.completion_column) if name]
        if len(set(named)) < len(named):
            raise ValueError("one column is named for two roles; name a different column for each, or leave one out")

    def roles_among(self, names: Iterable[str]) -> int:
        """2 if these names are enough for an example, 1 if they hold a prompt or an answer, else 0."""
        found = set(map(plain, names))
        prompts = (plain(self.prompt_column),) if self.prompt_column else PROMPT_NAMES + CHAT_NAMES
        answers: tuple[str, ...] = COMPLETION_NAMES + LESSER_COMPLETION_NAMES + CHAT_NAMES
        if self.completion_column:
            answers = (plain(self.completion_column),)
        return (not found.isdisjoint(prompts)) + (not found.isdisjoint(answers))


@dataclass(frozen=True)
class Layout:
    prompt: str
    steps: str | None
    completion: str | None
    # Every other column: its name in the source, and its name in the result.
    others: dict[str, str]
    # Our own three columns are final: no marker, tag or annotation in them is interpreted.
    own: bool


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_layout(record: Mapping[str, Any], options: Options) -> Layout:
    names = list(record)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"column names must be text, not {brief(names)}; rename them")
    given = (options.prompt_column, options.steps_column, options.completion_column)
    prompt, steps, completion = (
        _named(names, name, role) if name else None for name, role in zip(given, OWN_COLUMNS, strict=True)
    )
    free = [name for name in names if name not in (prompt, steps, completion)]
    if set(OWN_COLUMNS) <= set(names):
        prompt, steps, completion = (
            name or (role if role in free else None)
            for name, role in zip((prompt, steps, completion), OWN_COLUMNS, strict=True)
        )
    completion = completion or _pick(free, "completion", COMPLETION_NAMES, LESSER_COMPLETION_NAMES)
    prompt = prompt or _find_prompt(record, free, has_completion=completion is not None)
    steps = steps or _pick([name for name in free if name != completion], "steps", STEPS_NAMES, LESSER_STEPS_NAMES)
    chosen = (prompt, steps, completion)
    others = {name: _unused(name, names) for name in names if name not in chosen}
    return Layout(prompt, steps, completion, others, own=tuple(plain(name or "") for name in chosen) == OWN_COLUMNS)


def _find_prompt(record: Mapping[str, Any], free: list[str], has_completion: bool) -> str:
    chats = [name for name in free if plain(name) in CHAT_NAMES and not _is_id(name, record[name])]
    # Chat sets often repeat the first message as `prompt`; with no answer beside it, that is no rival.
    rivals = [name for name in free if plain(name) in PROMPT_NAMES] if has_completion or not chats else []
    if prompt := _only(rivals + chats, "prompt"):
        return prompt
    raise ValueError(
        f"none of the columns {listing(record)} is known as a prompt; name it with prompt_column, or call it 'question'"
    )


def _is_id(name: str, value: Any) -> bool:
    return plain(name) == "conversation" and not str(value).startswith("[")


def _named(names: list[str], wanted: str, role: str) -> str:
    if wanted in names:
        return wanted
    if found := _pick(names, role, (plain(wanted),)):
        return found
    raise ValueError(f"{role}_column is {wanted!r}, but the columns are {listing(names)}; name one of them")


def _pick(names: list[str], role: str, *tiers: tuple[str, ...]) -> str | None:
    for tier in tiers:
        if found := _only([name for name in names if plain(name) in tier], role):
            return found
    return None


def _only(candidates: list[str], role: str) -> str | None:
    if len(candidates) > 1:
        raise ValueError(f"{' and '.join(map(repr, candidates))} could each be the {role}; choose with {role}_column")
    return candidates[0] if candidates else None


def _unused(name: str, names: list[str]) -> str:
    """A kept column must not overwrite one of the three that we write."""
    if name in OWN_COLUMNS:
        while name in names:
            name = f"source_{name}"
    return name


def listing(names: Iterable[str]) -> str:
    shown = [brief(name) for name in names]
    return f"[{', '.join(shown[:12])}{', ...' if len(shown) > 12 else ''}]"
