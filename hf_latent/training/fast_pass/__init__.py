"""The shortcuts that make a training pass fast, and the check that they give this model's plain pass."""
