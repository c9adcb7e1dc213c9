"""Latent reasoning: the layout of a reply, one latent step, and the rollout of all of them."""
