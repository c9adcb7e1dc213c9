"""Users' files and generated tasks, as rows of prompt, steps and completion."""

from .loading import as_examples, load_examples

__all__ = ["as_examples", "load_examples"]
