"""GRPO (Shao et al., arXiv 2402.03300) on readable latents. It is on-policy, so no ratio needs clipping."""
