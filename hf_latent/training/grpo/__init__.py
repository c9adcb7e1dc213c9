"""GRPO (Shao et al., arXiv 2402.03300) on readable latents, whose tokens have exact probabilities.

Each update samples `num_generations` replies to each question, rewards them, and raises the log-probability of those
above their group's mean. It is on-policy, so no ratio needs clipping.
"""
