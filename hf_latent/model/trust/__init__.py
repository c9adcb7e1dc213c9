"""Whether to trust a reply: its confidence, and whether its question is like those of training."""
