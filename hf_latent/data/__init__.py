"""Users' files and generated tasks, as rows of prompt, steps and completion."""

from .holdout import split_examples
from .loading import as_examples, load_examples, load_prompts
from .mixing import mix_examples
from .reading.chats import chat_inputs

__all__ = ["as_examples", "chat_inputs", "load_examples", "load_prompts", "mix_examples", "split_examples"]
