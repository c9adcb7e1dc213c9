"""One training step: from encoded rows to a batch, through the model, to the weighted loss."""
