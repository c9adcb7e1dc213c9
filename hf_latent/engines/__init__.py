"""What runs a checkpoint. The commands that score, time and answer see each engine as one `Engine`."""
