"""The data, modules and loss of `ExitTrainer`."""
