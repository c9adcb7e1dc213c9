"""A prompt from several columns: by the user's template, or by joining the well-known ones."""

import re
from collections.abc import Mapping, Sequence
from string import Formatter, ascii_uppercase
from typing import Any

from .columns import Layout, listing, normalize_column_name
from .fields import as_text, is_blank, written_list
from .records import brief

NUMBERS = re.compile(r"\s*\[\s*-?[\d.]+(?:,\s+-?[\d.]+)+\s*\]\s*")
LETTERED = re.compile(r"\s*\(?([A-Za-z])\s?[).:]")


def joined_prompt(record: Mapping[str, Any], layout: Layout, question: str) -> tuple[str, list[str]]:
    """The context, the question, its input and its choices; and the columns that hold no text to join."""
    texts, left_out = {}, []
    for name in filter(None, (*layout.before, *layout.after, layout.choices)):
        try:
            text = _text(record[name], name, lettered=name == layout.choices)
        except ValueError:
            left_out.append(name)
        else:
            texts[name] = "" if _holds(question, text) else text
    parts = [*map(texts.get, layout.before), question, *map(texts.get, (*layout.after, layout.choices or ""))]
    return "\n".join(filter(None, parts)), left_out


def _holds(question: str, part: str) -> bool:
    # A short part, such as the input "2", may well be in the question by chance.
    return len(part) > 40 and part in question


def fill_template(template: str, record: Mapping[str, Any]) -> str:
    """`{name}` is a column, `{name.key}` or `{name[0]}` a part of one. A list is lettered, unless `{name:lines}`."""
    pieces = []
    for literal, path, style, _ in Formatter().parse(template):
        pieces.append(literal)
        if path is not None:
            pieces.append(_text(_follow(record, path), path, lettered=style != "lines"))
    return "".join(pieces)


def _follow(record: Mapping[str, Any], path: str) -> Any:
    value: Any = record
    for key in [path] if path in record else re.findall(r"[^.\[\]]+", path):
        value = _as_list(value, path)
        if isinstance(value, list) and key.isdigit() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and (
            found := [n for n in value if n == key]
            or [n for n in value if normalize_column_name(n) == normalize_column_name(key)]
        ):
            value = value[found[0]]
        else:
            has = listing(value) if isinstance(value, Mapping) else brief(value)
            raise ValueError(
                f"prompt_template has {{{path}}}, but there is no {key!r} in {has}; name a field that exists"
            )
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
        raise ValueError(
            f"{name!r} has {len(texts)} items, too many to letter; use prompt_template with {{{name}:lines}}"
        )
    letters = [found[1].upper() if (found := LETTERED.match(text)) else "" for text in texts]
    if letters == list(ascii_uppercase[: len(texts)]):
        return texts
    return [f"({letter}) {text}" for letter, text in zip(ascii_uppercase, texts, strict=False)]
