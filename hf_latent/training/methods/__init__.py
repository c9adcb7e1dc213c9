"""The ways of training, a folder each. They meet the trainer through `step/method.py`, and none imports another."""
