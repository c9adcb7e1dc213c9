"""Whether an answer is right: numbers by value, choices by their letter, and text as text."""

import functools
import importlib
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from decimal import Decimal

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
    return re.sub(r" ?([-+*/^=<>]) ?", r"\1", text)


def _letter(text: str) -> str | None:
    choice = CHOICE.fullmatch(text)
    return choice[1] if choice and not SECOND_CHOICE.search(text) else None


def _value(text: str) -> Decimal | None:
    return Decimal(re.sub(r"[$€£,]", "", text).replace("--", "")) if NUMBER.fullmatch(text) else None


def is_correct(answer: str, reference: str) -> bool:
    """The default scorer: numbers by value, choices by letter, LaTeX without its typesetting, and text as text.

    Args:
        answer: What the model wrote.
        reference: The right answer.

    Returns:
        Whether they are the same answer.
    """
    given, expected = _normal(answer), _normal(reference)
    if _compact(given) == _compact(expected):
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
