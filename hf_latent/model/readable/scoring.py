"""The one differentiable pass of `score` over readable latents."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from ..backbone.decoder import IncrementalDecoder
from ..backbone.layer_pass import LayerPass
from ..backbone.structure import has_only_attention
from ..latents.options import ReasoningOptions
from ..modules import LatentModules
from ..text.tokenizer import eos_ids
from .codec import LONGEST_CHUNK, Choices
from .given import ChunkedBatch, GivenChains, describe_chains, offsets_of
from .repeats import find_repeats
from .rollout import PADDING, chunks_of


class ScoredThoughts(NamedTuple):
    """The raw outputs `[n, D]` are flat over the batch, in the order of its tokens."""

    before_completions: Tensor  # the last layer's, before each token of a completion
    before_chunks: Tensor  # and before each first token of a thought
    decoded: Tensor  # [B, N, K], the log-probabilities of the decoder's tokens, and 0 elsewhere
    latents: Tensor  # [B, N, D]
    latent_states: Tensor  # the same
    cuts: dict[str, Tensor]  # the fields of `ScoreOutput` that come with `cut_temperature`


def check_thought_ids(thought_ids: Tensor, rows: int, vocab_size: int) -> None:
    shape, is_real = list(thought_ids.shape), thought_ids != PADDING
    if len(shape) != 3 or shape[0] != rows or not 0 < shape[2] <= LONGEST_CHUNK:
        raise ValueError(f"thought_ids has shape {shape}, but must be [{rows}, latents, 1 to {LONGEST_CHUNK} tokens]")
    has_gaps = (is_real[..., 1:] > is_real[..., :-1]).any() or (is_real[:, 1:, 0] > is_real[:, :-1, 0]).any()
    if has_gaps or ((thought_ids < PADDING) | (thought_ids >= vocab_size)).any():
        raise ValueError(f"thought_ids may have only ids from 0 to {vocab_size - 1}, padded on the right with -1")


def with_cue(chunks: list[list[int]], cue: list[int]) -> list[list[int]]:
    """As in `generate`, a cue that the thoughts lack is fed after them, a token at a time."""
    return chunks if [*chain(*chunks)][-len(cue) :] == cue else [*chunks, *([token] for token in cue)]


def score_thoughts(
    model: LatentModules,
    options: ReasoningOptions,
    prompts: list[list[int]],
    thought_ids: Tensor,
    completions: list[list[int]],
    temperature: float,
) -> ScoredThoughts:
    """`prompts` end with any opener."""
    assert model.codec is not None
    device, thoughts = model.device, chunks_of(thought_ids)
    fed = [with_cue(chunks, model.config.cue_ids) for chunks in thoughts]
    chains = [[*chain(*chunks)] for chunks in fed]
    rows = [[*prompt, *tokens, *end[:-1]] for prompt, tokens, end in zip(prompts, chains, completions, strict=True)]
    ids = pad_sequence([torch.tensor(row) for row in rows], True).to(device)

    def span(starts: list[int], lengths: list[int], width: int) -> Tensor:
        offsets = torch.arange(width) - torch.tensor(starts)[:, None]
        return ((offsets >= 0) & (offsets < torch.tensor(lengths)[:, None])).to(device)

    starts = list(map(len, prompts))
    mask = span([0] * len(rows), list(map(len, rows)), ids.shape[1])
    described = {name: values.to(device) for name, values in describe_chains(prompts, chains).items()}
    given, offsets = GivenChains(model.codec, model.runner, described), offsets_of(map(len, chain(*fed))).to(device)
    batch = ChunkedBatch(given, offsets, ids, mask, span(starts, list(map(len, chains)), ids.shape[1]))
    is_used, width = thought_ids[..., 0] != PADDING, batch.mask.shape[1]
    is_latent = span(starts, list(map(len, thoughts)), width)

    def by_latent(values: Tensor) -> Tensor:
        """`[B, P, D]` to `[B, N, D]`."""
        return values.new_zeros(*is_used.shape, values.shape[-1]).masked_scatter(is_used[..., None], values[is_latent])

    latents = by_latent(batch.embeds)
    latents = options.hooked(latents, 0) * is_used[..., None] if is_used.any() else latents
    states, outputs = _run(model, batch.embeds.masked_scatter(is_latent[..., None], latents[is_used]), prompts)

    choices = batch.decode(states)
    logprobs = F.pad((choices.logits / temperature).log_softmax(1), (0, 1), value=-torch.inf)
    following = logprobs.gather(1, choices.column_of(given.ids.roll(-1))[:, None])[:, 0]
    is_decoded = (thought_ids != PADDING) & (torch.arange(thought_ids.shape[2], device=device) > 0)
    decoded = following.new_zeros(thought_ids.shape).masked_scatter(is_decoded, following[~batch.ends_chunk])
    ends = [start + len(chunks) - 1 for start, chunks in zip(starts, fed, strict=True)]
    before_completions = outputs[span(ends, list(map(len, completions)), width)]
    cuts = _score_cuts(model, options, batch, choices, thought_ids, chains)
    return ScoredThoughts(before_completions, outputs[is_latent.roll(-1, 1)], decoded, latents, by_latent(states), cuts)


def _run(model: LatentModules, embeds: Tensor, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The states and raw outputs `[B, P, D]`. Those before a prompt's last token may be 0."""
    last = LayerPass(checkpoint=model.checkpoints_layers and torch.is_grad_enabled())
    shared = min(map(len, prompts)) - 1
    # A recurrent layer overwrites its cache in place, and a sharded model's ranks must take equally many passes.
    can_share = shared and has_only_attention(model.config) and not model.is_sharded
    if not can_share or (repeats := find_repeats(prompts, embeds.device)) is None:
        return model.runner.run(embeds, {"use_cache": False}, last).to(model.device), last.output.to(model.device)
    decoder = IncrementalDecoder(model.runner, DynamicCache(config=model.config))
    decoder.feed(embeds[repeats.firsts, :shared], layer_pass=LayerPass(checkpoint=last.checkpoint))
    decoder.keep_rows(repeats.sources)
    states = decoder.feed(embeds[:, shared:], layer_pass=last)
    return F.pad(states, (0, 0, shared, 0)).to(model.device), F.pad(last.output, (0, 0, shared, 0)).to(model.device)


def _score_cuts(
    model: LatentModules,
    options: ReasoningOptions,
    batch: ChunkedBatch,
    choices: Choices,
    thought_ids: Tensor,
    chains: list[list[int]],
) -> dict[str, Tensor]:
    """Nothing is sampled after the cue, an EOS, or a full chunk's last token, nor at a threshold of 0 or 1."""
    if options.cut_temperature is None:
        return {}
    given, is_real = batch.chains, thought_ids != PADDING
    opening = given.codec.gate(given.contexts, given.matches, batch.offsets)
    threshold = opening.new_tensor(options.chunk_threshold).logit(1e-7)
    margins = (opening.minimum(choices.confidence().logit(1e-7)) - threshold) / options.cut_temperature
    places, lengths = (
        offsets_of(map(len, chains)).to(opening.device),
        is_real.new_tensor([*map(len, chains)], dtype=torch.long),
    )
    is_thought = places < is_real.sum((1, 2)).repeat_interleave(lengths)
    is_sampled = (places.roll(-1) > 0) & (batch.offsets < LONGEST_CHUNK - 1)
    is_sampled &= ~torch.isin(given.ids, given.ids.new_tensor(eos_ids(model.generation_config)))
    logprobs = F.logsigmoid(torch.where(batch.ends_chunk, -margins, margins)) * (0 < options.chunk_threshold < 1)
    return {
        name: values.new_zeros(is_real.shape).masked_scatter(is_real, (values * is_sampled)[is_thought])
        for name, values in {"cut_logprobs": logprobs, "chunk_losses": batch.losses(choices)}.items()
    }
