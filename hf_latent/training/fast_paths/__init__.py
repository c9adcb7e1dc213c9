"""The optimizations that make a training pass fast, and the check that they change nothing on the model in hand."""
