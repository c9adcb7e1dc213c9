"""Random choices that depend on the row and the update alone, so that they are the same in any batch, on any rank."""

import torch
from torch import Tensor

PRIME = 2_147_483_647


def scrambled(seeds: Tensor, positions: Tensor, step: int) -> Tensor:
    """Whole numbers below `PRIME`, from each row's seed `[B, 1]` and the `positions` within the row."""
    mixed = ((seeds + step * 7919) % PRIME * 48_271 + positions * 506_952_113) % PRIME
    return mixed * mixed % PRIME


def random_exits(batch: dict[str, Tensor], layers: list[int], latents: int, step: int) -> Tensor:
    """`[B, latents]`, the layer after which each latent exits. Half of them get -1, for none."""
    ids = batch["prompt_ids"]
    seeds = (ids * batch["prompt_mask"].cumsum(1)).sum(1, keepdim=True)
    draws = scrambled(seeds, torch.arange(1, latents + 1, device=ids.device), step) % (2 * len(layers))
    return torch.tensor(layers + [-1] * len(layers)).to(ids.device, non_blocking=True)[draws]
