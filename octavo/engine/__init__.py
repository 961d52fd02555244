"""Checkpoints, models, generation and the executor."""
