"""Choosing a reply's tokens on llama.cpp, after its latents: sampling, grammars, and drafts by prompt lookup.

A pass takes the last token and the drafts after it. Each token is then chosen from its own logits as usual, and the
next logits are used only if it was the draft. So drafts change no token.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from ...model.exits.drafts import PromptLookup
from .context import Context, Sampler
from .reply import Reply

if TYPE_CHECKING:
    from .grammars import Constraint

# The share that a draft adds to a pass, by benchmarks/llama_cpp_steps.py. Its chance of being kept must be higher.
DRAFT_COST = 0.3
# The first must be surer, or drafts slow a written chain down.
FIRST_DRAFT_COST = 0.6


class FormLookup(PromptLookup):
    """An answer fills in the prompt's form in order. So of equal matches, the first that it has not followed wins."""

    def __init__(self) -> None:
        super().__init__(None)
        self.followed: set[int] = set()

    def observe(self, text: list[int], count: int) -> None:
        super().observe(text, count)
        self.followed.add(count - 2)
        self.followed.update([end for end in self._matches(text, count - 1)[1] if text[end + 1] == text[count - 1]][:1])

    def _choose(self, ends: list[int]) -> int:
        return next((end for end in ends if end not in self.followed), ends[-1])


def choose_tokens(
    context: Context,
    reply: Reply,
    most: int,
    cue: list[int],
    eos_ids: Collection[int],
    constrain: Callable[[str], "Constraint"],
) -> Iterator[int]:
    """Up to `most`, from the logits that `context` has. While one is yielded, `context.logits()` are still its own."""
    sample, lookup, evidence = Sampler(context, reply.sampling, most), FormLookup(), reply.evidence
    text, drafts, forced, constraint = list(reply.prompt), deque[int](), deque[int](), None
    for count in range(1, most + 1):
        if reply.grammar and not constraint and (not reply.writes_chain or evidence.tokens[-len(cue) :] == cue):
            constraint = constrain(reply.grammar)
        logits = context.live_logits()
        logprobs = logits.log_softmax(0)
        if (penalty := reply.sampling.repetition_penalty) != 1:
            logits.copy_(RepetitionPenaltyLogitsProcessor(float(penalty))(torch.tensor([text]), logits[None])[0])
        if constraint:
            constraint.mask(logits)
        token = forced.popleft() if forced else sample()
        if constraint:
            constraint.accept(token)
        elif reply.grammar and token in eos_ids:
            # The chain has ended without its cue, but an answer of that form is still owed.
            token, forced = cue[0], deque(cue[1:])
        text.append(token)
        evidence.tokens.append(token)
        evidence.logprobs.append(float(logprobs[token]))
        if reply.top_logprobs:
            values, ids = logprobs.topk(reply.top_logprobs)
            reply.likeliest.append(list(zip(ids.tolist(), values.tolist(), strict=True)))
        yield token
        if token in eos_ids or count == most or reply.abandoned.is_set():
            return
        if reply.most_drafts:
            lookup.observe(text, len(text))
        if drafts and drafts[0] == token:
            drafts.popleft()
            context.row += 1
            continue
        if drafts:
            context.rewind(context.position - len(drafts))
        drafts = _drafts(lookup, text, min(reply.most_drafts, most - count - 1))
        context.feed([token, *drafts], "logits", 1 + len(drafts))


def _drafts(lookup: PromptLookup, text: list[int], most: int) -> deque[int]:
    drafts, chance = deque[int](), 1.0
    while len(drafts) < most and (chance := chance * (draft := lookup.draft([*text, *drafts])).chance) > DRAFT_COST:
        if not drafts and chance <= FIRST_DRAFT_COST:
            break
        drafts.append(draft.token)
    return drafts
