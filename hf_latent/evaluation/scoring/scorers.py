"""Whether an answer is right: numbers by value, choices by their letter, and text as text."""

import functools
import importlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from .formulas import NUMBER, agree, same_formula, value_of, with_exponent
from .notation import HAN, bare, compact, fixed_parts, without_text_marks

Scorer = Callable[[str, str], float]

# Words that change the number before them, and so are no unit.
LARGE = r"dozen|hundred|thousand|\w*illion|(?:k|bn|lakhs?|crores?|pi|factorial|half|halves)\b"
SCALES = rf"{LARGE}|(?:m|squared|cubed|(?-i:[a-fijn-rt-z]))\b|\w*(?:[万亿百十半多成折或不以]|千(?![克米])|分之|左右)"
FRACTIONS = r"(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?\b"
# One number with only its unit after it, as in "72 clips". A sentence may well deny the number in it.
QUANTITY = re.compile(
    rf"({NUMBER.pattern})(?:\s?%|(?:\s|(?=[{HAN}]{{1,4}}$))(?!{SCALES}|{FRACTIONS})[^\W\d]+(?:/[a-z]+)?)?",
    re.IGNORECASE,
)
WITH_UNIT = re.compile(rf"({NUMBER.pattern}) ?((?:°|[^\W\d])[^\d]{{0,20}}\d?)")
UNITS_OF = {"$": "dollar|usd|美元", "€": "eur|欧元", "£": "pound|gbp|英镑", "¥": "yen|yuan|元|日元", "%": "percent"}
CURRENCY, NAMED = re.compile("[$€£¥%]"), re.compile(r"([a-zA-Z]) ?= ?([^=]+)")
# A letter, and perhaps the choice's text. That must not name a second choice, or go on as a formula.
CHOICE = re.compile(rf"(?:option |选项?)?\(?([a-z])(?:\)(?:-?[\w$].*| .*)?|[.:](?: .*)?|[.:,][{HAN}].*)?")
SECOND_CHOICE = re.compile(
    r".(?:\([a-z]\)|\W[a-z][):]|\b(?:or|and|no|not|maybe),? [a-z](?:$|[ .,])|[或和][a-z])"
    r"|^\S+ (?:[+*/^=]|- [\d(])|\)[a-z]{1,2}$"
)
# Later letters that stand alone are as often variables or units, whose case counts.
USUAL_CHOICES = "abcde"
# A reference's unit, where its notation marks it as one: "9 (apples)", or "36\text{ square units}".
MARKED_UNIT = re.compile(
    r"(.*[\d}])(?: \(([^\W\d_]+(?:[ /-][^\W\d_]+)*)\)|\s?\\(?:text|mbox)\{ ([a-zA-Z ]+)\}(\^[23])?)"
)
# Words that change the number, and single letters that are more often variables than units.
NO_UNIT = re.compile(
    rf"\b(?:{LARGE}|{FRACTIONS}|(?:tens|or|and|more|less)\b|^(?:squared|cubed)$|[a-fijn-rt-z]\b(?![ /-]))"
)
# Scripts that put no space between words count by the character.
UNSPACED = f"{HAN}\u3400-\u4dbf\u3040-\u30fa\u0e00-\u0eff"
# The vowel signs of Indian scripts are no letters to `re`.
WORD = re.compile(rf"-?\d+(?:[.,]\d+)*|[{UNSPACED}<>=+#]|(?:[^\W{UNSPACED}]|[\u0900-\u0963\u0980-\u0dff])+")
ARTICLES = {"a", "A", "an", "the"}


def is_correct(answer: str, reference: str) -> bool:
    """The default scorer: numbers, formulas and JSON by value, choices by letter, and text as text.

    Args:
        answer: What the model wrote.
        reference: The right answer.

    Returns:
        Whether they are the same answer.
    """
    if (stored := read_json(reference)) is not None and (written := read_json(answer)) is not None:
        return written == stored
    given, expected = bare(answer), bare(reference)
    if compact(given) == compact(expected):
        return fixed_parts(answer) == fixed_parts(reference)
    names = NAMED.fullmatch(given), NAMED.fullmatch(expected)
    if any(names) and len({name[1] for name in names if name}) == 1:
        given, expected = (name[2] if name else text for name, text in zip(names, (given, expected), strict=True))
        return given == expected if len(given) == len(expected) == 1 else is_correct(given, expected)
    marked = MARKED_UNIT.fullmatch(expected)
    if marked and not NO_UNIT.search((marked[2] or marked[3]).lower()):
        return _has_quantity(without_text_marks(given), marked[1], marked[2] or marked[3], marked[4] or "")
    if given.endswith("°") != expected.endswith("°"):
        angle, other = (given, expected) if given.endswith("°") else (expected, given)
        return re.fullmatch(r"[-\d.]+(?: degrees)?", other) is not None and is_correct(other, angle.removesuffix("°"))
    given, expected = without_text_marks(given), without_text_marks(expected)
    if any(re.fullmatch(r"\(?[a-zA-Z]\)?", text) for text in (given, expected)):
        return _same_choice(given, expected)
    return _same_number(given, expected)


def _same_number(given: str, expected: str) -> bool:
    own, wanted = (WITH_UNIT.fullmatch(with_exponent(text)) for text in (given, expected))
    if wanted and value_of(with_exponent(expected)) is None:
        if own and compact(f"1 {own[2]}") == compact(f"1 {wanted[2]}"):
            return _same_number(own[1], wanted[1])
        if not own and re.fullmatch(f"[{HAN}]+", wanted[2]) and QUANTITY.fullmatch(expected):
            return _same_number(given, wanted[1])
    quantity = QUANTITY.fullmatch(with_exponent(given))
    number = value_of(quantity[1] if quantity else given)
    value = value_of(with_exponent(expected).removesuffix("%").rstrip())
    if number is None or value is None:
        return same_formula(given, expected)
    signs = set(CURRENCY.findall(given + expected))
    if "%" in signs and re.search(r"\d/|\\frac", given + expected):
        return same_formula(given.replace("%", "\\%"), expected.replace("%", "\\%"))
    unit = with_exponent(given)[quantity.end(1) :].strip(" %").lower() if quantity else ""
    has_other_unit = unit and any(sign not in given and not re.match(UNITS_OF[sign], unit) for sign in signs)
    return len(signs) < 2 and not has_other_unit and (agree(number, value) or agree(value, number))


def _has_quantity(given: str, number: str, unit: str, power: str) -> bool:
    """The answer may leave the unit out, but must not have another, in letters or as a sign."""
    written = f"(?i:{re.escape(unit.removesuffix('s'))}s?)" if len(unit) > 3 else re.escape(unit)
    left = re.sub(rf" \(?{written}{re.escape(power)}\)?$", "", given)
    left = with_exponent(left.removeprefix("$") if unit.startswith("dollar") else left)
    return not re.search(r"(?<![\\a-z])(?!e-?\d)[^\W\d]|[$€£¥%°]", left) and is_correct(left, number)


def _same_choice(given: str, expected: str) -> bool:
    """One of them is a letter. A reference with text must set its letter apart."""
    if len(given) == len(expected) == 1:
        return given.lower() == expected.lower() in USUAL_CHOICES
    if not re.match(r"\(?[a-zA-Z](?:$|\)(?:$|[ \w]))|[A-E]\. ", expected):
        return False
    letters = (CHOICE.fullmatch(text) for text in (given.lower(), expected.lower()) if not SECOND_CHOICE.search(text))
    found = [letter[1] for letter in letters if letter]
    return len(found) == 2 and found[0] == found[1]


def read_json(text: str) -> object:
    """An object or an array, with each number in a tuple so that true is not 1. None for any other text."""
    text = text.strip().removesuffix(".").removeprefix("```json").strip("`").strip()
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError, ArithmeticError):
            return json.loads(text, parse_int=lambda n: (Decimal(n),), parse_float=lambda n: (Decimal(n),))
    return None


def has_label(answer: str, reference: str) -> bool:
    """The scorer `label`, for classification.

    Args:
        answer: What the model wrote, such as "Yes, because ...".
        reference: The right label.

    Returns:
        Whether the answer is the label, or opens with it and then a mark that ends a clause.
    """
    opening = re.split(r"[.,:;!]\**(?:\s|$)|[\n。，：；！]", answer.strip(), maxsplit=1)[0]
    forms = bare(answer).casefold(), bare(opening).casefold().strip("*\"'")
    is_letter = re.fullmatch(r"\(?[A-Z]\)?", reference)
    return bare(reference).casefold() in forms or bool(is_letter and _same_choice(bare(answer), reference))


def _words(text: str) -> Counter[str]:
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\w)'", "", bare(text))
    return Counter(map(compact, WORD.findall(text)))


def token_f1(answer: str, reference: str) -> float:
    """The scorer `f1`, for a sentence: SQuAD's F1 over words, without punctuation, articles and plain words' case.

    In Chinese, Japanese and Thai each character counts as a word.

    Args:
        answer: What the model wrote.
        reference: The right answer.

    Returns:
        The harmonic mean of precision and recall, from 0 to 1.
    """
    given, expected = map(_words, (answer, reference))
    if expected.keys() - ARTICLES:
        given, expected = (
            Counter({w: n for w, n in words.items() if w not in ARTICLES}) for words in (given, expected)
        )
    return (
        2 * (given & expected).total() / total
        if (total := given.total() + expected.total())
        else float(answer == reference)
    )


def import_function(name: str, what: str, forms: str) -> Callable[..., Any]:
    """A user's `module:function`, which may be in the working folder."""
    module, _, function = name.partition(":")
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load the {what} {name!r} ({error}); give {forms}") from error


def load_scorer(name: str | None) -> Scorer:
    """`label`, `f1`, or the user's `module:function`, from an answer and its reference to a score from 0 to 1."""
    if built_in := {None: is_correct, "label": has_label, "f1": token_f1}.get(name):
        return built_in
    scorer = import_function(str(name), "scorer", "label, f1 or module:function")

    @functools.wraps(scorer)
    def checked(answer: str, reference: str) -> float:
        score = scorer(answer, reference)
        if not hasattr(score, "__float__") or not 0 <= score <= 1:
            raise ValueError(f"the scorer {name} returned {score!r}, but must return a score from 0 to 1")
        return float(score)

    return checked
