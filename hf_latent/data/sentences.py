"""A paragraph of reasoning as sentences, so that a chain which was written as prose still has steps."""

import re
from itertools import pairwise

from sentencex import segment

# The splitter takes words such as "May", "sat" and "min" for abbreviations. Before a capital, only a title or an
# initial is one.
MISSED_END = re.compile(
    r"(?:(?<=\w\w\. )|(?<= [a-z]\. ))(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|vs)\. )"
    r"(?<!\b(?:Mrs|Rev|Sgt|Gen)\. )(?<!\bProf\. )(?=[A-Z])"
)
# A calculation's result and then a capital, where the writer left the full stop out.
AFTER_RESULT = re.compile(r"<<[^<>]+>>\$?[-\d.,/]+%? (?=[A-Z][a-z]* [^<]{0,300}<<)")
# A piece that cannot stand alone: the number of a list item, or what follows a factorial sign.
LIST_NUMBER = re.compile(r"\s*\(?\d{1,2}[.)]\s*")
CONTINUATION = re.compile(r"[=+*/^×÷≈<>,)\]}](?!<)|\\(?:cdot|times|right)")
# A dollar sign that opens no amount, and so opens or closes a formula.
FORMULA_MARK = re.compile(r"(?<!\\)\$(?! ?\.?\d)")

# A formula that is still open after this many characters is never closed.
LONGEST_SENTENCE = 4000


def trimmed(text: str) -> str:
    """Without the white space around it, but for the first line's indentation. One space is none."""
    lead = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return (lead if lead != " " and not lead.strip(" \t") else "") + text.strip() if text.strip() else ""


def split_sentences(paragraph: str) -> list[str]:
    """The sentences of `paragraph`, with no text lost. `Mr. Li pays $2.50.` is one."""
    sentences: list[str] = []
    pieces = (part for found in segment("en", paragraph) for part in MISSED_END.split(found))
    for piece in (part for found in pieces for part in _split_after_results(found)):
        if sentences and _continues(sentences[-1], piece):
            sentences[-1] += piece
        else:
            sentences.append(piece)
    return [text for sentence in sentences if (text := sentence.strip())]


def _split_after_results(text: str) -> list[str]:
    cuts = [0, *(found.end() for found in AFTER_RESULT.finditer(text)), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def _continues(before: str, piece: str) -> bool:
    if len(before) > LONGEST_SENTENCE:
        return False
    in_formula = FORMULA_MARK.search(before) is not None and len(re.findall(r"(?<!\\)\$", before)) % 2 == 1
    in_brackets = any(before.count(left) > before.count(right) for left, right in (("\\[", "\\]"), ("\\(", "\\)")))
    return in_formula or in_brackets or bool(LIST_NUMBER.fullmatch(before) or CONTINUATION.match(piece))


def training_steps(steps: list[str]) -> list[str]:
    """A row's steps, for the ways of training that need some. A lone one is split, unless it is indented as code is."""
    if len(steps) == 1 and not re.search(r"^(?:  |\t)", steps[0], re.MULTILINE):
        return split_sentences(steps[0])
    return list(map(trimmed, steps))
