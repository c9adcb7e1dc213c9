"""Model cards, exports, importers, and a run's checkpoint folders."""
