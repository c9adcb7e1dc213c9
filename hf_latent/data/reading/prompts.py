"""A prompt from several columns: by the user's template, or by joining the well-known ones."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import Formatter, ascii_uppercase
from typing import Any

from .columns import Layout, Options, listing, normalize_column_name
from .fields import as_text, is_blank, parse_json, written_list
from .records import brief

NUMBERS = re.compile(r"\s*\[\s*-?[\d.]+(?:,\s+-?[\d.]+)+\s*\]\s*")
LETTERED = re.compile(r"\s*\(?([A-Za-z])\s?[).:]")
LABEL = re.compile(r"^ *\(?(\w) ?[).:] *", re.MULTILINE)
CHOICES_PATH = re.compile("choice|option|ending|candidate|alternative", re.IGNORECASE)


def joined_prompt(record: Mapping[str, Any], layout: Layout, question: str) -> tuple[str, list[str]]:
    """The context, the question, its input and its choices; and the columns that hold no text to join."""
    texts, left_out = {}, []
    for name in filter(None, (*layout.before, *layout.after, layout.choices)):
        try:
            texts[name] = _text(record[name], name, lettered=name == layout.choices)
        except ValueError:
            left_out.append(name)
    parts = [*map(texts.get, layout.before), question, *map(texts.get, layout.after)]
    kept: list[str] = []
    for part in filter(None, parts):
        if not any(holds(other, part) for other in kept):
            kept = [*(other for other in kept if not holds(part, other)), part]
    prompt, choices = "\n".join(kept), texts.get(layout.choices or "", "")
    lines = (rf"\b\w[).:\]]\s*{re.escape(LABEL.sub('', line))}" for line in choices.splitlines())
    return prompt if all(re.search(line, prompt) for line in lines) else f"{prompt}\n{choices}", left_out


def holds(text: str, part: str) -> bool:
    """One short word, such as the input "2", may be in a question by chance, so it counts only as a whole line."""
    words, text = part.casefold().split(), text.casefold()
    if len(words) == 1 and len(words[0]) <= 12:
        return words[0] in map(str.strip, text.splitlines())
    text, part = " ".join(text.split()), " ".join(words)
    return part in text and not re.match(r"[a-z\d]{2}", part[-1:] + text.partition(part)[2])


def lettered_choices(record: Mapping[str, Any], layout: Layout, options: Options) -> dict[str, str]:
    """The choices that the prompt shows, as each label and its text."""
    slots = [slot[1] for slot in Formatter().parse(options.prompt_template or "") if slot[1] and not slot[2]]
    paths = [path for path in slots if options.answer_index != "auto" or CHOICES_PATH.search(path)]
    for path in filter(None, [layout.choices, *reversed(paths)]):
        with suppress(ValueError):
            if isinstance(value := _as_list(follow(record, path), path), list | Mapping):
                parts = LABEL.split(_text(value, path, lettered=True))
                return dict(zip(parts[1::2], map(str.strip, parts[2::2]), strict=True))
    return {}


def fill_template(template: str, record: Mapping[str, Any]) -> str:
    """`{name}` is a column, `{name.key}` or `{name[0]}` a part of one. A list is lettered, unless `{name:lines}`."""
    pieces = []
    for literal, path, style, _ in Formatter().parse(template):
        pieces.append(literal)
        if path is not None:
            pieces.append(_text(follow(record, path), path, lettered=style != "lines"))
    return "".join(pieces)


def follow(record: Mapping[str, Any], path: str, option: str = "prompt_template") -> Any:
    value: Any = record
    for key in [path] if path in record else re.findall(r"[^.\[\]]+", path):
        is_json = isinstance(value, str) and re.match(r'\s*(\[\s*)?\{\s*"', value)
        value = parse_json(value, repr(path)) if is_json else _as_list(value, path)
        if isinstance(value, list) and re.fullmatch(r"-?\d+", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and (
            found := [n for n in value if n == key]
            or [n for n in value if normalize_column_name(n) == normalize_column_name(key)]
        ):
            value = value[found[0]]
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


def _text(value: Any, name: str, lettered: bool = False) -> str:
    if is_blank(value):
        return ""
    # An input such as "[3, 1, 2]" or '["b", "a"]' is text that the question is about.
    value = _as_list(value, name) if lettered or not isinstance(value, str) else value
    if isinstance(value, Mapping) and {"label", "text"} <= value.keys():
        value = [{"label": label, "text": text} for label, text in zip(value["label"], value["text"], strict=True)]
    elif isinstance(value, Mapping) and lettered and all(len(label) == 1 for label in value):
        value = [{"label": label, "text": text} for label, text in value.items() if text is not None]
    if not isinstance(value, list):
        return as_text(value, name).strip()
    return "\n".join(_choices(value, name) if lettered else (as_text(item, name) for item in value))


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
