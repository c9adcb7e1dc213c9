"""Transformers' continuous batching, with latents. Only `mixin` is imported before the first use."""
