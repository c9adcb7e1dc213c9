"""Whether an answer is right: numbers by value, choices by their letter, and text as text."""

import functools
import importlib
import json
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

Scorer = Callable[[str, str], float]

NUMBER = re.compile(r"-?[$€£]?-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,4})?|-?[$€£]?\.\d+")
# Words that change the number before them, and so are no unit.
LARGE = r"dozen|hundred|thousand|\w*illion|(?:k|pi|π|factorial|half|halves)\b"
SCALES = rf"{LARGE}|(?:m|squared|cubed)\b"
FRACTIONS = r"(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?\b"
# One number with only its unit after it, as in "72 clips". A sentence may well deny the number in it.
QUANTITY = re.compile(rf"({NUMBER.pattern})(?:\s?%|\s(?!{SCALES}|{FRACTIONS})[^\W\d]+)?")
# A letter, and perhaps the choice's text. That must not name a second choice, or go on as a formula.
CHOICE = re.compile(r"\(?([a-z])(?:\)(?:-?[\d$].*| .*)?|[.:](?: .*)?)?")
SECOND_CHOICE = re.compile(r".(?:\([a-z]\)|\W[a-z]\)|\b(?:or|and|no|not),? [a-z](?:$|[ .,]))|^\S+ (?:[+*/^=]|- [\d(])")
# A reference's unit, where its notation marks it as one: "9 (apples)", or "36\text{ square units}".
MARKED_UNIT = re.compile(r"(.*[\d}])(?: \(([^\W\d_]+(?:[ /-][^\W\d_]+)*)\)|\s?\\(?:text|mbox)\{ ([a-z ]+)\}(\^[23])?)")
# Words that change the number, and single letters that are more often variables than units.
NO_UNIT = re.compile(
    rf"\b(?:{LARGE}|{FRACTIONS}|(?:tens|or|and|more|less)\b|^(?:squared|cubed)$|[a-fijn-rt-z]\b(?![ /-]))"
)
LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mbox)\{([^{}]*)\}")
SAME_IN_LATEX = (
    (r",\\!\s?|\{,\}", ","),
    (r"(?<=\d)\\[,;](?=\d)(?!\d{3}\b)", " "),
    (r"\\[!,;]|\\(?:left|right)(?![a-z])", ""),
    (r"\^\{?\\circ\}?", "°"),
    (r"\\([$%])", r"\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"([_^])\{(\w)\}(?!\d)", r"\1\2"),
)
WORD, ARTICLES = re.compile(r"-?\d+(?:[.,]\d+)*|\w+"), {"a", "an", "the"}
FRACTION = re.compile(r"(-?)(?:(\d{1,99})/([1-9]\d{0,99})|\\frac\{(\d{1,99})\}\{([1-9]\d{0,99})\})")
FLOAT_DIGITS = (16, 17)
ALGEBRA = re.compile(r"[-+*/^(){}.\s\da-z\\]+")
EXPRESSION = re.compile(r"[-+*/^(){}.,$%=\s\d\\]*(?:\\[a-z]+[-+*/^(){}.,$%=\s\d]*)*")


def _normal(text: str) -> str:
    """Without case, spacing, a closing full stop, and the LaTeX that only sets the type."""
    text = " ".join(text.split()).casefold().removesuffix(".")
    for opening, closing in (("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\boxed{", "}")):
        inner = text.removeprefix(opening).removesuffix(closing)
        if len(inner) == len(text) - len(opening + closing) > 0 and opening not in inner:
            text = inner.strip()
    for pattern, replacement in SAME_IN_LATEX if "\\" in text or "{" in text else ():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _compact(text: str) -> str:
    """Without `\\text`, and without the spaces around operators, or after the commas of a tuple."""
    text = " ".join(LATEX_TEXT.sub(r"\1", text).split())
    text = text.replace(", ", ",") if text.startswith(("(", "[")) else text
    text = re.sub(r" ?([-+*/^=<>]) ?", r"\1", text)
    if re.search(r"[-+*/^=_\\]", text) and not re.search(r"(?<![\\a-z])[a-z]{3}", text):
        # In a formula, only a space between two numbers says anything.
        text = re.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", re.sub(r"(?<![\d,]) | (?!\d)", "", text))
    return text


def _letter(text: str) -> str | None:
    choice = CHOICE.fullmatch(text)
    return choice[1] if choice and not SECOND_CHOICE.search(text) else None


def _value(text: str) -> Decimal | Fraction | None:
    if found := FRACTION.fullmatch(text):
        return Fraction(int(found[1] + (found[2] or found[4])), int(found[3] or found[5]))
    is_number = len(text) < 4000 and NUMBER.fullmatch(text)
    return Decimal(re.sub(r"[$€£,]", "", text).replace("--", "")) if is_number else None


def is_correct(answer: str, reference: str) -> bool:
    """The default scorer: numbers, formulas and JSON by value, choices by letter, and text as text.

    Args:
        answer: What the model wrote.
        reference: The right answer.

    Returns:
        Whether they are the same answer.
    """
    given, expected = _normal(answer), _normal(reference)
    if _compact(given) == _compact(expected):
        return True
    if (stored := _json(expected)) is not None and _json(given) == stored:
        return True
    marked = MARKED_UNIT.fullmatch(expected)
    if marked and not NO_UNIT.search(unit := marked[2] or marked[3]):
        # The answer may leave the unit out, but must not have another, in letters or as a sign.
        written = re.escape(unit.removesuffix("s")) + "s?" if len(unit) > 3 else re.escape(unit)
        bare = re.sub(rf" \(?{written}{re.escape(marked[4] or '')}\)?$", "", LATEX_TEXT.sub(r"\1", given))
        bare = bare.removeprefix("$") if unit.startswith("dollar") else bare
        return not re.search(r"(?<![\\a-z])[^\W\d]|[$€£%°]", bare) and is_correct(bare, marked[1])
    if given.endswith("°") != expected.endswith("°"):
        angle, other = (given, expected) if given.endswith("°") else (expected, given)
        return re.fullmatch(r"[-\d.]+(?: degrees)?", other) is not None and is_correct(other, angle.removesuffix("°"))
    given, expected = (" ".join(LATEX_TEXT.sub(r"\1", text).split()) for text in (given, expected))
    if re.fullmatch(r"\(?[a-z]\)?", expected):
        return _letter(given) == expected.strip("()")
    if re.fullmatch(r"\(?[a-z]\)?", given) and re.match(r"\(?[a-z]\)[ \w]", expected):
        return _letter(expected) == given.strip("()")
    quantity = QUANTITY.fullmatch(given)
    number, value = _value(quantity[1] if quantity else given), _value(expected)
    if number is not None and value is not None:
        return _agree(number, value) or _agree(value, number)
    if max(len(given), len(expected)) >= 200:
        return False
    # Beside LaTeX, x^12 could be x^1 and then 2.
    is_unclear = "{" in given + expected and re.search(r"\^\d\d", f"{given} {expected}")
    if _is_algebra(given) and _is_algebra(expected) and not is_unclear:
        return _same_expression(given, expected, has_units=False)
    is_math = all(re.search(r"[\d\\]", text) and EXPRESSION.fullmatch(text) for text in (given, expected))
    return is_math and bool(re.search(r"[/\\]", given + expected)) and _same_expression(given, expected)


def _agree(written: Decimal | Fraction, exact: Decimal | Fraction) -> bool:
    """Whether `written` is `exact`, or is it rounded to at least two decimals and two significant digits."""
    gap = abs(Fraction(written) - Fraction(exact))
    if isinstance(exact, Decimal) and len(exact.as_tuple().digits) in FLOAT_DIGITS and abs(exact) < 10**9:
        # A stored float, such as 0.30000000000000004.
        gap = min(gap, abs(Fraction(written) - Fraction(f"{exact:.14g}")))
    if not gap or not isinstance(written, Decimal):
        return not gap
    _, digits, exponent = written.as_tuple()
    return len(digits) >= 2 and int(exponent) <= -2 and 2 * gap <= Fraction(10) ** int(exponent)


def _json(text: str) -> object:
    """An object or an array, with each number in a tuple so that true is not 1. None for any other text."""
    text = re.sub(r"^```(?:json)? ?| ?```$", "", text)
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError, ArithmeticError):
            return json.loads(text, parse_int=lambda n: (Decimal(n),), parse_float=lambda n: (Decimal(n),))
    return None


def _is_algebra(text: str) -> bool:
    """A formula in single letters. Neither a route such as "a-b-c", nor a number with its unit, is one."""
    bare = re.sub(r"\\[a-z]+", "\\\\", text)
    has_variable = re.search("[a-z]", bare) and not re.search(r"[a-z]{3}|[a-z]\d", bare)
    return bool(has_variable and ALGEBRA.fullmatch(bare) and re.search(r"[+*/^\\]|\d.*-|-.*\d", bare))


def _same_expression(given: str, expected: str, has_units: bool = True) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limit uses signals, which only the main thread may set.
    limit = 2 if threading.current_thread() is threading.main_thread() else None
    options: dict[str, Any] = {"parsing_timeout": limit}
    if not has_units:
        latex = LatexExtractionConfig()
        kept = replace(latex.normalization_config, units=False)
        options["extraction_config"] = [replace(latex, normalization_config=kept)]
    gold, target = (parse(f"${text.strip('$')}$", **options) for text in (expected, given))
    return verify(gold, target, timeout_seconds=limit)


def has_label(answer: str, reference: str) -> bool:
    """The scorer `label`, for classification.

    Args:
        answer: What the model wrote, such as "Yes, because ...".
        reference: The right label.

    Returns:
        Whether the answer is the label, or opens with it and then a mark that ends a clause.
    """
    label, opening = _normal(reference), re.split(r"[.,:;!](?:\s|$)|\n", answer.strip(), maxsplit=1)[0]
    return _normal(answer) == label or _normal(opening).strip("*\"'") == label


def token_f1(answer: str, reference: str) -> float:
    """The scorer `f1`, for answers of a sentence: SQuAD's F1 over words, without case, punctuation and articles.

    Args:
        answer: What the model wrote.
        reference: The right answer.

    Returns:
        The harmonic mean of precision and recall, from 0 to 1.
    """
    given, expected = (Counter(WORD.findall(text.casefold())) for text in (answer, reference))
    if expected.keys() - ARTICLES:
        given, expected = (
            Counter({w: n for w, n in words.items() if w not in ARTICLES}) for words in (given, expected)
        )
    return (
        2 * (given & expected).total() / total
        if (total := given.total() + expected.total())
        else float(answer == reference)
    )


def load_scorer(name: str | None) -> Scorer:
    """`label`, `f1`, or the user's `module:function`, from an answer and its reference to a score from 0 to 1."""
    if built_in := {None: is_correct, "label": has_label, "f1": token_f1}.get(name):
        return built_in
    module, _, function = str(name).partition(":")
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    try:
        scorer = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load the scorer {name!r} ({error}); give label, f1 or module:function") from error

    @functools.wraps(scorer)
    def checked(answer: str, reference: str) -> float:
        score = scorer(answer, reference)
        if not hasattr(score, "__float__") or not 0 <= score <= 1:
            raise ValueError(f"the scorer {name} returned {score!r}, but must return a score from 0 to 1")
        return float(score)

    return checked
