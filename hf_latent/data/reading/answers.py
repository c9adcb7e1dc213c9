"""A worked reply as its working and its final answer, which a marker near its end sets apart."""

import re
from collections import Counter
from typing import NamedTuple

from ..sentences import trimmed
from .fields import split_final_answer, split_steps

BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*+(?:\{|(?<=\s)(-?\d+(?:\.\d+)?|\w\b))|\\.|[{}]", re.DOTALL)
FAREWELL = r"\n\s*(?:(?:I )?[Hh]ope th|Let me know|Feel free|希望)[^\n\d]{1,100}"
TAGGED = re.compile(rf"<answer>((?:(?!<answer>).)*?)</answer>(?:{FAREWELL})?\s*\Z", re.DOTALL)
STATES = re.compile(
    r"(?:the (?:final |correct )?answer is\**[: ]|(?:the )?(?:final |correct )?answer(?:\**[:：]|\**(?=\n))"
    r"|【答案】|选[:：]|(?:最终|最后|正确)?答案\**(?:[是为][:：]?|[:：]|(?=\n)))(?:\*\*(?=\s))?",
    re.IGNORECASE,
)
# What may stand before that in its sentence. An indented line, or one after a single #, is code.
SO = r"(?:so|thus|therefore|hence|actually),? |(?:所以|因此|故|综上(?:所述)?)，?"
OPENS = re.compile(rf"(?im)(?:^(?:#{{2,4}} |- )?|[.!?] |[。！？]|(?:, |，)(?={SO})) ?(?P<lead>(?:{SO})?\**)\Z")
STATED_WITHIN = 400
# More than this after "The answer is" is prose, and no final answer.
MOST_WORDS = 6
NO_ANSWER = re.compile(
    r"""(?<!^[A-J])[.!?] [A-Z]|(?<!"): |。|因为|\b(?:because|since)\b|^['"](?:\W|$)|^(?:int|str|float|bool)\b"""
)
REMARK = re.compile(r"(?:(?:in)?correct|right|wrong|verified|confirmed)$|(?:in|not) ")
JSON_TEXT = re.compile(r'\s*(?:```(?:json)?\s*)?(?:\[\s*)?\{\s*".*\}[\s\]`]*', re.DOTALL)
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
    return trimmed(reply.strip().removeprefix(opening).removesuffix(closing))


def find_final_answer(reply: str) -> Worked | None:
    """The last that `<answer>`, `####`, `\\boxed` or words such as "The answer is" mark. None if there is none."""
    reply = trimmed(reply)
    if JSON_TEXT.fullmatch(reply):
        return None
    if "<answer>" in reply and (tagged := TAGGED.search(reply)):
        inner = find_final_answer(tagged[1])
        return Worked(reply[: tagged.start()], inner.answer if inner else trimmed(tagged[1]))
    found = [*STATES.finditer(reply, max(0, len(reply) - STATED_WITHIN))]
    start, end = found[-1].span() if found else (len(reply), len(reply))
    opening = OPENS.search(reply, max(0, start - 30), start) if found else None
    before, rest = reply[: opening.start("lead") if opening else start], reply[end:]
    is_labelled = bool(opening) and reply[:end].rstrip("*").endswith((*":：】",))
    answer = _stated_answer(rest, is_labelled)
    if (marked := split_final_answer(reply)) and not (answer and opening):
        return Worked(*marked)
    marked = split_final_answer(before)
    earlier = Worked(*marked) if marked else _boxed(reply) if "box" in reply else None
    if earlier is None:
        return Worked(re.sub(r"(?m)^(?:#+|-) \Z", "", before), answer) if answer and opening else None
    # "The answer is even" and "The answer is a multiple of 3" are remarks on it.
    rival = r"." if is_labelled else r"-?[\d\\]" if re.search(r"\d", earlier.answer) else r"\w+\W*\Z"
    same = rf"{re.escape(earlier.answer)}(?:[$*).]*\s*\Z|\W* [^\W\d]{{2}})"
    is_rival = re.match(rf"[\s$*(]*+(?:\w ?= ?)?+(?!{same}){rival}", rest) and not _boxes(rest)
    if not is_rival or (not is_labelled and REMARK.match(rest.strip(" ."))):
        return earlier
    if not answer:
        raise ValueError("the reply marks one answer and then states another; end it with the right one")
    return earlier._replace(answer=answer)


def _stated_answer(text: str, is_labelled: bool) -> str | None:
    if not (said := re.fullmatch(rf"\s*([^\n]{{1,200}})(?:{FAREWELL})?", text)) or "####" in text:
        return None
    answer = re.sub(r"(?a)(?<![\w)])\*\*|\*\*(?:!$|(?![\w(]))", "", said[1].strip())
    answer = re.sub(r"^(?:therefore|thus|then),? |[.。]$", "", answer).strip()
    words = re.findall(r"[\u4e00-\u9fff]{1,3}|(?<![\\\w])[^\W\d]{2,}", answer)
    is_prose = len(words) > MOST_WORDS or NO_ANSWER.search(answer) or (not is_labelled and REMARK.match(answer))
    return None if is_prose else answer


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
    while first and not re.search(r"[.!?]\$? |[\n。]|\b(?:but|should|instead|actually)\b", gaps[first]):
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
