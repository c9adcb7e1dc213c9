"""What a teacher is asked, how its reply is read, and which of a row's replies are kept."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..data import chat_inputs
from ..data.reading.answers import Worked, find_final_answer, without_solution_marks, working_steps
from ..data.reading.fields import split_steps, split_thinking
from ..evaluation.scoring import Scorer

INSTRUCTION = 'Reason step by step, with one short step on each line. End with the line "The answer is: ...".'
CUT_OFF, REFUSED, UNREADABLE = "cut off", "refused by the teacher", "without steps or a final answer"
UNANSWERED = "broken off or never sent"
WRONG, OUTVOTED, SPARE, KEPT = "wrong", "not of a majority", "right, but longer or repeated", "kept"


@dataclass(frozen=True)
class Sampling:
    """How a teacher is asked.

    Args:
        samples: Replies to draw for each row.
        keep: The most chains to keep for each row.
        temperature: That of the sampling; 0 is greedy.
        max_new_tokens: A reply that needs more is cut off, and is never kept.
        instruction: Follows each question. By default it asks for steps, unless the teacher is one of our checkpoints.
        answer_marker: The text before the teacher's final answer, where it is none of the usual ones.
        seed: The same seed draws the same replies, from an endpoint as far as it honours one.
    """

    samples: int = 4
    keep: int = 1
    temperature: float = 0.7
    max_new_tokens: int = 1024
    instruction: str | None = None
    answer_marker: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("samples", "keep", "max_new_tokens"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be 1 or more")
        if self.temperature < 0 or (self.temperature == 0 and self.samples > 1):
            raise ValueError(f"temperature is {self.temperature}, but must be above 0, or 0 with samples=1")


@dataclass
class Reply:
    steps: list[str] = field(default_factory=list)
    answer: str = ""
    fault: str | None = None


class Teacher(Protocol):
    name: str

    def reply(self, rows: Sequence[Mapping[str, Any]], sampling: Sampling) -> list[Reply]:
        """One sampled reply for each of `rows`."""


def seed_for(*parts: object) -> int:
    """A seed of 31 bits, which every generator and server takes whole."""
    return zlib.crc32(ascii(parts).encode()) >> 1


def instructed(row: Mapping[str, Any], instruction: str) -> list[dict[str, Any]]:
    """The row's messages, with the instruction after the last one."""
    *earlier, last = chat_inputs(row)[0]
    return [*earlier, last | {"content": "\n\n".join(filter(None, (last["content"], instruction)))}]


def read_reply(text: str, reasoning: str = "", marker: str | None = None) -> Reply:
    """A thinking model's steps are its `reasoning` or its think block; any other's precede its answer."""
    try:
        # Half of a character, as in a cut emoji, cannot be written to a file.
        (text + reasoning).encode()
        thinking, text = split_thinking(text)
        text, thinking = without_solution_marks(text), reasoning or thinking
        working, found, after = text.rpartition(marker) if marker else ("", "", "")
        worked = Worked(working, after.strip()) if found else find_final_answer(text)
    except ValueError:
        return Reply(fault=UNREADABLE)
    steps = split_steps(thinking, None) or (working_steps(worked.working, None) if worked else [])
    answer = worked.answer if worked else text.strip()
    return Reply(steps, answer) if steps and answer else Reply(fault=UNREADABLE)


def select(replies: list[Reply], reference: str | None, keep: int, scorer: Scorer, tally: Counter[str]) -> list[Reply]:
    """The shortest distinct chains that reach `reference`, or without one the answer of over half of the replies."""
    tally.update(reply.fault for reply in replies if reply.fault)
    usable = [reply for reply in replies if not reply.fault]

    def agreeing(answer: str) -> list[Reply]:
        return [reply for reply in usable if scorer(reply.answer, answer) == 1]

    if reference is not None:
        right = agreeing(reference)
    else:
        right = max((agreeing(reply.answer) for reply in usable), key=len, default=[])
        right = right if len(right) > max(1, len(usable) / 2) else []
    distinct = {tuple(reply.steps): reply for reply in right}
    kept = sorted(distinct.values(), key=lambda reply: sum(map(len, reply.steps)))[:keep]
    tally += Counter({OUTVOTED if reference is None else WRONG: len(usable) - len(right)})
    tally += Counter({SPARE: len(right) - len(kept), KEPT: len(kept)})
    return kept
