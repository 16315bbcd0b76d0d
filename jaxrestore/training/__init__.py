"""The training step, the training loop, and the files in a run's workdir."""
