"""The replies of readable latents: `Chain` and `ChunkWriter` for requests that are each at another step.

It needs no vLLM. A request's *steps* are its positions after the prompt: the opener's tokens, the chunks, and any
forced cue. Without a sync nobody knows when all chunks have ended, so the decoder always takes its most turns.
"""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...model.readable.codec import LONGEST_CHUNK
from ...model.readable.history import GUESS, LONGEST_MATCH, NEWEST, RECENT
from ...model.readable.rollout import PADDING
from ...model.tensor_ops import PRIME, scrambled
from ...model.text.tokenizer import eos_ids
from ..exported import ExportedLatents
from .reports import logprobs_of, write_reports
from .script import Script


class ReadableReplies:
    """Each tensor has a row for each request slot.

    Attributes:
        text: The tokens of the prompt and of the steps. The last column takes the writes that must have no effect.
        starts: Where each step begins in `text`.
        phases: What each step does, as an index into `forced`: it feeds that token, or is `choosing`, or `answering`.
        kept: What a preempted request must get back.
    """

    def __init__(
        self,
        script: Script,
        modules: ExportedLatents,
        embed: Callable[[Tensor], Tensor],
        slots: int,
        max_positions: int,
        dtype: torch.dtype,
    ) -> None:
        assert modules.codec is not None
        self.script, self.codec, self.embed, self.size = script, modules.codec, embed, modules.codec.count_tokens()
        opener, cue = script.config.reply_layout().opener, script.config.reply_layout().cue
        self.forced, self.cue = torch.tensor([*opener, 0, *cue, 0]), torch.tensor(cue)
        self.eos_ids = torch.tensor(eos_ids(script.generation_config))
        self.choosing, self.answering = len(opener), len(self.forced) - 1
        steps = min(script.options.num_latent_steps, max_positions) + len(self.forced)
        self.text = torch.zeros(slots, max_positions + steps * LONGEST_CHUNK + 1, dtype=torch.int32)
        self.starts, self.phases = torch.zeros(2, slots, steps + 1, dtype=torch.long)
        self.kept = [self.text, self.starts, self.phases]
        # On the host: a prompt's length, the first step that chooses, the last that may, the first position that has
        # not been sampled yet, a seed, and whether it writes its chain; and the threshold,
        # temperature, top_k, top_p and min_p.
        self.integers, self.options = np.zeros((slots, 6), np.int64), np.zeros((slots, 5), np.float32)

    def admit(
        self, slot: int, prompt: list[int], known_positions: int, params: Any, writes_chain: bool = False
    ) -> None:
        layout, most = self.script.layout_in_worker(prompt), self.script.options.num_latent_steps
        if (limit := self.script.config.position_limit) is not None:
            most = min(most, limit - len(prompt) - len(layout.slots()))
        seed = secrets.randbelow(PRIME) if params.seed is None else params.seed % PRIME
        first = len(layout.opener)
        self.integers[slot] = len(prompt), first, first + most - 1, known_positions, seed, writes_chain
        top_k = params.top_k if params.top_k > 0 else np.inf
        threshold = self.script.options_for(params).chunk_threshold
        self.options[slot] = threshold, params.temperature, top_k, params.top_p, params.min_p
        self.text[slot, : len(prompt)] = self._sent(np.array(prompt))
        self.starts[slot].fill_(len(prompt))
        self.phases[slot].fill_(self.answering)
        self.phases[slot, 0].fill_(self.choosing - len(layout.opener) if layout.is_readable else self.answering)

    def _sent(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.text.device, non_blocking=True)

    def inputs(self, batch: Any) -> Tensor:
        """The vectors `[T, D]` of a step's tokens. Latents are encoded from `text`, so none has to be kept."""
        ids = batch.input_ids[: batch.num_tokens].long()
        embeds, rows = self.embed(ids), np.repeat(np.arange(batch.num_reqs), batch.num_scheduled_tokens)
        slots = batch.idx_mapping_np[rows]
        positions = batch.num_computed_tokens_np[rows] + np.arange(len(rows)) - batch.query_start_loc_np[rows]
        if not len(after_prompt := np.flatnonzero((steps := positions - self.integers[slots, 0]) >= 0)):
            return embeds
        at, slots, steps = self._sent(np.stack([after_prompt, slots[after_prompt], steps[after_prompt]]))
        steps, places = steps.clamp(max=self.starts.shape[1] - 2), torch.arange(LONGEST_CHUNK, device=ids.device)
        starts = self.starts[slots, steps]
        offsets = (self.starts[slots, steps + 1] - starts - 1).clamp(0, LONGEST_CHUNK - 1)
        chunks = self.text[slots[:, None], starts[:, None] + places.minimum(offsets[:, None])]
        vectors = self.embed(chunks.flatten().long()).unflatten(0, chunks.shape).float()
        latents = self.codec.encode_padded(vectors, self.codec.token_features(vectors), offsets).to(embeds)
        return embeds.index_copy(0, at, latents.where(ids[at, None] == self.script.placeholder, embeds[at]))

    def advance(self, batch: Any, states: Tensor, distances: Tensor, logprobs: Tensor, sampled: Tensor) -> Tensor:
        """Each request's `Report`, with its `sampled` token `[R]` or a placeholder."""
        known = batch.idx_mapping_np[: len(states)]
        integers, options = self.integers[known], self.options[known]
        slots, positions = batch.idx_mapping[: len(states)].long(), batch.positions[batch.logits_indices] + 1
        prompt_length, first_choice, last_choice, first_new, seeds, writes_chain = self._sent(integers).T
        is_new, steps = positions >= first_new, (positions - prompt_length).clamp(0, self.starts.shape[1] - 2)
        phases = self.phases[slots, steps]
        phases = phases.masked_fill((phases == self.choosing) & (writes_chain > 0), self.answering)
        phases = phases + ((phases == self.choosing) & (steps > last_choice))
        chooses, is_hidden = is_new & (phases == self.choosing), is_new & (phases != self.answering)
        thresholds, *sampling = self._sent(options).T

        def choose(logits: Tensor, lengths: Tensor) -> Tensor:
            return sample(logits, draw_uniform(seeds, lengths), *sampling) if options[:, 1].any() else logits.argmax(1)

        # No text is longer than this, which saves searching all of its row.
        taken = batch.num_computed_tokens_np[: len(states)] + batch.num_scheduled_tokens - integers[:, 0] + 1
        width = (integers[:, 0] + np.clip(taken, 1, self.starts.shape[1]) * LONGEST_CHUNK).max()
        chain_starts = prompt_length + first_choice
        texts = _Texts(self.text[slots, :width].long(), self.starts[slots, steps], chain_starts, self.cue, self.eos_ids)
        first = choose(logprobs, texts.lengths).where(chooses, sampled)
        texts.add(first.where(chooses, self.forced[phases]), is_hidden, logprobs_of(logprobs, first))
        if (options[:, 0] < 1).any():
            self._decode(texts, chooses, states, thresholds, choose)
        places = self.starts[slots, steps, None] + torch.arange(LONGEST_CHUNK, device=slots.device)
        chunks, is_written = texts.tokens.gather(1, places.clamp(max=width - 1)), places < texts.lengths[:, None]
        self.text[slots[:, None], places.where(is_written, -1)] = chunks.int()
        following = (phases + (~chooses | texts.have_eos())).masked_fill(chooses & texts.have_cue(), self.answering)
        for table, values in ((self.starts, texts.lengths), (self.phases, following.clamp(max=self.answering))):
            table[slots, steps + 1] = values.where(is_new, table[slots, steps + 1])
        tokens = sampled.masked_fill(is_hidden, self.script.placeholder)
        numbers = [
            texts.weakest.where(is_hidden, logprobs_of(logprobs, sampled)),
            distances,
            -torch.ones_like(distances),
        ]
        return write_reports(tokens, numbers, chunks.where(is_written & chooses[:, None], PADDING))

    def _decode(
        self, texts: "_Texts", going: Tensor, states: Tensor, thresholds: Tensor, choose: Callable[..., Tensor]
    ) -> None:
        codec = self.codec
        state = codec.state_features(states)
        keyed = torch.zeros_like(state)
        for place in range(LONGEST_CHUNK - 1):
            ids, match = texts.context()
            context = codec.token_features(self.embed(ids.flatten())).unflatten(0, ids.shape)
            keyed, offset = keyed + context[:, NEWEST] * codec.keys[place], torch.full_like(match, place)
            choices = codec.decode(state, keyed, context, match, offset, ids[:, GUESS], self.size)
            is_sure = codec.gate(context, match, offset).sigmoid().minimum(choices.confidence()) > thresholds
            going = going & is_sure & ~texts.have_cue() & ~texts.have_eos()
            columns = choose(choices.logits, texts.lengths)
            texts.add(choices.ids.gather(1, columns[:, None])[:, 0], going, logprobs_of(choices.logprobs(), columns))


class _Texts:
    """`History` for the `tokens` `[R, L]` of one step's requests, of which `lengths` `[R]` are real."""

    def __init__(self, tokens: Tensor, lengths: Tensor, chain_starts: Tensor, cue: Tensor, eos_ids: Tensor) -> None:
        self.tokens, self.lengths, self.chain_starts = tokens, lengths, chain_starts
        self.cue, self.eos_ids, self.weakest = cue, eos_ids, torch.zeros_like(lengths, dtype=torch.float32)

    def add(self, tokens: Tensor, rows: Tensor, logprobs: Tensor) -> None:
        self.weakest = self.weakest.minimum(logprobs.where(rows, 0))
        self.tokens.scatter_(1, self.lengths[:, None].clamp(max=self.tokens.shape[1] - 1), tokens[:, None])
        self.lengths = self.lengths + rows

    def _last(self, count: int) -> Tensor:
        places = self.lengths[:, None] + torch.arange(-count, 0, device=self.lengths.device)
        return self.tokens.gather(1, places.clamp(0, self.tokens.shape[1] - 1))

    def have_cue(self) -> Tensor:
        return (self._last(len(self.cue)) == self.cue).all(1) & (self.lengths - self.chain_starts >= len(self.cue))

    def have_eos(self) -> Tensor:
        return (self._last(1) == self.eos_ids).any(1)

    def context(self) -> tuple[Tensor, Tensor]:
        width, ending = self.tokens.shape[1], self._last(LONGEST_MATCH)
        places = torch.arange(width, device=ending.device)
        # For each place that could hold the guess, how many tokens before it are those of the text's ending.
        is_alike, matches = places < self.lengths[:, None], torch.zeros_like(self.tokens)
        for back in range(1, LONGEST_MATCH + 1):
            is_alike = is_alike & F.pad(self.tokens[:, :-back] == ending[:, -back, None], (back, 0))
            matches += is_alike
        match, place = (best := (matches * width + places).amax(1)) // width, best % width
        guess = self.tokens.gather(1, place[:, None]).where(match[:, None] > 0, ending[:, -1:])
        return torch.cat([ending[:, -RECENT:], guess], dim=1), match


def draw_uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """From 0 to 1. After one round of `scrambled`, two draws of a seed would fix all its others."""
    for round_ in range(3):
        seeds = scrambled(seeds ^ (seeds >> 15), positions, round_)
    return seeds / PRIME


def sample(logits: Tensor, uniform: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """A column of each row of `logits` `[R, V]`, by its own `uniform` number and options `[R]`. At 0, the likeliest."""
    values, columns = logits.float().sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    scaled = (values - values[:, :1]) / temperature.clamp(min=1e-6)[:, None]
    shares = scaled.masked_fill(ranks >= top_k.where(temperature > 0, 1)[:, None], -torch.inf).softmax(1)
    is_kept = (shares.cumsum(1) - shares < top_p[:, None]) & (shares >= min_p[:, None] * shares[:, :1])
    totals = (shares * is_kept).cumsum(1)
    return columns.gather(1, (totals < uniform[:, None] * totals[:, -1:]).sum(1, keepdim=True))[:, 0]
