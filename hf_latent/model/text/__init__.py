"""From text and chat templates to the ids of training."""
