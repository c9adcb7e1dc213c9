"""Exits inside latent steps. The last latent is fed together with END and the cue, so it never exits.

Unrolled latents: one whose gate fires is frozen, and the next is made from its mapped state.
Teacher-forced latents: the exit itself predicts the next latent. The later layers are put off, and run for all such
latents together in the next full pass, so the cache is exactly that of full depth.
"""

from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor, nn

from ..backbone.layer_pass import LayerPass
from ..configuration_latent import LatentConfig
from ..exits.gates import ExitGate, ExitMap, Float32Linear, closed_linear, rms_norm
from ..exits.skip import RowEarlyExit

if TYPE_CHECKING:
    from ..modeling_latent import LatentForCausalLM


class Guess(NamedTuple):
    """What an exit makes of a layer's outputs `[..., D]` at latents."""

    codes: Tensor  # [..., D], of the next latents
    ready: Tensor  # [...], the logit of halting
    features: Tensor  # [..., D], which its gate reads


class NextLatentHead(nn.Module):
    """Stands in for the later layers, the projection and the halting head."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden, self.code = Float32Linear(hidden_size, hidden_size), Float32Linear(hidden_size, hidden_size)
        self.ready = closed_linear(hidden_size)

    def forward(self, states: Tensor) -> Guess:
        features = nn.functional.gelu(self.hidden(rms_norm(states)))
        codes = nn.functional.layer_norm(self.code(features), states.shape[-1:])
        return Guess(codes, self.ready(features).squeeze(-1), features)


class LatentExits(nn.Module):
    """A gate and a map for each exit layer. They are apart from the tokens', since a latent hands on a whole vector."""

    def __init__(self, hidden_size: int, config: LatentConfig) -> None:
        super().__init__()
        self.predicts_latents, names = config.latent_training == "teacher_forced", map(str, config.exit_layers or ())
        self.gates = nn.ModuleDict({name: ExitGate(hidden_size) for name in names})
        kind = NextLatentHead if self.predicts_latents else ExitMap
        self.maps = nn.ModuleDict({name: kind(hidden_size) for name in self.gates})

    def gate(self, layer: int) -> ExitGate:
        return cast(ExitGate, self.gates[str(layer)])


def fit_exits_to_training(model: "LatentForCausalLM") -> None:
    """Give a model whose `latent_training` has changed new exits, of the kind that goes with it."""
    exits, is_forced = model.latent_exits, model.config.latent_training == "teacher_forced"
    if exits is not None and model.thinker is not None and exits.predicts_latents != is_forced:
        model.latent_exits = LatentExits(len(model.thinker.start), model.config).to(model.device)


class LatentEarlyExit(RowEarlyExit):
    """The exits of one pass over unrolled latents."""

    def __init__(self, model: "LatentForCausalLM", rows: int, threshold: float) -> None:
        assert model.latent_exits is not None
        super().__init__(model.latent_exits.maps, rows, model.runner.depth)
        self.gate, self.threshold = model.latent_exits.gate, threshold

    def rows_exiting(self, layer: int, states: Tensor) -> list[bool]:
        return self.gate(layer).fires(states[:, -1], self.threshold).tolist()


class ExitGuesses:
    """The exits of one pass over teacher-forced latents. Each row takes the guess of the first gate that fires."""

    def __init__(self, model: "LatentForCausalLM", rows: int, threshold: float) -> None:
        assert model.latent_exits is not None and model.thinker is not None
        self.exits, self.projector, self.threshold = model.latent_exits, model.thinker, threshold
        self.full_depth = model.runner.depth
        self.depths = [self.full_depth] * rows
        self.taken: list[tuple[Tensor, Guess]] = []

    @property
    def all_exited(self) -> bool:
        return max(self.depths) < self.full_depth

    def watching(self, layer_pass: LayerPass | None, stop_by: int | None = None) -> LayerPass:
        """A pass that asks each exit about its last position. With a depth to `stop_by`, it ends once all rows exit."""

        def observe(layer: int, states: Tensor) -> bool:
            if str(layer) in self.exits.maps and not self.all_exited:
                guess = self.exits.maps[str(layer)](states[:, -1:])
                fires = self.exits.gate(layer).fires(guess.features, self.threshold)
                self.taken.append((fires, guess))
                rows = zip(self.depths, fires[:, 0].tolist(), strict=True)
                self.depths = [min(depth, layer + 1) if exits else depth for depth, exits in rows]
            return stop_by is not None and (self.all_exited or layer + 1 == stop_by)

        layer_pass = layer_pass or LayerPass()
        layer_pass.stop_after = observe
        return layer_pass

    def results(self, at_full_depth: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The next latents `[B, 1, D]`, and the confidence `[B, 1]` in halting. A row that did not exit needs both."""
        found = at_full_depth
        for fires, guess in reversed(self.taken):
            own = self.projector.latents_from_codes(guess.codes.to(self.projector.start)), guess.ready.sigmoid()
            fires, (latents, confidence) = fires.to(own[0].device), found or own
            found = (
                own[0].where(fires[..., None], latents),
                own[1].to(fires.device).where(fires, confidence.to(fires.device)),
            )
        assert found is not None
        return found
