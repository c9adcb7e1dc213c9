"""The two baselines, for a model without latents. Each row is one sequence, and its loss the cross-entropy."""
