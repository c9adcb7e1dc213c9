"""A worked reply as its working and its final answer, which a marker near its end sets apart."""

import re
from collections import Counter
from typing import NamedTuple

from .fields import split_final_answer, split_steps

BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*+(?:\{|(?<=\s)(-?\d+(?:\.\d+)?|\w\b))|\\.|[{}]", re.DOTALL)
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


def _boxes(reply: str) -> list[tuple[int, int, slice]]:
    """The start, the end and the inside of each outermost closed box, in one pass."""
    found: list[tuple[int, int, slice]] = []
    opened: list[re.Match[str]] = []
    for mark in BOX_OR_BRACE.finditer(reply):
        if mark[1]:
            found.append((*mark.span(), slice(*mark.span(1))))
        elif mark[0].endswith("{") and mark[0] != "\\{":
            opened.append(mark)
        elif mark[0] == "}" and opened and (box := opened.pop())[0] != "{":
            while found and found[-1][0] > box.start():
                found.pop()
            found.append((box.start(), mark.end(), slice(box.end(), mark.start())))
    return found


def _boxed(reply: str) -> Worked | None:
    """The boxes of the last sentence that has any are together the answer."""
    found = _boxes(reply)
    ends, starts = [0, *(box[1] for box in found)], [*(box[0] for box in found), None]
    gaps = [reply[end:start] for end, start in zip(ends, starts, strict=True)]
    if re.search(r"\\(?:boxed|fbox)\s*\{", gaps[-1]):
        raise ValueError("the last \\boxed is never closed, so the reply was cut off; complete it or remove the row")
    texts = [reply[box[2]].strip() for box in found]
    if not texts or not texts[-1]:
        return None
    first = len(found) - 1
    while first and not re.search(r"[.!?]\$? |\n", gaps[first]):
        first -= 1
    has_working = bool("".join(gaps).strip(" \n$.\\[]()"))
    return Worked(reply if has_working else "", ", ".join(dict.fromkeys(texts[first:])), len(set(texts)) > 1)


def working_steps(working: str, separator: str | None) -> list[str]:
    """The steps of a written solution. A displayed formula stays in one step, whatever its lines."""
    steps: list[list[str]] = []
    marks: Counter[str] = Counter()
    for part in split_steps(working, separator):
        if separator or not (marks["$$"] % 2 or any(marks[a] > marks[b] for a, b in PAIRS)):
            steps.append([])
            marks.clear()
        steps[-1].append(part)
        marks.update({mark: part.count(mark) for mark in ("$$", *PAIRS[0], *PAIRS[1])})
    return list(map("\n".join, steps))
