"""Are latents worth it? Train a latent, a chain-only and an answer-only model, measure them alike, and choose one."""

from .comparing import compare

__all__ = ["compare"]
