"""A prompt from several columns: by the user's template, or by joining the well-known ones."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import Formatter, ascii_uppercase
from typing import Any

from ..sentences import trimmed
from .answers import JSON_TEXT
from .columns import Layout, Options, listing, normalize_column_name, root_of
from .fields import as_content, as_text, is_blank, parse_json, written_list
from .records import Ambiguous, brief

NUMBERS = re.compile(r"\s*\[\s*-?[\d.]+(?:,\s+-?[\d.]+)+\s*\]\s*")
LETTERED = re.compile(r"\s*\(?([A-Za-z])\s?[).:、．）]")
LABEL = re.compile(r"^ *\(?(\w) ?[).:、．）] *", re.MULTILINE)
CHOICES_PATH = re.compile("choice|option|(?<![a-z])ending|candidate|alternative", re.IGNORECASE)
ONE_CHOICE = re.compile(r"\(?[a-j]\)?|(?:answer|choice|option|opt?|sol|ending|distractor|选项)_?[a-j\d]")
ALL_CHOICES = re.compile(r"(?:answer_?|multiple_)?(?:choice|option)(?:s|_list)?|endings|candidates|alternatives|选项")
SENTENCE_END, SHORTEST_SENTENCE = re.compile(r"(?<=[.?!] )|(?<=[。？\n])"), 12


def joined_prompt(record: Mapping[str, Any], layout: Layout, question: str) -> str:
    """The context, the question, its input and its choices."""
    try:
        texts = {name: trimmed(_text(record[name], name)) for name in (*layout.before, *layout.after)}
        choices = trimmed(_text(record[layout.choices], layout.choices, "letters")) if layout.choices else ""
    except ValueError as error:
        raise Ambiguous(f"{error}, or say what the prompt is with prompt_template") from None
    sentences = [part.strip() for part in SENTENCE_END.split(question) if len(part) >= SHORTEST_SENTENCE]
    for name, text in texts.items():
        # A question may well quote its context.
        shared = (part for part in sentences if (name in layout.after or part.endswith(("?", "？"))) and part in text)
        if any(shared) and not (holds(text, question) or holds(question, text)):
            raise Ambiguous(f"{name!r} repeats part of {layout.prompt!r}; choose with prompt_column or prompt_template")
    kept: list[str] = []
    for part in filter(None, [*map(texts.get, layout.before), question, *map(texts.get, layout.after)]):
        if not any(holds(other, part) for other in kept):
            kept = [*(other for other in kept if not holds(part, other)), part]
    prompt = "\n".join(kept)
    lines = (rf"\b\w[).:\]、．）]\s*{re.escape(LABEL.sub('', line))}" for line in choices.splitlines())
    return prompt if all(re.search(line, prompt) for line in lines) else f"{prompt}\n{choices}"


def check_choices(record: Mapping[str, Any], layout: Layout, row: Mapping[str, Any], options: Options) -> None:
    """Refuse a prompt that lacks other columns' choices. If it was named, only an answer such as B shows the need."""
    free = [name for name in layout.others if normalize_column_name(name) not in map(root_of, options.named)]
    names = [name for name in free if ONE_CHOICE.fullmatch(normalize_column_name(name))]
    names = names * (len(names) > 1) + [name for name in free if ALL_CHOICES.fullmatch(normalize_column_name(name))]
    if not (names := [name for name in names if not is_blank(record[name])]) or (layout.own and not options.is_load):
        return
    prompt, key = row["prompt"], re.fullmatch(r"\(?([A-J\d])\)?", row["completion"] or "")
    text = prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)
    lines: list[str] = []
    with suppress(ValueError):  # What is not text can be no choice.
        lines += (line.strip() for n in names for line in LABEL.sub("", _text(record[n], n, "lines")).split("\n"))
    key = None if key and key[1] in lines else key
    is_guess = isinstance(prompt, str) and layout.prompt and not (layout.own or options.prompt_column)
    lacks_label = key and key[1].isalpha() and not re.search(rf"(?<![A-Za-z]){key[1]}\b", text)
    is_needed = is_guess or lacks_label or (key and layout.prompt)
    if (lacks_label and layout.prompt) or (is_needed and any(line not in text for line in lines)):
        example = "{question}" + "".join(f" ({name})" * (len(names) > 1) + f" {{{name}}}" for name in names)
        raise Ambiguous(f"the prompt lacks {listing(names)}, which may be choices; use prompt_template={example!r}")


def holds(text: str, part: str) -> bool:
    """A few words, such as the input "very good", may be in a question by chance, so they count only as a line."""
    lines, (text, part) = text.casefold().splitlines(), (" ".join(one.casefold().split()) for one in (text, part))
    if len(part) < 2 * SHORTEST_SENTENCE and not part.endswith((*".?!。？！",)):
        return part in map(str.strip, lines)
    return part in text and not re.match(r"[a-z\d]{2}", part[-1:] + text.partition(part)[2])


def lettered_choices(record: Mapping[str, Any], layout: Layout, options: Options) -> dict[str, str]:
    """The choices that the prompt shows, as each label and its text."""
    slots = [slot[1:3] for slot in Formatter().parse(options.prompt_template or "") if slot[1] and slot[2] != "lines"]
    paths = [path for path, style in slots if style or options.answer_index != "auto" or CHOICES_PATH.search(str(path))]
    for path in filter(None, [layout.choices, *reversed(paths)]):
        with suppress(ValueError):
            if isinstance(value := _as_list(follow(record, path), path), list | Mapping):
                parts = LABEL.split(_text(value, path, "letters"))
                return dict(zip(parts[1::2], map(str.strip, parts[2::2]), strict=True))
    return {}


def fill_template(template: str, record: Mapping[str, Any]) -> str:
    """`{name}` is a column, `{name.key}` a part of one. Text goes in as typed, unless it is known to hold a list."""
    pieces = []
    for literal, path, style, _ in Formatter().parse(template):
        value = follow(record, path) if path else ""
        is_text = isinstance(value, str) or (isinstance(value, dict) and max(map(len, value), default=2) > 1)
        is_choices = not is_text or CHOICES_PATH.search(path or "")
        pieces += [literal, _text(value, str(path), style or ("letters" if is_choices else ""))]
    return "".join(pieces)


def follow(record: Mapping[str, Any], path: str, option: str = "prompt_template") -> Any:
    value: Any = record
    for key in [path] if path in record else re.findall(r"[^.\[\]]+", path):
        wanted, is_json = normalize_column_name(key), isinstance(value, str) and JSON_TEXT.fullmatch(value)
        value = parse_json(value, repr(path)) if is_json else _as_list(value, path)
        if isinstance(value, list) and re.fullmatch(r"-?\d+", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and (found := [n for n in value if normalize_column_name(n) == wanted]):
            value = value[key if key in value else found[0]]
        else:
            has = listing(value) if isinstance(value, Mapping) else brief(value)
            raise ValueError(f"{option} has {{{path}}}, but there is no {key!r} in {has}; name a field that exists")
    return value


def _as_list(value: Any, name: str) -> Any:
    """A list, however it was stored. Anything else is returned as it is."""
    if isinstance(value, str):
        if NUMBERS.fullmatch(value):
            return re.findall(r"[^\s,\[\]]+", value)
        return written_list(value.strip(), name) or value
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _text(value: Any, name: str, style: str = "") -> str:
    if is_blank(value):
        return value if isinstance(value, str) else ""
    value = _as_list(value, name) if style or not isinstance(value, str) else value
    if isinstance(value, Mapping) and {"label", "text"} <= value.keys():
        value = [{"label": label, "text": text} for label, text in zip(value["label"], value["text"], strict=True)]
    elif isinstance(value, Mapping) and style and all(len(label) == 1 for label in value):
        value = [{"label": label, "text": text} for label, text in value.items() if text is not None]
    if not isinstance(value, list):
        return (as_text if style == "letters" else as_content)(value, name)
    is_lettered = style == "letters" or any(isinstance(item, Mapping) and "label" in item for item in value)
    return "\n".join(_choices(value, name) if is_lettered else (as_content(item, name) for item in value))


def _choices(items: Sequence[Any], name: str) -> list[str]:
    if all(isinstance(item, Mapping) and {"label", "text"} <= item.keys() for item in items):
        return [f"({item['label']}) {as_text(item['text'], name)}" for item in items]
    texts = [as_text(item, name) for item in items]
    if len(texts) > len(ascii_uppercase):
        raise ValueError(f"{name!r} has {len(texts)} items, too many to letter; use the template {{{name}:lines}}")
    letters = [found[1].upper() if (found := LETTERED.match(text)) else "" for text in texts]
    if letters == list(ascii_uppercase[: len(texts)]):
        return texts
    return [f"({letter}) {text}" for letter, text in zip(ascii_uppercase, texts, strict=False)]
