"""One cell as text or as a list of steps, whether it was stored as text, a number, a list or a list's text."""

import ast
import json
import numbers
import re
from collections.abc import Mapping
from decimal import Decimal
from itertools import pairwise
from typing import Any

from ..sentences import split_sentences, trimmed
from .columns import Options
from .records import TOO_DEEP, brief

EQUATION = re.compile(r"<<(?:(?!<<|>>).)+>>")
# Only arithmetic with its result, or anything whose result is then repeated, so that "x<<2 == y>>1" stays.
CALCULATION = re.compile(r"<<(?!\s)[-+*/^%$().,\d xX×÷e]+=[-+*/%$.,\d e]*[\d.%]>>|<<[^<>]+=(-?[\d.,]+)>>(?=\1)")
THOUGHT_TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning")}
THOUGHT_TAGS["<|begin_of_thought|>"] = "<|end_of_thought|>"
QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
BLANK_LINES, LINE_END = re.compile(r"\n\s*\n"), re.compile(r"\n(?:\s*\n)?")


def is_blank(value: Any) -> bool:
    """Missing, or empty in the way of text or of pandas (NaN)."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def as_text(value: Any, column: str) -> str:
    """Text unchanged; a number in plain digits, so that 72, 72.0 and 7.2e1 are all "72"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, (numbers.Real, Decimal)):
        raise ValueError(f"{column!r} holds {brief(value)}, not text or a number; store it as text")
    number = Decimal(getattr(value, "written", None) or str(value))
    if not number.is_finite():
        raise ValueError(f"{column!r} holds {value}, not a finite number; store it as text if it is meant")
    if abs(number.adjusted()) > 400:
        return str(number)
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def as_content(value: Any, column: str) -> str:
    """Likewise, but an object, or a list of objects, becomes JSON text."""
    items = value if isinstance(value, list) and value else [value]
    return to_json(value) if all(isinstance(item, Mapping) for item in items) else as_text(value, column)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda part: getattr(part, "tolist", part.__str__)())


def only_item(value: Any) -> Any:
    """The text or number in a list of one. Anything else is returned as it is."""
    items = value.tolist() if getattr(value, "ndim", 0) == 1 else value
    return items[0] if isinstance(items, list | tuple) and len(items) == 1 and not isinstance(items[0], dict) else items


def best_scored(value: Any, column: str) -> Any:
    """In a column of scores, the one answer that scores 1 where the others score 0. Else `value` as it is."""
    scores = list(value.values()) if isinstance(value, dict) and column.casefold().endswith("scores") else []
    return list(value)[scores.index(1)] if scores.count(1) == 1 and scores.count(0) == len(scores) - 1 > 0 else value


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error}); store it as JSON") from None


def as_steps(value: Any, column: str, options: Options) -> list[str]:
    if is_blank(value):
        return []
    if isinstance(value, str):
        listed = written_list(value.strip(), column)
        if listed is None:
            return split_steps(value, options.step_separator)
        value = listed
    if hasattr(value, "tolist"):
        value = value.tolist()
    items = value if isinstance(value, (list, tuple)) else [value]
    return [step for item in items if (step := as_text(item, column)).strip()]


def written_list(text: str, column: str) -> list[str] | None:
    """A list of strings as JSON, Python or NumPy prints it into a cell; None for any other text."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    between = QUOTED.sub("", text[1:-1]).replace(",", " ").split()
    if between == ["..."] and QUOTED.search(text):
        raise ValueError(f"{column!r} is a list that was printed with '...' for its middle; export it as JSON")
    if between:
        return None
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        # One at a time: NumPy writes no commas, and Python would join the neighbours into one string.
        return [ast.literal_eval(item) for item in QUOTED.findall(text)]
    except (SyntaxError, ValueError):
        raise ValueError(f"{column!r} is a list with a broken escape: {brief(text)}; export it as JSON") from None


def split_steps(trace: str, separator: str | None, by_lines: bool = False) -> list[str]:
    """Split on the separator; else into bare <<...>> items; else after blank lines; else, or `by_lines`, on lines.

    In the last two cases, the steps joined by line breaks are the trace.
    """
    trace = trimmed(trace.replace("\r\n", "\n"))
    if separator:
        return [step for part in trace.split(separator) if (step := trimmed(part))]
    if only_equations(trace):
        return EQUATION.findall(trace)
    if "\n" not in trace and CALCULATION.search(trace):
        # An annotation can show where a sentence ends, and is about to be dropped.
        return split_sentences(trace)
    ending = BLANK_LINES if not by_lines and BLANK_LINES.search(trace) else LINE_END
    starts = [0, *(found.end() for found in ending.finditer(trace)), len(trace) + 1]
    return [trace[start : end - 1] for start, end in pairwise(starts) if trace]


def only_equations(text: str) -> bool:
    return text.lstrip().startswith("<<") and not EQUATION.sub("", text).strip()


def without_annotations(step: str) -> str:
    """Prose without its calculator annotations. A step that is only equations stays."""
    if "<<" not in step or only_equations(step):
        return step
    return step.replace(step.strip(), CALCULATION.sub("", step).strip())


def split_final_answer(text: str) -> tuple[str, str] | None:
    """The working and the answer of a text whose last line ends in "#### answer"."""
    working, marker, answer = text.rstrip().rpartition("####")
    if not marker or "\n" in answer.strip() or working.endswith("#") or answer.startswith(("\n", "\r")):
        return None
    return working, answer.strip()


def split_thinking(text: str) -> tuple[str, str]:
    """The reasoning and the answer. The opening tag may be missing, as when a chat template wrote it."""
    unopened = "<thinking>" if "</think>" not in text else "<think>"
    opening = next((tag for tag in THOUGHT_TAGS if text.lstrip().startswith(tag)), unopened)
    thinking, closed, answer = text.partition(THOUGHT_TAGS[opening])
    if not closed or (opening not in thinking and thinking.endswith((*"'\"`",)) and answer[:1] == thinking[-1]):
        if text.lstrip().startswith(opening):
            raise ValueError(f"{opening} is never closed, so the text has no answer; close it or remove the row")
        return "", text
    thinking = thinking.lstrip().removeprefix(opening) if opening in thinking else thinking
    if opening in thinking or closed in answer:
        raise ValueError(f"the {opening} tags are not one block at the start; put all reasoning in one, there")
    return trimmed(thinking), trimmed(answer)
