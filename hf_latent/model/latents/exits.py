"""Exits inside latent steps. The last latent is fed together with END and the cue, so it never exits.

Unrolled latents: one whose gate fires is frozen, and the next is made from its mapped state.
Teacher-forced latents: the exit itself predicts the next latent. The later layers are put off, and run for all such
latents together in the next full pass, so the cache is exactly that of full depth.
Readable latents have the same head, after one layer; `readable/exits.py` runs it.
"""

from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbone.layer_pass import LayerPass, RowEarlyExit
from ..configuration_latent import LatentConfig
from ..exits.gates import ExitGate, ExitMap, Float32Linear, closed_linear
from .modules import LatentProjector, StateScaler

WIDTH, HEADS, HEAD_WIDTH = 256, 4, 32
# A key says where its token stands in the prompt, modulo this.
POSITIONS = 256
# In training a head also predicts the next chunk's token ids, modulo this, which costs far less than the LM head.
TOKEN_BUCKETS = 512


class PromptMemory(NamedTuple):
    """What one exit attends to."""

    keys: Tensor  # [B, heads, P, width]
    values: Tensor  # the same
    mask: Tensor  # [B, 1, 1, P]


class Guess(NamedTuple):
    """What an exit makes of a layer's outputs `[B, N, D]` at latents."""

    codes: Tensor  # [B, N, D], of the next latents
    ready: Tensor  # [B, N], the logit of halting; or for readable latents, of a token that it cannot write
    features: Tensor  # [B, N, FEATURES], which its gate reads


class NextLatentHead(nn.Module):
    """Stands in for the later layers, the projection and the halting head: attention over the prompt, and an MLP.

    It reads the prompt itself because a pretrained model's early layers do not look up the next step's inputs.
    """

    FEATURES = 3 * WIDTH

    def __init__(self, hidden_size: int, tokens: int = TOKEN_BUCKETS) -> None:
        super().__init__()
        inner = HEADS * HEAD_WIDTH
        self.state_scaler, self.prompt_scaler = StateScaler(hidden_size), StateScaler(hidden_size)
        self.input, self.query = Float32Linear(hidden_size, WIDTH), Float32Linear(WIDTH, inner)
        self.keys_and_values, self.output = Float32Linear(hidden_size, 2 * inner), Float32Linear(inner, WIDTH)
        self.positions = nn.Parameter(torch.randn(POSITIONS, inner))
        self.hidden, self.code = Float32Linear(WIDTH, 2 * WIDTH), Float32Linear(2 * WIDTH, hidden_size)
        self.ready, self.tokens = closed_linear(self.FEATURES), Float32Linear(self.FEATURES, tokens)

    def hidden_matrices(self) -> set[Tensor]:
        """The weights that are neither an embedding nor an output layer."""
        return {layer.weight for layer in (self.input, self.query, self.keys_and_values, self.output, self.hidden)}

    def read(self, embeds: Tensor, mask: Tensor) -> PromptMemory:
        """From the prompts' embeddings `[B, P, D]`, and their boolean `mask` `[B, P]`."""
        embeds, mask = embeds[..., : self.input.in_features].to(self.positions.device), mask.to(self.positions.device)
        keys, values = self.keys_and_values(_normed(self.prompt_scaler(embeds.float()))).chunk(2, -1)
        keys = keys + F.embedding((mask.cumsum(1) - 1) % POSITIONS, self.positions)
        return PromptMemory(_by_head(keys), _by_head(values), mask[:, None, None])

    def forward(self, states: Tensor, memory: PromptMemory) -> Guess:
        x = self.input(_normed(self.state_scaler(states.to(memory.keys))))
        with torch.autocast(x.device.type, enabled=False):
            found = F.scaled_dot_product_attention(_by_head(self.query(_normed(x))), *memory)
        x = x + self.output(found.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.hidden(_normed(x)))
        features = torch.cat([hidden, x], dim=-1)
        return Guess(_normed(self.code(hidden)), self.ready(features).squeeze(-1), features)


def _normed(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def _by_head(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, HEAD_WIDTH)).transpose(1, 2)


class LatentExits(nn.Module):
    """A gate and a map for each exit layer. They are apart from the tokens', since a latent hands on a whole vector."""

    def __init__(self, hidden_size: int, config: LatentConfig, tokens: int | None = None) -> None:
        """For readable latents, `tokens` is the size of the decoder's vocabulary."""
        super().__init__()
        self.kind, names = _kind(config), [*map(str, config.latent_exit_layers)]
        self.predicts_latents = self.kind != "unrolled"
        features = NextLatentHead.FEATURES if self.predicts_latents else hidden_size
        self.gates = nn.ModuleDict({name: ExitGate(features) for name in names})
        new_map = partial(NextLatentHead, tokens=tokens or TOKEN_BUCKETS) if self.predicts_latents else ExitMap
        self.maps = nn.ModuleDict({name: new_map(hidden_size) for name in names})

    def fits(self, config: LatentConfig) -> bool:
        """Whether these are of the kind that goes with the config's `latent_training`."""
        return self.kind == _kind(config)

    def gate(self, layer: int) -> ExitGate:
        return cast(ExitGate, self.gates[str(layer)])

    def heads(self) -> dict[int, NextLatentHead]:
        """By layer. Unrolled latents have none."""
        return {int(name): head for name, head in self.maps.items() if isinstance(head, NextLatentHead)}

    def read(self, embeds: Tensor, mask: Tensor | None) -> dict[int, PromptMemory]:
        """What each head keeps of the prompts' embeddings `[B, P, D]`."""
        real = embeds.new_ones(embeds.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        return {layer: head.read(embeds, real) for layer, head in self.heads().items()}


def _kind(config: LatentConfig) -> str:
    return config.latent_training or "unrolled"


class LatentEarlyExit(RowEarlyExit):
    """The exits of one pass over unrolled latents."""

    def __init__(self, exits: LatentExits, rows: int, full_depth: int, threshold: float) -> None:
        super().__init__(exits.maps, rows, full_depth)
        self.gate, self.threshold = exits.gate, threshold

    def rows_exiting(self, layer: int, states: Tensor) -> list[bool]:
        return self.gate(layer).fires(states[:, -1], self.threshold).tolist()


class ExitGuesses:
    """The exits of one pass over teacher-forced latents. Each row takes the guess of the first gate that fires."""

    def __init__(
        self, exits: LatentExits, memories: dict[int, PromptMemory], full_depth: int, threshold: float
    ) -> None:
        self.exits, self.memories, self.full_depth, self.threshold = exits, memories, full_depth, threshold
        self.depths = [full_depth] * len(next(iter(memories.values())).mask)
        self.taken: list[tuple[Tensor, Guess]] = []

    @property
    def all_exited(self) -> bool:
        return max(self.depths) < self.full_depth

    def watching(self, layer_pass: LayerPass | None, stop_by: int | None = None) -> LayerPass:
        """A pass that asks each exit about its last position. With a depth to `stop_by`, it ends once all rows exit."""

        def observe(layer: int, states: Tensor) -> bool:
            if layer in self.memories and not self.all_exited:
                guess = self.exits.maps[str(layer)](states[:, -1:], self.memories[layer])
                fires = self.exits.gate(layer).fires(guess.features, self.threshold)
                self.taken.append((fires, guess))
                rows = zip(self.depths, fires[:, 0].tolist(), strict=True)
                self.depths = [min(depth, layer + 1) if exits else depth for depth, exits in rows]
            return stop_by is not None and (self.all_exited or layer + 1 == stop_by)

        layer_pass = layer_pass or LayerPass()
        layer_pass.stop_after = observe
        return layer_pass

    def results(
        self, projector: LatentProjector, at_full_depth: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The next latents `[B, 1, D]`, and the confidence `[B, 1]` in halting. A row that did not exit needs both."""
        found = at_full_depth
        for fires, guess in reversed(self.taken):
            own = projector.latents_from_codes(guess.codes.to(projector.start)), guess.ready.sigmoid()
            fires, (latents, confidence) = fires.to(own[0].device), found or own
            found = (
                own[0].where(fires[..., None], latents),
                own[1].to(fires.device).where(fires, confidence.to(fires.device)),
            )
        assert found is not None
        return found
