"""Latent reasoning: the layout of a reply, the state machine that thinks, and its rollout on a batch."""
