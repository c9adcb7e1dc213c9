"""Verified decoding: drafts run ahead, and the stock loop gets only full-depth logits.

An exit's draft costs its first layers, and the rest run later, together with those of the tokens after it. A round
feeds every row the same number of tokens. Each row then keeps as many as were right.
"""

from collections import deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..modules import LatentModules
from .drafts import Draft, ExitDrafter, PromptLookup, likelier

# Each further draft delays the verified tokens before it.
MAX_DRAFTS = 6
# As shares of a full pass over one token, by benchmarks/exit_costs.py: an exit's map and head, and each further token.
HEAD_COST, TOKEN_COST = 0.05, 0.075
# Drafting is turned off in a batch where `extra_token_cost` is above this.
MAX_VERIFY_OVERHEAD = 0.28


def extra_token_cost(rows: int) -> float:
    """What one more token in every row adds to a pass, as a share of it. The larger the batch, the nearer to 1."""
    return TOKEN_COST * rows / (1 + TOKEN_COST * (rows - 1))


class UnevenCache(DynamicCache):
    """A cache whose deep layers may lag behind. It reports the length of the layer at which the pass starts.

    Every layer keeps its whole past, also under a sliding window, so that any draft can be rolled back.
    """

    first_layer = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(self.first_layer)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return super().get_mask_sizes(query_length, self.first_layer)


class VerifiedToken(NamedTuple):
    """Full-depth logits `[V]`, their top token, and the draft that was fed in its place, if any."""

    logits: Tensor
    top: int
    draft: Draft | None


@dataclass
class _Row:
    """`text` is what the cache holds, the first `chosen` of it for good. Each later token has its logits `ready`."""

    index: int
    text: list[int]
    chosen: int
    ready: deque[VerifiedToken] = field(default_factory=deque)
    # The draft for the token that is being chosen.
    guess: Draft | None = None

    def count_greedy(self) -> int:
        """How many of the ready logits greedy decoding would reach."""
        misses = (n for n, token in enumerate(self.ready, 1) if token.draft is None or token.draft.token != token.top)
        return next(misses, len(self.ready))

    def drop_last(self, count: int) -> int:
        for _ in range(count):
            self.text.pop()
            self.ready.pop()
        return count


class Verifier:
    """The stock loop chooses each token from the logits that `step` gives. If it chose the draft, the next are ready.

    `remaining_tokens` is how many tokens may still be fed, and `threshold` is None where exits do not draft.
    """

    def __init__(
        self,
        model: LatentModules,
        decoder: IncrementalDecoder,
        prompts: list[list[int]],
        options: GenerationConfig,
        threshold: float | None,
        remaining_tokens: int,
        eos_ids: list[int],
    ) -> None:
        self.model, self.decoder, self.remaining_tokens, self.eos_ids = model, decoder, remaining_tokens, eos_ids
        self.rows = [_Row(index, list(prompt), len(prompt)) for index, prompt in enumerate(prompts)]
        self.depth, self.few_tokens = model.runner.depth, model.runner.prepare_few_tokens()
        self.exits = set() if threshold is None else set(model.config.exit_layers or ())
        self.drafter = ExitDrafter(model, threshold or 0.0, prompts) if self.exits else None
        self.lookup = PromptLookup(options.max_matching_ngram_size) if options.prompt_lookup_num_tokens else None
        self.most_drafts = max(options.prompt_lookup_num_tokens or 0, MAX_DRAFTS if self.exits else 0)
        self.most_lookups = options.prompt_lookup_num_tokens or 0

    def step(self, tokens: Tensor) -> tuple[Tensor, list[Draft | None]]:
        """The logits `[B, 1, V]` after `tokens` `[B, 1]`, and the drafts made for them. An ended row's are 0."""
        chosen = tokens[:, 0].tolist()
        going = [batch_index for batch_index, row in enumerate(self.rows) if chosen[row.index] not in self.eos_ids]
        if 0 < len(going) < len(self.rows):
            self._keep_rows(going)
        wrong = [row.text[row.chosen : row.chosen + 1] != [chosen[row.index]] for row in self.rows]
        if any(wrong):
            self._run_round(
                [chosen[row.index] if is_wrong else None for row, is_wrong in zip(self.rows, wrong, strict=True)]
            )
        self.remaining_tokens -= 1
        verified = {row.index: row.ready.popleft() for row in self.rows}
        for row in self.rows:
            if self.drafter is not None and row.guess is not None:
                self.drafter.judge(row.guess, chosen[row.index])
            row.chosen, row.guess = row.chosen + 1, verified[row.index].draft
            if self.lookup is not None:
                self.lookup.observe(row.text, row.chosen)
        nothing = VerifiedToken(torch.zeros_like(verified[self.rows[0].index].logits), 0, None)
        results = [verified.get(index, nothing) for index in range(len(chosen))]
        return torch.stack([token.logits for token in results])[:, None], [token.draft for token in results]

    def roll_back(self) -> None:
        """Leave only the chosen tokens in the cache."""
        self._drop_from_caches([row.drop_last(len(row.ready)) for row in self.rows])

    def _memories(self) -> list[Any]:
        return [] if self.drafter is None else list(self.drafter.memories.values())

    def _keep_rows(self, batch_indices: list[int]) -> None:
        self.rows = [self.rows[batch_index] for batch_index in batch_indices]
        self.decoder.keep_rows(torch.tensor(batch_indices, device=self.model.device))
        for memory in self._memories():
            memory.keep_rows(batch_indices)

    def _drop_from_caches(self, counts: list[int]) -> None:
        for holder in (self.decoder, *self._memories()):
            holder.drop_last(counts)

    def _run_round(self, corrections: list[int | None]) -> None:
        """Feed each row its correction. A row without one is ahead, and goes on from its top choices."""
        drops, firsts = [], []
        for row, token in zip(self.rows, corrections, strict=True):
            kept = 0
            if token is None:
                kept = row.count_greedy()
                token = row.ready[kept - 1].top
                row.ready[kept - 1] = row.ready[kept - 1]._replace(draft=None)
            drops.append(row.drop_last(len(row.ready) - kept))
            firsts.append(token)
        self._drop_from_caches(drops)
        for row, token in zip(self.rows, firsts, strict=True):
            row.text.append(token)
        current = _Round(self)
        logits = current.run()
        for batch_index, (row, tops) in enumerate(zip(self.rows, logits.argmax(-1).tolist(), strict=True)):
            drafts = [*(column[batch_index] for column in current.drafts), None]
            row.ready.extend(map(VerifiedToken, logits[batch_index], tops, drafts))
        # A row that is ahead must not fill the cache with tokens that nobody will ask for.
        self._drop_from_caches(
            [row.drop_last(max(0, len(row.ready) - max(1, self.remaining_tokens))) for row in self.rows]
        )


class _Round:
    """Drafts while that is likely to pay, and returns the full-depth logits `[B, 1 + drafts, V]`.

    A draft that is kept saves a full pass. Kept or not, it costs its exit's layers and a wider pass.
    """

    def __init__(self, verifier: Verifier) -> None:
        self.verifier, self.model, self.decoder, self.rows = verifier, verifier.model, verifier.decoder, verifier.rows
        self.drafts: list[list[Draft]] = []
        # For each row, the chance that every draft so far is kept.
        self.chances = [1.0] * len(self.rows)
        self.token_cost, self.most = (
            extra_token_cost(len(self.rows)),
            min(verifier.most_drafts, verifier.remaining_tokens - 1),
        )
        if self.decoder.position_limit is not None:
            self.most = min(self.most, self.decoder.position_limit - self.decoder.length - 1)

    def run(self) -> Tensor:
        waiting: dict[int, Tensor] = {}
        layer, states = 0, self._embed_with_lookups()
        while True:
            if layer in waiting:
                states = torch.cat([waiting.pop(layer), states], dim=1)
            if layer:
                self.decoder.rewind(states.shape[1])
            layer, states, drafted = self._run_layers(layer, min(waiting, default=self.verifier.depth), states)
            if layer == self.verifier.depth:
                return states
            if drafted:
                waiting[layer] = torch.cat([waiting[layer], states], dim=1) if layer in waiting else states
                layer, states = 0, self._embed_with_lookups()

    def _exit_cost(self, layer: int) -> float:
        return (layer + 1) / self.verifier.depth + HEAD_COST + self.token_cost

    def _lookups(self) -> list[Draft] | None:
        lookup, made = self.verifier.lookup, sum(any(not draft.depth for draft in column) for column in self.drafts)
        if lookup is None or made >= self.verifier.most_lookups:
            return None
        return [lookup.draft(row.text) for row in self.rows]

    def _embed_with_lookups(self) -> Tensor:
        """Each row's last token, and the lookups after it that are too likely to be worth asking an exit about."""
        count, exits = 1, self.verifier.exits
        while len(self.drafts) < self.most and (drafts := self._lookups()):
            miss_chance = fmean(chance * (1 - draft.chance) for chance, draft in zip(self.chances, drafts, strict=True))
            # An exit is right about half of the time where a lookup is wrong.
            if (exits and miss_chance / 2 > self._exit_cost(min(exits)) - self.token_cost) or not self._take(
                drafts, 0.0
            ):
                break
            count += 1
        return self.model.embed(torch.tensor([row.text[-count:] for row in self.rows], device=self.model.device))

    def _take(self, drafts: list[Draft], cost: float) -> bool:
        """Append `drafts` if they are likely to save more than a wider pass and `cost`. Nothing follows an EOS."""
        chances = [
            0.0 if draft.token in self.verifier.eos_ids else chance * draft.chance
            for chance, draft in zip(self.chances, drafts, strict=True)
        ]
        if fmean(chances) <= self.token_cost + cost:
            return False
        self.chances = chances
        self.drafts.append(drafts)
        for row, draft in zip(self.rows, drafts, strict=True):
            row.text.append(draft.token)
        return True

    def _consult(self, layer: int, states: Tensor) -> bool:
        """Whether the last token leaves here with a draft."""
        drafter, cost = self.verifier.drafter, self._exit_cost(layer)
        if drafter is None or layer not in self.verifier.exits:
            return False
        drafter.observe(layer, states)
        if len(self.drafts) >= self.most or fmean(self.chances) <= cost:
            return False
        drafts, lookups = drafter.drafts(layer, states, cost / max(self.chances)), self._lookups()
        if drafts and lookups:
            drafts = list(map(likelier, drafts, lookups))
        return bool(drafts := drafts or lookups) and self._take(drafts or [], cost - self.token_cost)

    def _run_layers(self, first: int, stop: int, states: Tensor) -> tuple[int, Tensor, bool]:
        """Run from `first` until `stop` or a draft. Return the next layer, the states or logits, and which it was."""
        drafted = False

        def stop_after(layer: int, output: Tensor) -> bool:
            nonlocal drafted
            drafted = self._consult(layer, output)
            return drafted or layer + 1 == stop < self.verifier.depth

        layer_pass = LayerPass(first_layer=first, stop_after=stop_after, few_tokens=self.verifier.few_tokens)
        layer_pass.first_input = states if first else None
        self.decoder.cache.first_layer = first
        embeds = states.to(self.model.device)
        inputs = self.decoder.advance(embeds.shape[1], embeds.device)
        result = self.model.runner.run(embeds, inputs, layer_pass, logits=True)
        self.decoder.cache.first_layer = 0
        return layer_pass.depth, result, drafted
