"""A batch of whole chains, and its pass. Chains are cut only here, by the gate as it is at this update."""

from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from ....model.readable.given import ChunkedBatch, GivenChains, describe_chains
from ....model.tensor_ops import PRIME, pick, scrambled
from ...step.sequences import IGNORED, Collator, Rows, row_seeds, run_sequence
from ...step.states import LatentStates
from .prose import joins_of_words

# A model learns the cuts that it is trained on, so at each update each row draws one of these thresholds.
THRESHOLDS = (0.5, 0.5, 0.7, 0.7, 0.7, 0.8, 0.9, 0.9, 0.97, 1.0)
# Those of a chain that is hard to foresee. Low ones would merge more than a backbone can read, and spoil even its
# unmerged chains.
HIGH_THRESHOLDS = (0.8, 0.9, 0.9, 0.9, 0.97, 0.97, 0.97, 1.0, 1.0, 1.0)
# A chain counts as hard while this threshold gives it fewer than this many tokens a latent.
SURE, TIDY_TOKENS = 0.9, 2
# In answering, a chunk also ends where the decoder is unsure, which the gate cannot foresee.
RANDOM_CUTS = 0.05


def chain_of(row: dict[str, list[int]], opener: tuple[int, ...]) -> list[int]:
    """The tokens of a row's latents: its steps, if it has any, and the cue."""
    return row["written_ids"][len(opener) :]


def collate_whole_chains(rows: Rows, collator: Collator, only_words_merge: bool) -> dict[str, Tensor]:
    """`reply_labels` are all that follows the prompt, and `answer_labels` the part of it after the cue."""
    opener = collator.encoder.layout.opener
    prompts, chains = [[*row["prompt_ids"], *opener] for row in rows], [chain_of(row, opener) for row in rows]
    replies = [[*tokens, *row["answer_ids"], collator.eos_id] for tokens, row in zip(chains, rows, strict=True)]
    batch, lengths = collator.sequences("answer", prompts, replies), torch.tensor(list(map(len, chains)))
    labels = batch["answer_labels"]
    places = torch.arange(labels.shape[1]) - torch.tensor(list(map(len, prompts)))[:, None]
    in_chain = (places >= 0) & (places < lengths[:, None])
    tokenizer = collator.encoder.tokenizer
    joins = (joins_of_words(tokens, tokenizer) if only_words_merge else [True] * len(tokens) for tokens in chains)
    return {
        **batch,
        **describe_chains(prompts, chains),
        "reply_labels": labels,
        "answer_labels": labels.where(places >= lengths[:, None] - 1, IGNORED),
        "in_chain": in_chain,
        "chain_places": places[in_chain],
        "chain_seeds": row_seeds(rows).repeat_interleave(lengths),
        "chain_may_join": torch.tensor([*chain(*joins)]),
        "chain_goes_on": torch.tensor([*chain(*([True] * (len(tokens) - 1) + [False] for tokens in chains))]),
    }


@dataclass(kw_only=True)
class ReadableStates(LatentStates):
    """The batch's sequences are here as they were fed, with one position for each chunk."""

    chunks: ChunkedBatch


def run_with_chunks(states: LatentStates, for_users: bool) -> ReadableStates:
    """Add the branch "answer". `for_users` fills the `[B, N, D]` fields, which are zero after a row's last latent."""
    model, batch = states.model, states.batch
    assert model.codec is not None
    chains = GivenChains(model.codec, model.runner, batch)
    offsets = chains.cut(draw_thresholds(batch, states.update.step, find_hard_chains(chains, batch)))
    chunks = ChunkedBatch(chains, offsets, batch["answer_ids"], batch["answer_mask"], batch["in_chain"])
    fed = {name: chunks.shortened(batch[name], IGNORED) for name in ("reply_labels", "answer_labels")}
    padding = states.padding | {"answer": int((~chunks.mask).sum())}
    states = replace(states, batch=batch | fed | {"answer_mask": chunks.mask}, padding=padding)
    branch = run_sequence(states, "answer", chunks.embeds)
    if for_users:
        counts = chunks.shortened(batch["in_chain"], False).sum(1, keepdim=True)
        mask = states.latent_mask = torch.arange(int(counts.max()), device=counts.device) < counts
        flat = (pick(x, chunks.latent_positions) for x in (chunks.embeds, branch.final, branch.hidden_states[-1]))
        padded = (x.new_zeros(*mask.shape, x.shape[1]).masked_scatter(mask[..., None], x) for x in flat)
        states.latents, states.latent_states, states.latent_outputs = padded
    return ReadableStates(**vars(states), chunks=chunks)


def find_hard_chains(chains: GivenChains, batch: dict[str, Tensor]) -> Tensor:
    """`[N]`: whether each token's chain counts as hard."""
    in_chain = batch["in_chain"]
    offsets = chains.cut(torch.where(batch["chain_goes_on"], SURE, 1.0))
    starts = torch.zeros_like(in_chain).masked_scatter(in_chain, offsets == 0)
    is_hard = in_chain.sum(1, keepdim=True) < TIDY_TOKENS * starts.sum(1, keepdim=True)
    return is_hard.expand_as(in_chain)[in_chain]


def draw_thresholds(batch: dict[str, Tensor], step: int, is_hard: Tensor) -> Tensor:
    """`[N]`: its row's threshold for each token, or 1 where its chunk must end."""
    seeds, places = batch["chain_seeds"], batch["chain_places"]
    drawn = scrambled(seeds, torch.zeros_like(places), step) * len(THRESHOLDS) // PRIME
    may_go_on = batch["chain_goes_on"] & (scrambled(seeds, places + 1, step) >= RANDOM_CUTS * PRIME)
    return torch.tensor([THRESHOLDS, HIGH_THRESHOLDS], device=seeds.device)[is_hard.long(), drawn].where(may_go_on, 1)
