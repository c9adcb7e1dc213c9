"""Whether an answer is right: numbers by value, choices by their letter, and text as text."""

import functools
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable
from decimal import Decimal

Scorer = Callable[[str, str], float]

NUMBER = re.compile(r"-?[$€£]?-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,4})?|-?[$€£]?\.\d+")
# Words that change the number before them, and so are no unit.
SCALES = r"dozen|hundred|thousand|\w*illion|(?:[km]|pi|π|squared|cubed|factorial|half|halves)\b"
FRACTIONS = r"(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?\b"
# One number with only its unit after it, as in "72 clips". A sentence may well deny the number in it.
QUANTITY = re.compile(rf"({NUMBER.pattern})(?:\s?%|\s(?!{SCALES}|{FRACTIONS})[^\W\d]+)?")
CHOICE = re.compile(r"\(?([a-j])(?:[).:](?:\s.*)?)?", re.DOTALL)
EXPRESSION = re.compile(r"[-+*/^(){}.,$%=\s\d\\]*(?:\\[a-z]+[-+*/^(){}.,$%=\s\d]*)*")


def _normal(text: str) -> str:
    return " ".join(text.split()).casefold().removesuffix(".")


def _value(text: str) -> Decimal | None:
    return Decimal(re.sub(r"[$€£,]", "", text).replace("--", "")) if NUMBER.fullmatch(text) else None


def is_correct(answer: str, reference: str) -> bool:
    given, expected = _normal(answer), _normal(reference)
    if given == expected:
        return True
    if re.fullmatch(r"\(?[a-j]\)?", expected):
        choice = CHOICE.fullmatch(given)
        return choice is not None and choice[1] == expected.strip("()")
    if (value := _value(expected)) is not None and (quantity := QUANTITY.fullmatch(given)):
        return _value(quantity[1]) == value
    is_math = all(
        len(text) < 200 and re.search(r"[\d\\]", text) and EXPRESSION.fullmatch(text) for text in (given, expected)
    )
    return is_math and bool(re.search(r"[/\\]", given + expected)) and _same_expression(given, expected)


def _same_expression(given: str, expected: str) -> bool:
    from math_verify import parse, verify

    # Its time limit uses signals, which only the main thread may set.
    limit = 2 if threading.current_thread() is threading.main_thread() else None
    gold, target = (parse(f"${text.strip('$')}$", parsing_timeout=limit) for text in (expected, given))
    return verify(gold, target, timeout_seconds=limit)


def load_scorer(name: str | None) -> Scorer:
    """The user's `module:function`, which takes an answer and its reference, and returns a score from 0 to 1."""
    if name is None:
        return is_correct
    module, _, function = name.partition(":")
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    try:
        scorer = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load the scorer {name!r} ({error}); give it as module:function") from error

    @functools.wraps(scorer)
    def checked(answer: str, reference: str) -> float:
        score = scorer(answer, reference)
        if not hasattr(score, "__float__") or not 0 <= score <= 1:
            raise ValueError(f"the scorer {name} returned {score!r}, but must return a score from 0 to 1")
        return float(score)

    return checked
