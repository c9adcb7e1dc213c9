"""`Familiar`: what a model's training questions were like, and why another question is not like them.

It reads only token ids, so every engine can ask it. It holds no text: the opening that the questions share is a digest,
and their common pairs of tokens are bits in a table so small that most of its bits stand for countless pairs.
"""

import base64
import hashlib
import math
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..configuration_latent import LatentConfig

# The share of familiar questions that each test with a limit may flag. A range flags about 2 in as many as it saw.
FLAGGED_SHARE = 0.01
# A pair of tokens is common if this many different questions have it, so what few questions say leaves no trace.
FEWEST_QUESTIONS, MOST_PAIRS = 3, 8192
BYTES_PER_PAIR, MOST_BYTES = 8, 16384
# Room for the rounding of another engine or precision.
DISTANCE_MARGIN = 1.3
EDGE = -1
Pair = tuple[int, int]


class ReplyStates(NamedTuple):
    """How a model thought about one question. The means `[D]` are over the states at all its latents but the last."""

    steps: int
    mean: Tensor
    mean_square: Tensor


@dataclass(frozen=True)
class Familiar:
    """`config.familiar` is its fields, as a dict. Those from `steps` on are None until replies have been measured.

    Attributes:
        questions: How many different ones it is based on.
        tokens, turns, steps: The least and the most. Steps are latents, or the tokens of readable ones.
        opening_tokens, opening_digest: Of the start that nearly all prompts share, such as a system prompt.
        pairs, most_new_pairs: The table, in base 64, and the largest familiar share of pairs that are not in it.
        states, most_distance: The states' means and spreads, in base 64, and the largest familiar mean `distances`.
        chunk_threshold: That at which the states were measured.
    """

    questions: int
    tokens: list[int]
    turns: list[int]
    opening_tokens: int
    opening_digest: str
    pairs: str
    most_new_pairs: float
    steps: list[int] | None = None
    states: str | None = None
    most_distance: float | None = None
    chunk_threshold: float | None = None

    @classmethod
    def of(cls, config: LatentConfig) -> "Familiar | None":
        return None if config.familiar is None else cls(**config.familiar)

    @classmethod
    def from_prompts(cls, config: LatentConfig, prompts: Iterable[Sequence[int]]) -> "Familiar":
        distinct = sorted(set(map(tuple, prompts)))
        opening = _shared_opening(distinct)
        counts = Counter(pair for prompt in distinct for pair in set(_pairs(prompt, len(opening))))
        common = {pair: count for pair, count in counts.most_common(MOST_PAIRS) if count >= FEWEST_QUESTIONS}
        table = bytearray(min(BYTES_PER_PAIR * max(len(common), 1), MOST_BYTES))
        for byte, bit in (_place(pair, len(table)) for pair in common):
            table[byte] |= bit
        # Each question is judged as if it had been left out.
        rests = (_pairs(prompt, len(opening)) for prompt in distinct)
        shares = [sum(common.get(pair, 0) <= FEWEST_QUESTIONS for pair in pairs) / len(pairs) for pairs in rests]
        tokens, turns = _range(map(len, distinct)), _range(count_turns(config, prompt) for prompt in distinct)
        pairs = base64.b64encode(table).decode()
        return cls(len(distinct), tokens, turns, len(opening), _digest(opening), pairs, _limit(shares))

    def with_replies(self, replies: Sequence[ReplyStates], chunk_threshold: float | None = None) -> "Familiar":
        """With their states in place of any that it had. A reply of one latent has none, and so has NaNs."""
        steps = _range([*(self.steps or ()), *(reply.steps for reply in replies)]) if replies else self.steps
        blank = replace(self, steps=steps, states=None, most_distance=None, chunk_threshold=chunk_threshold)
        if len(known := [reply[1:] for reply in replies if reply.mean.isfinite().all()]) < 2:
            return blank
        means, squares = (torch.stack(column).double() for column in zip(*known, strict=True))
        mean = means.mean(0)
        errors = (squares - 2 * means * mean + mean.square()).clamp(min=0)
        variance = errors.mean(0) + 1e-4 * errors.mean() + 1e-12
        numbers = torch.cat([mean, variance.sqrt()]).tolist()
        states = base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
        return replace(
            blank, states=states, most_distance=DISTANCE_MARGIN * _limit((errors / variance).mean(1).tolist())
        )

    def why_not_prompt(self, prompt: Sequence[int], turns: int) -> str:
        """The reason that it is unfamiliar, or nothing."""
        if _digest(prompt[: self.opening_tokens]) != self.opening_digest:
            return "it does not begin as the training questions do, with their system prompt or opening words"
        if reason := _outside("turns", turns, self.turns) or _outside("tokens", len(prompt), self.tokens):
            return reason
        table, pairs = base64.b64decode(self.pairs), _pairs(prompt, self.opening_tokens)
        share = sum(not table[byte] & bit for byte, bit in (_place(pair, len(table)) for pair in pairs)) / len(pairs)
        if share > self.most_new_pairs:
            return f"{share:.0%} of its pairs of tokens are new, against up to {self.most_new_pairs:.0%} in training"
        return ""

    def why_not_thinking(self, steps: int, distances: Sequence[float]) -> str:
        """Likewise, from a reply's `steps` and the `distances` of its states."""
        if self.steps is not None and (reason := _outside("steps of thought", steps, self.steps)):
            return reason
        if self.most_distance is not None and distances and sum(distances) / len(distances) > self.most_distance:
            return "the model's states are unlike those on its training questions"
        return ""


def state_scale(config: LatentConfig) -> Tensor | None:
    """`[2, D]`, the means and spreads of familiar states."""
    if (states := (config.familiar or {}).get("states")) is None:
        return None
    return torch.frombuffer(bytearray(base64.b64decode(states)), dtype=torch.float32).view(2, -1)


def distances(states: Tensor, scale: Tensor | None) -> Tensor:
    """`[...]`: the mean squared z-score of each of `states` `[..., D]`. Familiar ones are near 1."""
    if scale is None:
        return states.new_zeros(states.shape[:-1], dtype=torch.float32)
    mean, spread = scale.to(states.device, non_blocking=True)
    return ((states.float() - mean) / spread).square().mean(-1)


def count_turns(config: LatentConfig, prompt: Sequence[int]) -> int:
    """By the token with which the chat template opens a reply, and most open every message."""
    return max(1, prompt.count(config.generation_prompt_ids[0]) - 1) if config.generation_prompt_ids else 1


def _shared_opening(prompts: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Sorted `prompts` that share a start are neighbours, so the ends of a long run of them tell what it shares."""
    odd = int(FLAGGED_SHARE * len(prompts))

    def shared(first: tuple[int, ...], last: tuple[int, ...]) -> tuple[int, ...]:
        return first[: next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]

    return max(map(shared, prompts[: odd + 1], prompts[-odd - 1 :]), key=len)


def _pairs(prompt: Sequence[int], opening_tokens: int) -> list[Pair]:
    return list(pairwise([EDGE, *prompt[opening_tokens:], EDGE]))


def _place(pair: Pair, size: int) -> tuple[int, int]:
    """Its byte in a table of that `size`, and its bit."""
    byte, bit = divmod(zlib.crc32(b"%d,%d" % pair) % (8 * size - 1), 8)
    return byte, 1 << bit


def _digest(ids: Sequence[int]) -> str:
    return hashlib.sha256(repr(list(ids)).encode()).hexdigest()[:32]


def _range(values: Iterable[int]) -> list[int]:
    ordered = sorted(values)
    return [ordered[0], ordered[-1]]


def _limit(scores: list[float]) -> float:
    """The conformal rank that a new score exceeds with a probability of `FLAGGED_SHARE`, or else the highest."""
    return sorted(scores)[min(math.ceil((len(scores) + 1) * (1 - FLAGGED_SHARE)), len(scores)) - 1]


def _outside(what: str, count: int, known: list[int]) -> str:
    least, most = known
    span = f"{least}" if least == most else f"{least} to {most}"
    return "" if least <= count <= most else f"its count of {what} is {count}, and was {span} in training"
