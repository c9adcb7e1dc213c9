"""What the benchmarks share, and the contenders and shapes that they use."""
