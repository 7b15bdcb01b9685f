"""Data synthesis, losses and the training loop."""
