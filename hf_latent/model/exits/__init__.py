"""Early exit for tokens: gates and maps, skipping layers, and drafting with verification."""
