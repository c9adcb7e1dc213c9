"""PMPS, prototype-mediated process supervision (Li et al., arXiv 2609.09928).

Latents and chain tokens are each assigned to prototypes, matched through those assignments, and trained to predict
one another's. Everything runs in fp32, Sinkhorn in the log domain, and padding never enters a sum.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from .exits.gates import Float32Linear

# Finite, so that a row with nothing valid gives no NaN in either direction.
MASKED = -1e30
DIRECTIONS = ("cot_to_latent", "latent_to_cot", "both")
# The standard deviation of fixed scores. At 4 times the default epsilon, a token's code favours a few prototypes.
FIXED_SCORE_SPREAD = 0.2
# Places in a chunk are told apart modulo this.
PLACES = 32


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grads[0])


def _total(values: Tensor, across_ranks: bool) -> Tensor:
    return _SumOverRanks.apply(values) if across_ranks else values


@functools.cache
def _fixed_axes(width: int, count: int, device: torch.device) -> Tensor:
    """Seeded, so that every rank and every resumed run has the same ones, with nothing to save."""
    seeded = torch.Generator().manual_seed(0)
    return torch.randn(width, count, generator=seeded, dtype=torch.float32, device="cpu").to(device)


def mark_places(embeds: Tensor, owners: Tensor) -> Tensor:
    """Flip the signs of `embeds` `[B, T, D]` in a fixed pattern for each distance from the end of a chunk."""
    ordered = owners.where(owners >= 0, owners.shape[1])
    to_end = torch.searchsorted(ordered, ordered, right=True) - 1 - torch.arange(owners.shape[1], device=owners.device)
    return embeds * _fixed_axes(embeds.shape[-1], PLACES, embeds.device).sign().T[to_end % PLACES]


class TokenNorm(nn.BatchNorm1d):
    """BatchNorm over any number of tokens, also none or one, and optionally over all ranks."""

    def forward(self, input: Tensor, across_ranks: bool = False, valid: Tensor | None = None) -> Tensor:
        """Of `input` `[n, D]`, only the tokens that are `valid` `[n, 1]` count."""
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean.float(), self.running_var.float()
        if self.training:
            valid = input.new_ones(len(input), 1) if valid is None else valid.to(input)
            sums = _total(torch.cat([(input * valid).sum(0), valid.sum(0)]), across_ranks)
            count = sums[-1].detach()
            mean = sums[:-1] / count.clamp(min=1)
            variance = _total(((input - mean) * valid).square().sum(0), across_ranks) / count.clamp(min=1)
            with torch.no_grad():
                rate = ((count > 1) * (self.momentum or 0.0)).to(self.running_mean)
                self.running_mean.lerp_(mean.to(rate), rate)
                self.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(rate), rate)
        return (input - mean) * (variance + self.eps).rsqrt() * self.weight.float() + self.bias.float()


class PMPSLatentSupervisor(nn.Module):
    """The PMPS loss, usable alone. Set `across_ranks` to let its sums span every distributed rank.

    Args:
        hidden_dim: The width D of the states.
        feat_dim, hidden_mlp, use_projector: The projector's output and inner widths, and whether there is one.
        num_prototypes: K.
        temperature: That of the predicted codes.
        match_temperature: That of the match between chain tokens and latents.
        epsilon, sinkhorn_iterations: Sinkhorn's temperature and its number of rounds.
        sinkhorn_scope: Codes are balanced over the "batch", or within each "sample".
        direction: "cot_to_latent", "latent_to_cot" or "both".
        position_bias_strength: How much a match prefers the same relative position.
    """

    def __init__(
        self,
        hidden_dim: int,
        feat_dim: int = 128,
        hidden_mlp: int = 512,
        num_prototypes: int = 24,
        temperature: float = 0.1,
        match_temperature: float = 0.3,
        epsilon: float = 0.05,
        sinkhorn_iterations: int = 3,
        sinkhorn_scope: str = "batch",
        direction: str = "cot_to_latent",
        use_projector: bool = True,
        position_bias_strength: float = 0.0,
    ) -> None:
        super().__init__()
        if sinkhorn_scope not in ("batch", "sample"):
            raise ValueError(f"sinkhorn_scope is {sinkhorn_scope!r}, but must be 'batch' or 'sample'")
        if direction not in DIRECTIONS:
            raise ValueError(f"direction is {direction!r}, but must be one of {DIRECTIONS}")
        if min(temperature, match_temperature, epsilon, sinkhorn_iterations, num_prototypes) <= 0:
            raise ValueError("the temperatures, epsilon, sinkhorn_iterations and num_prototypes must be above 0")
        self.temperature, self.match_temperature, self.epsilon = temperature, match_temperature, epsilon
        self.sinkhorn_iterations, self.sinkhorn_scope = sinkhorn_iterations, sinkhorn_scope
        self.direction, self.position_bias_strength = direction, position_bias_strength
        self.across_ranks = False
        self.projector = None
        if use_projector:
            self.projector = nn.Sequential(
                Float32Linear(hidden_dim, hidden_mlp),
                TokenNorm(hidden_mlp),
                nn.ReLU(),
                Float32Linear(hidden_mlp, feat_dim),
            )
        self.prototypes = nn.Linear(feat_dim if use_projector else hidden_dim, num_prototypes, bias=False)

    def forward(
        self,
        latent_hidden: Tensor,
        cot_hidden: Tensor,
        latent_mask: Tensor | None = None,
        cot_mask: Tensor | None = None,
        position_bias_strength_override: float | None = None,
        target_features: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the loss.

        Args:
            latent_hidden, cot_hidden: `[B, Nl, D]` and `[B, Nc, D]`, the states at the latents and the chain's tokens.
            latent_mask, cot_mask: `[B, Nl]` and `[B, Nc]`, 0 on padding.
            position_bias_strength_override: For this call.
            target_features: `[B, Nc, any]`. The chain's codes then come from these, through `fixed_scores`, and the
                loss can no longer flatten its own target, which is how PMPS collapses.

        Returns:
            The loss, and a dict of detached statistics.
        """
        latent_mask, cot_mask = _valid_masks(latent_hidden, cot_hidden, latent_mask, cot_mask)
        strength = position_bias_strength_override
        strength = self.position_bias_strength if strength is None else strength
        with torch.autocast(latent_hidden.device.type, enabled=False):
            # The default direction sends no gradient into the chain, so no graph is kept for it.
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.direction != "cot_to_latent"):
                cot_scores = self.scores(cot_hidden, cot_mask)
            latent_scores = self.scores(latent_hidden, latent_mask)
            targets = cot_scores if target_features is None else self.fixed_scores(target_features, cot_mask)
            latent_codes, cot_codes = self.codes(latent_scores, latent_mask), self.codes(targets, cot_mask)
            to_latent, to_cot = self.match(latent_codes, cot_codes, latent_mask, cot_mask, strength)
            c2l = self._mean(self._cross_entropy(cot_codes, to_latent, latent_scores), cot_mask)
            l2c = self._mean(self._cross_entropy(latent_codes, to_cot.mT, cot_scores), latent_mask)
            stats = {
                "pmps_loss": (c2l + l2c) / 2,
                "pmps_loss_c2l": c2l,
                "pmps_loss_l2c": l2c,
                "code_entropy_latent": self._mean(torch.special.entr(latent_codes).sum(-1), latent_mask),
                "code_entropy_cot": self._mean(torch.special.entr(cot_codes).sum(-1), cot_mask),
                "match_entropy_c2l": self._mean(torch.special.entr(to_latent).sum(-1), cot_mask),
                "match_order_correlation": self._mean(
                    _order_correlation(to_latent, latent_mask, cot_mask), cot_mask.sum(1) > 2
                ),
            }
        loss = {"cot_to_latent": c2l, "latent_to_cot": l2c, "both": stats["pmps_loss"]}[self.direction]
        return loss, {name: value.detach() for name, value in stats.items()}

    @contextmanager
    def over_ranks(self, enabled: bool) -> Iterator[None]:
        """A context in which the batch statistics and Sinkhorn's sums span all ranks."""
        self.across_ranks = enabled
        try:
            yield
        finally:
            self.across_ranks = False

    def match_chunks(
        self, latent_hidden: Tensor, embeds: Tensor, latent_mask: Tensor, owners: Tensor, strength: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The "cot_to_latent" loss on the `embeds` `[B, Nc, any]` of a chain that is already cut into latents.

        `owners` `[B, Nc]` has the latent of each token, and -1 on padding. The position bias counts latents from there,
        so it is as sharp on a long chain as on a short one. A token's code also tells its place in its chunk.
        """
        cot_mask = owners >= 0
        latent_mask = latent_mask & cot_mask.any(1, keepdim=True)
        with torch.autocast(latent_hidden.device.type, enabled=False):
            scores = self.scores(latent_hidden, latent_mask)
            cot_codes = self.codes(self.fixed_scores(mark_places(embeds, owners), cot_mask), cot_mask)
            distance = (owners[..., None] - torch.arange(latent_mask.shape[1], device=owners.device)).square()
            match = cot_codes @ self.codes(scores, latent_mask).mT / self.match_temperature - strength * distance
            to_latent = match.masked_fill(~latent_mask[:, None, :], MASKED).softmax(2)
            loss = self._mean(self._cross_entropy(cot_codes, to_latent, scores), cot_mask)
            return loss, {"code_entropy_cot": self._mean(torch.special.entr(cot_codes).sum(-1), cot_mask)}

    def scores(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Cosines `[B, T, K]` between the valid tokens and the prototypes; 0 elsewhere."""
        valid = mask.reshape(-1, 1)
        tokens = hidden.flatten(0, 1).float().where(valid, 0)
        if self.projector is not None:
            widen, norm, activation, narrow = self.projector
            tokens = narrow(activation(norm(widen(tokens), self.across_ranks, valid)))
        cosines = F.normalize(tokens, dim=-1) @ F.normalize(self.prototypes.weight.float(), dim=-1).T
        return cosines.where(valid, 0).unflatten(0, mask.shape)

    @torch.no_grad()
    def fixed_scores(self, features: Tensor, mask: Tensor) -> Tensor:
        """Scores `[B, T, K]` that nothing trains: `features`, standardised over the valid tokens, along fixed axes."""
        if features.ndim != 3 or features.shape[:2] != mask.shape:
            raise ValueError(f"target_features has shape {list(features.shape)}, but must be [B, chain tokens, any]")
        valid = mask[..., None]
        features = features.float().where(valid, 0)
        count = _total(mask.sum().float(), self.across_ranks).clamp(min=1)
        centred = (features - _total(features.sum((0, 1)), self.across_ranks) / count) * valid
        spread = (_total(centred.square().sum((0, 1)), self.across_ranks) / count).sqrt()
        axes = _fixed_axes(features.shape[-1], self.prototypes.out_features, features.device)
        return F.normalize(centred / (spread + 1e-6), dim=-1) @ axes * FIXED_SCORE_SPREAD

    @torch.no_grad()
    def codes(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Sinkhorn assignments `[B, T, K]`, each valid token's summing to 1."""
        log_codes = scores / self.epsilon
        for _ in range(self.sinkhorn_iterations):
            columns = log_codes.masked_fill(~mask[..., None], MASKED).logsumexp(1, keepdim=True).clamp(min=MASKED)
            if self.sinkhorn_scope == "batch":
                columns = columns.logsumexp(0, keepdim=True)
                if self.across_ranks:
                    parts = [torch.empty_like(columns) for _ in range(dist.get_world_size())]
                    dist.all_gather(parts, columns)
                    columns = torch.stack(parts).logsumexp(0)
            log_codes = (log_codes - columns).log_softmax(-1)
        return log_codes.exp() * mask[..., None]

    def match(
        self, latent_codes: Tensor, cot_codes: Tensor, latent_mask: Tensor, cot_mask: Tensor, strength: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Weights `[B, Nc, Nl]`: each chain token's over the latents, and each latent's over the chain tokens."""
        distance = (_unit_ranks(cot_mask)[:, :, None] - _unit_ranks(latent_mask)[:, None, :]).square()
        bias = strength * distance * (cot_mask.sum(1) > 1)[:, None, None]
        match = cot_codes @ latent_codes.mT / self.match_temperature - bias
        return (
            match.masked_fill(~latent_mask[:, None, :], MASKED).softmax(2),
            match.masked_fill(~cot_mask[:, :, None], MASKED).softmax(1),
        )

    def _cross_entropy(self, codes: Tensor, weights: Tensor, scores: Tensor) -> Tensor:
        mixture = weights @ (scores / self.temperature).softmax(-1)
        return -(codes * mixture.clamp(min=1e-12).log()).sum(-1)

    def _mean(self, values: Tensor, mask: Tensor) -> Tensor:
        total, count = _total(torch.stack([(values * mask).sum(), mask.sum().float()]), self.across_ranks)
        return total / count.detach().clamp(min=1)


def default_options() -> dict[str, Any]:
    """A model's: the supervisor's own, which are the paper's, but with more prototypes, which learn sooner."""
    _, *options = inspect.signature(PMPSLatentSupervisor).parameters.values()
    return {option.name: option.default for option in options} | {"num_prototypes": 96}


def _valid_masks(
    latents: Tensor, cot: Tensor, latent_mask: Tensor | None, cot_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Boolean masks in which a row that lacks either side has no valid token at all."""
    masks = []
    for name, hidden, mask in (("latent", latents, latent_mask), ("cot", cot, cot_mask)):
        if hidden.ndim != 3 or (len(hidden), hidden.shape[-1]) != (len(latents), latents.shape[-1]):
            raise ValueError(f"{name}_hidden has shape {list(hidden.shape)}, but both must be [B, tokens, D]")
        if mask is not None and mask.shape != hidden.shape[:2]:
            raise ValueError(f"{name}_mask has shape {list(mask.shape)}, but must be {list(hidden.shape[:2])}")
        masks.append(hidden.new_ones(hidden.shape[:2], dtype=torch.bool) if mask is None else mask.bool())
    rows = masks[0].any(1, keepdim=True) & masks[1].any(1, keepdim=True)
    return masks[0] & rows, masks[1] & rows


def _unit_ranks(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1) / (mask.sum(1, keepdim=True) - 1).clamp(min=1)


def _order_correlation(to_latent: Tensor, latent_mask: Tensor, cot_mask: Tensor) -> Tensor:
    """Per row, Pearson's r between a chain token's rank and the mean rank of the latents that it matches."""
    pairs = torch.stack([cot_mask.cumsum(1).float(), (to_latent * latent_mask.cumsum(1)[:, None]).sum(-1)])
    means = (pairs * cot_mask).sum(-1, keepdim=True) / cot_mask.sum(-1, keepdim=True).clamp(min=1)
    position, matched = (pairs - means) * cot_mask
    spread = position.norm(dim=-1) * matched.norm(dim=-1)
    return (position * matched).sum(-1) / spread.clamp(min=1e-8) * (matched.norm(dim=-1) > 1e-5)
