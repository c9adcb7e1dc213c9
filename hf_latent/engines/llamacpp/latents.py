"""The projection and the halting head in NumPy. On a small model, PyTorch's calls cost half as much as the pass."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr
from torch import nn

from ...model.latents.modules import HaltHead, LatentProjector

Vector = NDArray[np.float32]
UNSCALED = np.zeros(1, np.float32), np.ones(1, np.float32)
NORM_EPSILON, RMS_EPSILON = 1e-5, 1e-6


def _arrays(*modules: nn.Module) -> list[Vector]:
    return [values.numpy() for module in modules for values in module.state_dict().values()]


def times(matrix: Vector, x: Vector) -> Vector:
    """Not `@`, whose threads would go on spinning beside llama.cpp's."""
    return np.einsum("ij,j->i", matrix, x)


def normed(x: Vector, epsilon: float) -> Vector:
    return x / (float(x @ x) / len(x) + epsilon) ** 0.5


class LatentStep:
    """Both take one state `[D]`. The tests hold them to the modules."""

    def __init__(self, projector: LatentProjector, halt_head: HaltHead) -> None:
        self.scalers = [_arrays(module.scaler) or [*UNSCALED] for module in (projector, halt_head)]
        self.projection, self.halting = _arrays(projector.projection), _arrays(halt_head.hidden, halt_head.ready)

    def latent(self, state: Vector) -> Vector:
        mean, std = self.scalers[0]
        if not self.projection:
            return (state - mean) / std
        first, first_bias, second, second_bias, gain, shift = self.projection
        hidden = times(first, (state - mean) / std) + first_bias
        code = times(second, hidden * ndtr(hidden)) + second_bias
        return normed(code - code.sum() / len(code), NORM_EPSILON) * gain + shift

    def readiness(self, state: Vector) -> Vector:
        """`[1]`."""
        (mean, std), (first, first_bias, second, second_bias) = self.scalers[1], self.halting
        hidden = times(first, normed((state - mean) / std, RMS_EPSILON)) + first_bias
        return expit(times(second, hidden * ndtr(hidden)) + second_bias)
