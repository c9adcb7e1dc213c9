"""Model cards, exports and importers."""
