"""The small fp32 modules that let a token leave early: the exit gates and their maps."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ..configuration_latent import DEFAULT_EXIT_THRESHOLD

# sigmoid(-2) is 0.12, so a gate or halting head that has not been trained never fires.
CLOSED_BIAS = -2.0


def rms_norm(states: Tensor) -> Tensor:
    return nn.functional.rms_norm(states.float(), states.shape[-1:], eps=1e-6)


class Float32Linear(nn.Linear):
    """Computes in fp32 under any autocast, and on the device of its input."""

    def forward(self, input: Tensor) -> Tensor:
        x, kind = input.float(), input.device.type
        # Entering the context takes longer than a gate's product.
        with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            return nn.functional.linear(x, self.weight.to(x), None if self.bias is None else self.bias.to(x))


def closed_linear(size: int) -> Float32Linear:
    linear = Float32Linear(size, 1)
    nn.init.zeros_(linear.weight)
    nn.init.constant_(linear.bias, CLOSED_BIAS)
    return linear


class ExitGate(nn.Module):
    """Estimates the probability that a token needs no more layers.

    Args:
        hidden_size: The width D of the states.
        threshold: A token leaves when the confidence is above this.
    """

    def __init__(self, hidden_size: int, threshold: float = DEFAULT_EXIT_THRESHOLD) -> None:
        super().__init__()
        self.gate_proj = closed_linear(hidden_size)
        self.threshold = threshold

    def forward(self, x: Tensor, exit_mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Decide which tokens leave.

        Args:
            x: `[..., D]`, RMS-normed states.
            exit_mask: `[...]`, the tokens that have already left.

        Returns:
            `x`, the grown mask and the confidence `[...]`.
        """
        confidence = self.confidence(x)
        fires = confidence > self.threshold
        return x, fires if exit_mask is None else fires | exit_mask.bool(), confidence

    def confidence(self, x: Tensor) -> Tensor:
        return self.gate_proj(x).squeeze(-1).sigmoid()

    def layer_confidence(self, states: Tensor) -> Tensor:
        """The confidence `[...]` in each of a layer's raw outputs `[..., D]`."""
        return self.confidence(rms_norm(states.detach()))

    def fires(self, states: Tensor, threshold: float) -> Tensor:
        """Whether each of a layer's raw outputs `[..., D]` may leave, as `[...]`."""
        return self.layer_confidence(states) > threshold

    def auxiliary_loss(self, confidence: Tensor) -> Tensor:
        """The decisiveness loss.

        Args:
            confidence: Of any shape.

        Returns:
            A scalar that is lowest when every confidence is 0 or 1.
        """
        return -(confidence - 0.5).abs().mean()


class ExitMap(nn.Linear):
    """`x + Wx`: stands in for the layers that an exited token skips."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, hidden_size, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input.to(self.weight)).to(input)
