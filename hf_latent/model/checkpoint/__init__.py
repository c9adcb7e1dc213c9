"""Saving, loading and uploading."""
