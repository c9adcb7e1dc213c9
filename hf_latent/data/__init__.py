"""Users' files and generated tasks, as rows of prompt, steps and completion."""
