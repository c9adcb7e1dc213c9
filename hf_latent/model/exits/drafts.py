"""The two sources of drafts for verified decoding: an exit's choice, and what followed the same tokens earlier."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..modules import LatentModules
from .attention import MapMemory, draft_logit, exit_states

LONGEST_MATCH = 6
# A guess at how often a match of 1, 2, ... tokens goes on as before. It counts as this many observations.
MATCH_PRIORS, PRIOR_WEIGHT = (0.3, 0.45, 0.6, 0.7, 0.75, 0.85), 8


class Draft(NamedTuple):
    """A guess at the next token, the chance that it is kept, and the layers that it took: 0 for a lookup."""

    token: int
    chance: float
    depth: int


def likelier(from_exit: Draft, from_lookup: Draft) -> Draft:
    """The text goes on as before with the lookup's chance, and otherwise as the exit says."""
    otherwise = (1 - from_lookup.chance) * from_exit.chance
    if from_exit.token == from_lookup.token:
        return from_exit._replace(chance=from_lookup.chance + otherwise)
    return from_lookup if from_lookup.chance > otherwise else from_exit._replace(chance=otherwise)


class PromptLookup:
    """Drafts what followed the longest match of the last tokens, and learns how often each length is right."""

    def __init__(self, longest: int | None) -> None:
        self.longest = longest or LONGEST_MATCH
        self.kept = [0.0, *(prior * PRIOR_WEIGHT for prior in MATCH_PRIORS)]
        self.tried = [PRIOR_WEIGHT] * len(self.kept)

    def draft(self, text: list[int]) -> Draft:
        length, token = self._match(text, len(text))
        return Draft(token, self.kept[length] / self.tried[length], 0)

    def observe(self, text: list[int], count: int) -> None:
        """The last of the first `count` tokens of `text` has been chosen."""
        length, token = self._match(text, count - 1)
        self.kept[length] += bool(length) and token == text[count - 1]
        self.tried[length] += 1

    def _match(self, text: list[int], count: int) -> tuple[int, int]:
        """Within the first `count` tokens: the length of the longest match, and the token after it."""
        length, ends = self._matches(text, count)
        return min(length, len(MATCH_PRIORS)), text[self._choose(ends) + 1] if ends else text[0]

    def _matches(self, text: list[int], count: int) -> tuple[int, list[int]]:
        """That length, and where each such match ends."""
        ends, length, last = [], 0, text[count - 1]
        longer = [end for end in range(count - 1) if text[end] == last]
        while longer and length < self.longest:
            ends, length = longer, length + 1
            longer = [end for end in ends if end >= length and text[end - length] == text[count - 1 - length]]
        return length, ends

    def _choose(self, ends: list[int]) -> int:
        return ends[-1]


class ExitDrafter:
    """Drafts from the exits whose gates' confidence is above `threshold`."""

    def __init__(self, model: LatentModules, threshold: float, prompts: list[list[int]]) -> None:
        self.model, self.threshold, self.head = model, threshold, model.exit_head()
        self.memories: dict[int, MapMemory] = {}
        self.mapped: dict[int, Tensor] = {}
        # How many drafts were kept, and how many should have been by their chances.
        self.kept = self.promised = float(PRIOR_WEIGHT)
        if model.config.exit_map == "attention":
            ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(model.device)
            for layer, states in exit_states(model.runner, model.config.exit_layers or [], ids).items():
                memory = self.memories[layer] = MapMemory(len(prompts))
                self.observe(layer, states)
                memory.lengths = list(map(len, prompts))

    def observe(self, layer: int, states: Tensor) -> None:
        """An attention map must read the exit layer's outputs `[B, T, D]` at every token, drafting or not."""
        if layer in self.memories:
            self.mapped[layer] = self.model.exit_maps[str(layer)](states, self.memories[layer])[:, -1]

    def judge(self, draft: Draft, chosen: int) -> None:
        """Under sampling, or on text unlike its training's, an attention map is overconfident, and must draft less."""
        if draft.depth:
            self.kept, self.promised = self.kept + (draft.token == chosen), self.promised + draft.chance

    def drafts(self, layer: int, states: Tensor, needed: float) -> list[Draft] | None:
        """Each row's draft after the last of `states`. A linear map runs only if a row's gate reaches `needed`."""
        if layer in self.memories:
            probabilities = self.head(self.mapped[layer]).float().softmax(-1)
            confidence = draft_logit(self.model.exit_gate(layer), self.mapped[layer], probabilities.amax(-1)).sigmoid()
            chances = (confidence * min(1.0, self.kept / self.promised)).tolist()
            tokens = self.head.best(probabilities)
        else:
            chances = self.model.exit_gate(layer).layer_confidence(states[:, -1]).tolist()
            if max(chances) <= max(self.threshold, needed):
                return None
            tokens = self.head.best(self.head(self.model.exit_maps[str(layer)](states[:, -1])))
        pairs = zip(tokens.tolist(), chances, strict=True)
        return [Draft(token, chance * (chance > self.threshold), layer + 1) for token, chance in pairs]
