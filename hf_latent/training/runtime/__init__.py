"""What runs around the training steps: checkpoints, pushes, preemption, sharding, logs and validation."""
