"""A worked reply as its working and its final answer, which a marker near its end sets apart."""

import re
from typing import NamedTuple

import regex

from .fields import split_final_answer, split_steps

BOXED = regex.compile(
    r"\\(?:boxed|fbox)\s*(?:(\{(?:[^{}\\]++|\\.|(?1))*+\})|(?<=\s)(-?\d+(?:\.\d+)?|\w\b))", regex.DOTALL
)
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>\s*\Z", re.DOTALL)
# At the very end, and opening its sentence but for a word such as "So".
STATED = re.compile(
    r"(?:^|(?<=[.!?] ))[^\S\n]*(?:(?:so|thus|therefore|hence),? )?\**the (?:final |correct )?answer is\**(?::\**\s*| )"
    r"(?P<answer>[^\n]{1,200})\Z",
    re.IGNORECASE | re.MULTILINE,
)
# More than this after "The answer is" is prose, and no final answer.
MOST_WORDS = 6
NO_ANSWER = re.compile(
    r"[.!?] [A-Z]|: |\b(?:because|since)\b|^(?:(?:in)?correct|right|wrong|verified|confirmed)$|^(?:in|not) "
)
SOLUTION_MARKS = ("<|begin_of_solution|>", "<|end_of_solution|>")
PAIRS = (("\\begin{", "\\end{"), ("\\[", "\\]"))


class Worked(NamedTuple):
    working: str
    answer: str
    has_several_boxes: bool = False


def without_solution_marks(reply: str) -> str:
    opening, closing = SOLUTION_MARKS
    if not reply.lstrip().startswith(opening):
        return reply
    if closing not in reply:
        raise ValueError(f"{opening} is never closed, so the reply was cut off; complete it or remove the row")
    return reply.strip().removeprefix(opening).removesuffix(closing).strip()


def find_final_answer(reply: str) -> Worked | None:
    """By `<answer>`, `####`, `\\boxed` or a closing "The answer is", in that order. None if it has no such marker."""
    reply = reply.strip()
    if "<answer>" in reply and (tagged := TAGGED.search(reply)):
        inner = find_final_answer(tagged[1])
        return Worked(reply[: tagged.start()], inner.answer if inner else tagged[1].strip())
    stated = STATED.search(reply, max(0, len(reply) - 300))
    before = reply[: stated.start()] if stated else reply
    if marked := split_final_answer(reply) or split_final_answer(before):
        return Worked(*marked)
    if ("\\boxed" in reply or "\\fbox" in reply) and (boxed := _boxed(reply)):
        return boxed
    answer = _stated_answer(stated["answer"]) if stated else None
    return Worked(before, answer) if answer else None


def _stated_answer(text: str) -> str | None:
    answer = re.sub(r"^(?:therefore|thus|then),? ", "", text.strip().removesuffix("."))
    answer = re.sub(r"^\*\*|\.?\*\*$", "", answer).strip()
    words = re.findall(r"(?<![\\\w])[^\W\d]{2,}", answer)
    return answer if len(words) <= MOST_WORDS and not NO_ANSWER.search(answer) else None


def _boxed(reply: str) -> Worked | None:
    """The boxes of the last sentence that has any are together the answer."""
    found = list(BOXED.finditer(reply))
    if re.search(r"\\(?:boxed|fbox)\s*\{", reply[found[-1].end() if found else 0 :]):
        raise ValueError("the last \\boxed is never closed, so the reply was cut off; complete it or remove the row")
    texts = [box[2] or box[1][1:-1].strip() for box in found]
    if not texts or not texts[-1]:
        return None
    first = len(found) - 1
    while first and not re.search(r"[.!?]\$? |\n", reply[found[first - 1].end() : found[first].start()]):
        first -= 1
    has_working = bool(BOXED.sub("", reply).strip(" \n$.\\[]()"))
    return Worked(reply if has_working else "", ", ".join(dict.fromkeys(texts[first:])), len(set(texts)) > 1)


def working_steps(working: str, separator: str | None) -> list[str]:
    """The steps of a written solution. A displayed formula stays in one step, whatever its lines."""
    steps: list[str] = []
    for part in split_steps(working, separator):
        is_open = steps and (
            steps[-1].count("$$") % 2 or any(steps[-1].count(a) > steps[-1].count(b) for a, b in PAIRS)
        )
        if is_open and not separator:
            steps[-1] += f"\n{part}"
        else:
            steps.append(part)
    return steps
